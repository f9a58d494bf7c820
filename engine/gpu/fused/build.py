"""Switches a model to the fused GPU layers, and back if their logits differ from transformers'."""

import logging
from collections.abc import Callable

from formwork.engine.errors import NotFusable, summary
from formwork.engine.families import describe
from formwork.engine.gpu.fused.body import FusedBody
from formwork.engine.gpu.fused.experts import fuse_experts, restore_experts
from formwork.engine.gpu.fused.lower import lower
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.parity import Reference
from formwork.engine.protocols import Runner

logger = logging.getLogger(__name__)


def fuse_checked(
    decoder: PagedDecoder, reference: Reference, build_trial: Callable[[], Runner], whole_layers: bool = True
) -> None:
    """Fuses a decoder's layers for the GPU, and checks the result against transformers.

    MoE experts fuse in any family; `whole_layers` needs Triton attention.
    """
    fuse_experts(decoder.model)
    try:
        decoder.fused = fused_body(decoder) if whole_layers else None
    except NotFusable as reason:
        logger.warning("Steps will be slower: the fused layers can't run, as %s", reason)
    try:
        if (error := reference.error(build_trial())) <= reference.tolerance:
            return
        failure = f"their logits are {error:.0%} off transformers' forward pass"
    except MemoryError:
        raise
    except Exception as cause:
        failure = f"their first pass failed ({summary(cause)})"
    logger.warning("Steps will be slower: transformers' layers replace the fused ones, as %s", failure)
    decoder.fused = None
    restore_experts(decoder.model)


def fused_body(decoder: PagedDecoder) -> FusedBody:
    """Builds a decoder's fused GPU layers, once its MoE experts are fused. Raises `NotFusable`."""
    model = decoder.model
    return lower(describe(model), model.get_input_embeddings(), iter(decoder.layers.attention))
