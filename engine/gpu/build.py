"""Chooses the runner for a model on a GPU."""

import logging

import torch

from formwork.engine.errors import ModelRefused
from formwork.engine.gpu.memory import spare_device_bytes
from formwork.engine.gpu.support import running_on, triton_obstacle
from formwork.engine.models import runner as generic
from formwork.engine.models.attention import PagedCache
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.memory import block_count
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner, Segment

logger = logging.getLogger(__name__)


def build_cuda_runner(decoder: PagedDecoder, options: EngineOptions) -> Runner:
    try:
        if not (obstacle := triton_obstacle(decoder.device)):
            from formwork.engine.gpu.attention import attention_obstacle
            from formwork.engine.gpu.runner import TritonRunner

            if not (obstacle := attention_obstacle(decoder.layers)):
                return TritonRunner(decoder, options)
        logger.warning("Steps will be much slower: the Triton attention can't run, as %s", obstacle)
        # The generic runner writes its cache outside inference mode, so it must be made outside it.
        with running_on(decoder.device), torch.inference_mode(False):
            return _build_generic(decoder, options)
    except MemoryError as error:
        raise ModelRefused(
            f"The model and its KV cache don't fit on {decoder.device}. "
            "Lower --kv-cache-tokens or --step-tokens, or choose a smaller model."
        ) from error


def _build_generic(decoder: PagedDecoder, options: EngineOptions) -> Runner:
    """The generic runner, with its cache sized for the device and not for the host."""
    tokens = min(options.step_tokens or generic.STEP_TOKENS, decoder.max_context)
    trial = generic.GenericRunner(decoder, options.model_copy(update={"kv_cache_tokens": tokens}))
    info = trial.info
    segment = Segment([0] * tokens, 0, list(range(info.block_count)), [])
    logits = info.max_logit_rows * info.vocab_size
    spare = spare_device_bytes(decoder.device, logits, lambda: trial.forward([segment]))
    token_bytes = PagedCache.token_bytes(decoder.layers, decoder.dtype)
    blocks = block_count(options, info.block_size, token_bytes, spare, decoder.max_context)
    return generic.GenericRunner(
        decoder, options.model_copy(update={"kv_cache_tokens": blocks * info.block_size})
    )
