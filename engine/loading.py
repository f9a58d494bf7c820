"""From a model's name to an engine, by way of the best runner for the model and its device."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from formwork.engine.cpu.build import build_fused_runner
from formwork.engine.cpu.compiler import NotFusable
from formwork.engine.engine import Engine
from formwork.engine.errors import ModelRefused
from formwork.engine.models.architecture import max_context, refuse, set_max_context, stated_context
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.generation import find_stop_tokens, read_template, sampling_defaults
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

LEAST_WEIGHT_BYTES = 0.5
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
        tokenizer.chat_template = read_template(options.chat_template)
    stop_tokens = find_stop_tokens(checkpoint, tokenizer)
    vision = _open_vision(checkpoint, options, progress)
    if vision:
        options = _with_room_for(vision.family.whole_tokens, options, device)
    runner = _choose_runner(checkpoint, skeleton, options, progress)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, runner.info.vocab_size, stop_tokens)
    sampler = partial(create_sampler, options.sampler, device, vocabulary.size)
    defaults = sampling_defaults(checkpoint) if options.generation_config == "auto" else None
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
            return build_fused_runner(checkpoint, options)
        except NotFusable as reason:
            if options.quantize:
                refuse(config, f"{options.quantize} needs the fused CPU layers, but {reason}")
            progress(f"Using the slower generic layers, not the fused ones: {reason}")
    elif options.quantize:
        refuse(config, f"{options.quantize} needs the fused layers, on the CPU")
    return _build_on_stock_layers(checkpoint, skeleton, options, device)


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
        cause = str(error).partition("\n")[0]
        refuse(checkpoint.config, f"its first pass on {device} failed ({type(error).__name__}: {cause})")
    if not deviation <= reference.tolerance:
        refuse(model.config, f"on a paged cache its logits are {deviation:.0%} off its stock forward pass")
    return runner


def _with_room_for(tokens: int, options: EngineOptions, device: torch.device) -> EngineOptions:
    """Makes a pass hold at least so many tokens. A GPU's default holds any image's."""
    step_tokens = options.step_tokens or (STEP_TOKENS if device.type == "cpu" else tokens)
    return options.model_copy(update={"step_tokens": tokens}) if step_tokens < tokens else options


def _open_vision(checkpoint: Checkpoint, options: EngineOptions, progress: Progress) -> ImageEncoder | None:
    try:
        return open_encoder(checkpoint, options)
    except ModelRefused as reason:
        progress(f"Serving text only. {reason}")
        return None
