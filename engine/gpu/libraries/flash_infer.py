"""FlashInfer, which compiles a kernel for each kind of layer when it is first planned."""

from importlib import import_module
from typing import Any

import numpy as np
import torch

from formwork.engine.gpu.libraries.attention import Pages, Planned
from formwork.engine.gpu.transfer import upload
from formwork.engine.models.layers import AttentionLayer

_WORKSPACE_BYTES = 256 << 20


class FlashInfer:
    name = "FlashInfer"
    module = "flashinfer"

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._new_wrapper = import_module(self.module).BatchPrefillWithPagedKVCacheWrapper
        self._dtype, self._device = dtype, device
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers: dict[AttentionLayer, Any] = {}

    def plan(self, kind: AttentionLayer, pages: Pages) -> Planned:
        if kind not in self._wrappers:
            self._wrappers[kind] = self._new_wrapper(self._workspace, "NHD")
        wrapper = self._wrappers[kind]
        if self._device.type == "cuda":
            # A plan may overwrite the pinned memory from which an earlier one has yet to be copied.
            torch.cuda.current_stream().synchronize()
        full_pages, last_lengths = np.divmod(pages.lengths - 1, pages.page_size)
        wrapper.plan(
            torch.tensor(pages.row_starts),
            torch.from_numpy(np.cumsum([0, *full_pages + 1], dtype=np.int32)),
            upload(pages.tables[np.arange(pages.tables.shape[1]) <= full_pages[:, None]], self._device),
            torch.from_numpy(last_lengths + 1),
            kind.heads,
            kind.kv_heads,
            kind.key_dim,
            pages.page_size,
            causal=True,
            sm_scale=kind.scale,
            window_left=kind.window - 1 if kind.window else -1,
            logits_soft_cap=kind.softcap,
            q_data_type=self._dtype,
        )
        return lambda query, keys, values: wrapper.run(query, (keys, values))
