"""Loads a model on a GPU, and chooses its runner. Triton may be missing, so its users are imported late."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from transformers import PreTrainedModel

from formwork.engine.cache.sizing import CacheCosts, CacheSizes, size_caches
from formwork.engine.errors import ModelRefused
from formwork.engine.gpu.memory import spare_device_bytes
from formwork.engine.gpu.support import triton_obstacle
from formwork.engine.models.architecture import refuse
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.device import choose_dtype, running_on
from formwork.engine.models.parity import Reference, lone_segment
from formwork.engine.models.runner import GenericRunner
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.modules import whole_model

logger = logging.getLogger(__name__)


def load_model(checkpoint: Checkpoint, options: EngineOptions, device: torch.device) -> PreTrainedModel:
    """Loads a model onto a GPU.

    Quantized weights stay packed, unless the kernels can't run or are switched off.
    """
    dtype = choose_dtype(checkpoint, options, device)
    if obstacle := triton_obstacle(device) if options.fused else "--no-fused is given":
        if options.quantize:
            refuse(checkpoint.config, f"{options.quantize} needs Triton's kernels, but {obstacle}")
        if checkpoint.quantized:
            logger.warning("The weights are dequantized: Triton's kernels don't run, as %s", obstacle)
        return whole_model(checkpoint, device, dtype)
    from formwork.engine.gpu.packed.loading import packed_model

    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches there, in transformers' forward pass too.
    return packed_model(checkpoint, device, dtype, options.quantize)


def build_cuda_runner(decoder: PagedDecoder, options: EngineOptions, reference: Reference) -> Runner:
    """Builds the runner for a GPU, with caches sized from what the card has left after the largest pass."""
    try:
        with running_on(decoder.device):
            build, build_trial = _choose_runner(decoder, options)
            if options.fused and not triton_obstacle(decoder.device):
                from formwork.engine.gpu.fused.build import fuse_checked

                exact = options.model_copy(update={"kv_cache_dtype": "auto"})  # For a strict comparison.
                trial = partial(build_trial, decoder, exact, size_caches=_one_pass)
                fuse_checked(decoder, reference, trial, whole_layers=build is not GenericRunner)
            spare = _spare_bytes(build_trial(decoder, options, size_caches=_one_pass), decoder, options)
            return build(decoder, options, size_caches=partial(size_caches, spare_bytes=spare))
    except MemoryError as error:
        raise ModelRefused(
            f"The model and its KV cache don't fit on {decoder.device}. "
            "Lower --kv-cache-tokens or --step-tokens, or choose a smaller model."
        ) from error


def _choose_runner(
    decoder: PagedDecoder, options: EngineOptions
) -> tuple[Callable[..., Runner], Callable[..., Runner]]:
    """Chooses the GPU's runner. Returns its factory, and one for a trial runner without CUDA graphs."""
    if not (obstacle := triton_obstacle(decoder.device)):
        from formwork.engine.gpu.attention import attention_obstacle
        from formwork.engine.gpu.libraries.choice import choose_library
        from formwork.engine.gpu.runner import TritonRunner

        if not (obstacle := attention_obstacle(decoder.layers.attention)):
            layers = () if options.fp8_kv else decoder.layers.attention  # No library reads our FP8 slots.
            library = choose_library(layers, decoder.dtype, decoder.device)
            return partial(TritonRunner, library=library), partial(TritonRunner, capture=False)
    logger.warning("Steps will be much slower: the Triton attention can't run, as %s", obstacle)
    return GenericRunner, GenericRunner


def _one_pass(
    costs: CacheCosts, options: EngineOptions, block_size: int, step_tokens: int, max_context: int
) -> CacheSizes:
    """Returns the cache sizes that just hold one sequence's largest pass, for a trial runner."""
    least = options.model_copy(update={"kv_cache_tokens": step_tokens, "max_running": 1})
    return size_caches(costs, least, block_size, step_tokens, max_context, spare_bytes=0)


def _spare_bytes(trial: Runner, decoder: PagedDecoder, options: EngineOptions) -> int:
    info = trial.info
    segment = lone_segment(info, [0] * min(info.step_tokens, info.max_context))
    hidden = trial.forward([lone_segment(info, [0])._replace(logit_offsets=[0])])
    return spare_device_bytes(
        decoder.device,
        options,
        info.max_logit_rows * info.vocab_size,
        lambda: trial.forward([segment]),
        lambda: trial.logits(hidden.repeat(info.max_logit_rows, 1), None),
    )
