"""From a model's name to an engine, by way of the best runner for the model and its device."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from formwork.engine.cpu.build import build_fused_runner
from formwork.engine.cpu.library import NotFusable
from formwork.engine.engine import Engine
from formwork.engine.errors import ModelRefused
from formwork.engine.models.architecture import max_context, refuse, set_max_context, stated_context
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.linear import pack_matrices
from formwork.engine.models.loading import choose_device, choose_dtype, load_whole_model
from formwork.engine.models.lora import attach_adapters
from formwork.engine.models.memory import free_host_bytes
from formwork.engine.models.parity import Reference
from formwork.engine.models.runner import STEP_TOKENS, GenericRunner
from formwork.engine.models.support import check_fits, check_supported
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner
from formwork.engine.sampling import create_sampler
from formwork.engine.vision.encoder import ImageEncoder, open_encoder
from formwork.engine.weights.checkpoint import Checkpoint, open_checkpoint
from formwork.engine.weights.lora import load_adapters
from formwork.engine.weights.stock import streamed_model
from formwork.grammar.vocabulary import Vocabulary

Progress = Callable[[str], None]

QUANTIZED_TOLERANCE = 0.2
"""As a share of the logits' spread, like `Reference.tolerance`."""
LEAST_WEIGHT_BYTES = 0.5
SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
NVIDIA_DEVICE = Path("/dev/nvidiactl")


def load_engine(options: EngineOptions, progress: Progress = lambda _: None) -> Engine:
    device = choose_device(options.device)
    if options.device == "auto" and device.type == "cpu" and torch.version.cuda and NVIDIA_DEVICE.exists():
        progress(
            f"Using the CPU: torch can't use the GPU, whose driver must support CUDA {torch.version.cuda}"
        )
    progress(f"Loading {options.model}")
    checkpoint = open_checkpoint(options)
    skeleton = _prepare(checkpoint, options, progress)
    tokenizer = checkpoint.tokenizer
    if options.chat_template:
        tokenizer.chat_template = _read_template(options.chat_template)
    stop_tokens = _stop_tokens(checkpoint, tokenizer)
    vision = _open_vision(checkpoint, options, device, progress)
    if vision and (whole := vision.family.whole_tokens) > (options.step_tokens or STEP_TOKENS):
        least = whole if options.step_tokens or device.type == "cpu" else None
        options = options.model_copy(update={"step_tokens": least})
    runner = _choose_runner(checkpoint, skeleton, options, progress)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, runner.info.vocab_size, stop_tokens)
    sampler = partial(create_sampler, options.sampler, device, vocabulary.size)
    defaults = _sampling_defaults(checkpoint) if options.generation_config == "auto" else None
    return Engine(runner, sampler, tokenizer, vocabulary, options, vision=vision, generation_config=defaults)


def build_runner(
    checkpoint: Checkpoint, options: EngineOptions, progress: Progress = lambda _: None
) -> Runner:
    """The runner alone. It has been checked against the model's stock forward pass."""
    return _choose_runner(checkpoint, _prepare(checkpoint, options, progress), options, progress)


def _prepare(checkpoint: Checkpoint, options: EngineOptions, progress: Progress) -> PreTrainedModel:
    """Refuses what it can without weights, and sets the context. Returns the model without its weights."""
    config, skeleton = checkpoint.config, check_supported(checkpoint)
    if options.max_context:
        set_max_context(config, options.max_context)
    elif (context := max_context(config)) < (longest := stated_context(config)):
        progress(f"The context is {context:,} tokens; --max-context lifts it to {longest:,}")
    device = choose_device(options.device)
    if device.type == "cpu":
        check_fits(skeleton, LEAST_WEIGHT_BYTES, free_host_bytes(), "this machine")
    else:
        weight_bytes = choose_dtype(checkpoint, options, device).itemsize
        check_fits(skeleton, weight_bytes, torch.cuda.mem_get_info(device)[0], str(device))
    return skeleton


def _choose_runner(
    checkpoint: Checkpoint, skeleton: PreTrainedModel, options: EngineOptions, progress: Progress
) -> Runner:
    config, device = checkpoint.config, choose_device(options.device)
    if device.type == "cpu" and options.fused:
        progress("Preparing the fused CPU layers")
        try:
            return _build_fused(checkpoint, options)
        except NotFusable as reason:
            if options.quantize:
                refuse(config, f"{options.quantize} needs the fused CPU layers, but {reason}")
            progress(f"Using the slower generic layers, not the fused ones: {reason}")
    elif options.quantize:
        refuse(config, f"{options.quantize} needs the fused layers, on the CPU")
    return _build_on_stock_layers(checkpoint, skeleton, options, device)


def _build_fused(checkpoint: Checkpoint, options: EngineOptions) -> Runner:
    build: Any = build_fused_runner
    if "checkpoint" not in signature(build).parameters:
        return build(load_whole_model(checkpoint, options), options)
    runner = build(checkpoint, options)
    reference = Reference(streamed_model(checkpoint))
    if not (error := reference.error(runner)) <= (
        QUANTIZED_TOLERANCE if options.quantize else reference.tolerance
    ):
        raise NotFusable(f"their logits are {error:.1%} off the model's stock forward pass")
    return runner


def _build_on_stock_layers(
    checkpoint: Checkpoint, skeleton: PreTrainedModel, options: EngineOptions, device: torch.device
) -> Runner:
    on_cpu, half = device.type == "cpu", options.dtype != "float32"
    if on_cpu:
        check_fits(skeleton, 2 if half else 4, free_host_bytes(), "this machine")
    adapters = load_adapters(options, checkpoint)
    model = streamed_model(checkpoint) if on_cpu else load_whole_model(checkpoint, options)
    try:
        reference = Reference(model)
        precision = pack_matrices(model, half) if on_cpu else None
        attach_adapters(model, adapters)
        decoder = PagedDecoder(model)
        if on_cpu:
            runner: Runner = GenericRunner(decoder, options, precision)
        else:
            from formwork.engine.gpu.build import build_cuda_runner

            runner = build_cuda_runner(decoder, options)
        deviation = reference.error(runner)
    except ModelRefused:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        refuse(checkpoint.config, f"its first pass on {device} failed ({cause})")
    if not deviation <= reference.tolerance:
        refuse(model.config, f"on a paged cache its logits are {deviation:.0%} off its stock forward pass")
    return runner


def _open_vision(
    checkpoint: Checkpoint, options: EngineOptions, device: torch.device, progress: Progress
) -> ImageEncoder | None:
    dtype = torch.float32 if device.type == "cpu" else choose_dtype(checkpoint, options, device)
    try:
        return open_encoder(checkpoint, device, dtype, max_context(checkpoint.config))
    except ModelRefused as reason:
        progress(f"Serving text only. {reason}")
        return None


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.generation_config
    stated = {name: value for name in SAMPLING_DEFAULTS if (value := getattr(config, name, None)) is not None}
    return stated | {"temperature": 0.0} if config.do_sample is False else stated


def _read_template(path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelRefused(f"Can't read the chat template {path}: {error}.") from error


def _stop_tokens(checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    declared = checkpoint.generation_config.eos_token_id
    tokens = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    stop_tokens = [token for token in dict.fromkeys(tokens) if token is not None]
    if not stop_tokens:
        raise ModelRefused("The model names no end-of-sequence token, so no reply could stop.")
    return stop_tokens
