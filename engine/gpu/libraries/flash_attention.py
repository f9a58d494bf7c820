"""Attention through FlashAttention 3. Version 2 can't be used: its pages are multiples of 256 tokens."""

from functools import partial
from importlib import import_module

import numpy as np
import torch

from formwork.engine.gpu.libraries.attention import Pages, Planned
from formwork.engine.gpu.transfer import upload
from formwork.engine.models.layers import AttentionLayer


class FlashAttention:
    name = "FlashAttention 3"
    module = "flash_attn_interface"

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._attend, self._device = import_module(self.module).flash_attn_with_kvcache, device

    def plan(self, kind: AttentionLayer, pages: Pages) -> Planned:
        return partial(
            self._attend,
            cache_seqlens=upload(pages.lengths, self._device),
            page_table=upload(np.ascontiguousarray(pages.tables), self._device),
            cu_seqlens_q=upload(pages.row_starts, self._device),
            max_seqlen_q=int(np.diff(pages.row_starts).max()),
            softmax_scale=kind.scale,
            causal=True,
            window_size=(kind.window - 1, 0) if kind.window else (-1, -1),
            softcap=kind.softcap or 0.0,
        )
