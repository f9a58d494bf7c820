"""Chooses an installed attention library, by a start-up check against attention in plain torch."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec

import torch

from formwork.engine.errors import summary
from formwork.engine.gpu.attention import BLOCK_SIZE
from formwork.engine.gpu.libraries.attention import Library, as_pages, find_pages, layer_kind
from formwork.engine.gpu.libraries.flash_attention import FlashAttention
from formwork.engine.gpu.libraries.flash_infer import FlashInfer
from formwork.engine.models.attention import TorchAttention
from formwork.engine.models.batch import pack
from formwork.engine.models.layers import AttentionLayer, StatefulLayers
from formwork.engine.protocols import Segment

logger = logging.getLogger(__name__)

LIBRARIES: tuple[type[FlashAttention | FlashInfer], ...] = (FlashAttention, FlashInfer)
_TOLERANCE = 0.03
"""The largest error allowed in a library's attention, as a share of a token's output."""


def choose_library(
    layers: Sequence[AttentionLayer], dtype: torch.dtype, device: torch.device
) -> Library | None:
    kinds = {kind for kind in map(layer_kind, layers) if kind}
    if dtype == torch.float32 or not kinds:
        return None
    for candidate in LIBRARIES:
        if find_spec(candidate.module) is None:
            continue
        try:
            library = candidate(dtype, device)
            errors = torch.stack([_error(library, kind, dtype, device) for kind in kinds])
            if (error := float(errors.max())) <= _TOLERANCE:
                return library
            failure = f"its results are {error:.0%} off"
        except Exception as cause:  # It may be built for another card or torch, or lack a compiler.
            failure = f"it failed ({summary(cause)})"
        logger.warning("%s is installed, but is not used: %s", candidate.name, failure)
    return None


def _error(library: Library, kind: AttentionLayer, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Measures an attention library's relative error against plain torch, on a trial pass.

    The pass has a prompt chunk that has left its window behind, and a single token, on scattered pages.
    """
    generator = torch.Generator().manual_seed(0)
    start, count = (kind.window or 0) + 37, 150
    blocks = torch.randperm((start + count) // BLOCK_SIZE + 1, generator=generator).tolist()
    segments = [Segment([0] * count, start, blocks, []), Segment([0], 20, blocks[::-1], [])]
    batch = pack([each._replace(window_blocks=(each.blocks,)) for each in segments], BLOCK_SIZE)
    cache = torch.randn(len(blocks) * BLOCK_SIZE + 1, 2 * kind.kv_heads * kind.key_dim, generator=generator)
    query = torch.randn(count + 1, kind.heads, kind.key_dim, generator=generator)
    cache, query = cache.to(device, dtype), (query * kind.key_dim**-0.5 / kind.scale).to(device, dtype)
    found = library.plan(kind, find_pages(batch, 0, kind.window))(query, *as_pages(cache, kind, BLOCK_SIZE))
    expected = TorchAttention(StatefulLayers([kind]), [cache.float()], batch)(kind, query, query, query)
    return ((found - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max()
