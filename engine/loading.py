"""Loads a model, chooses the fastest runner for it on its device, and builds the engine."""

import logging
import os
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from formwork.engine.cpu.build import Receipt, build_fused_runner
from formwork.engine.engine import Engine
from formwork.engine.errors import ModelRefused, NotFusable
from formwork.engine.gpu.memory import holding_room_for, with_default_max_running
from formwork.engine.gpu.support import triton_obstacle
from formwork.engine.models.architecture import max_context, refuse, set_max_context, stated_context
from formwork.engine.models.device import choose_device, choose_dtype
from formwork.engine.models.footprint import Footprint, check_fits
from formwork.engine.models.generation import (
    find_stop_tokens,
    read_template,
    sampling_defaults,
    suppressed_tokens,
)
from formwork.engine.models.memory import HOST_STEP_TOKENS, free_host_bytes, return_freed_memory
from formwork.engine.models.support import check_supported
from formwork.engine.options import EngineOptions
from formwork.engine.parallel.runner import ParallelRunner, rank_devices
from formwork.engine.protocols import Runner, Sampler
from formwork.engine.sampling import create_sampler
from formwork.engine.sampling.suppressing import SuppressingSampler
from formwork.engine.sampling.warm_up import warm_up
from formwork.engine.vision.encoder import ImageEncoder, open_encoder
from formwork.engine.weights.checkpoint import Checkpoint, open_checkpoint
from formwork.engine.weights.lora import Adapter, load_adapters
from formwork.grammar.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Progress = Callable[[str], None]

GPU_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))
"""The device files that show that a machine has a GPU, on Linux and under WSL."""

logger = logging.getLogger(__name__)


def load_engine(
    options: EngineOptions, progress: Progress = lambda _: None, checkpoint: Checkpoint | None = None
) -> Engine:
    """Loads a model and builds its engine in this process.

    `checkpoint` replaces the one that the options name.
    """
    device = choose_device(options.device)
    if options.device == "auto" and device.type == "cpu" and _expects_gpu():
        logger.warning(
            "Serving from the CPU, as torch sees no GPU that it can use. The driver must support CUDA %s, "
            "and a container needs --gpus. To use the CPU on purpose, pass --device cpu.",
            torch.version.cuda,
        )
    options = with_default_max_running(options, device)
    progress(f"Loading {options.model}")
    checkpoint = checkpoint or open_checkpoint(options)
    # The fingerprint and other ranks must read the same commit, even if its branch moves on.
    options = options.model_copy(update={"revision": checkpoint.revision})
    receipt, adapters = _prepare(checkpoint, options, progress)
    tokenizer = checkpoint.tokenizer
    if options.chat_template:
        tokenizer.chat_template = read_template(options.chat_template)
    stop_tokens = find_stop_tokens(checkpoint, tokenizer)
    vision = _open_vision(checkpoint, options, progress)
    if vision:
        options = _with_room_for(vision.family.whole_tokens, options, device)
    with holding_room_for(vision.encode_largest if vision else None, device):
        runner = _choose_runner(checkpoint, receipt, adapters, options, progress)
    del adapters  # The runner has its own copies, so their memory can go back to the system below.
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, runner.info.vocab_size, stop_tokens)
    sampler = partial(_prepare_sampler, checkpoint, runner, options, device, progress)
    defaults = sampling_defaults(checkpoint, options.generation_config)
    engine = Engine(
        runner, sampler, tokenizer, vocabulary, options, vision=vision, generation_config=defaults
    )
    return_freed_memory()
    if vision:
        vision.max_length = engine.max_length
    if isinstance(runner, ParallelRunner):
        # Weakly, or the threads that watch the ranks would keep a dropped engine and its ranks alive.
        fail = weakref.WeakMethod(engine.fail)
        runner.followers.on_failure(lambda reason: call(reason) if (call := fail()) else None)
    return engine


def build_runner(
    checkpoint: Checkpoint, options: EngineOptions, progress: Progress = lambda _: None
) -> Runner:
    """Builds a runner with no engine around it, and checks it against transformers' forward pass."""
    receipt, adapters = _prepare(checkpoint, options, progress)
    return _choose_runner(checkpoint, receipt, adapters, options, progress)


def _prepare_sampler(
    checkpoint: Checkpoint, runner: Runner, options: EngineOptions, device: torch.device, progress: Progress
) -> Sampler:
    sampler = create_sampler(options.sampler, device, runner.info.vocab_size)
    if suppressed := suppressed_tokens(checkpoint, runner.info.vocab_size):
        sampler = SuppressingSampler(sampler, suppressed, device)
    if device.type == "cuda":
        progress(f"Using {runner.info.description}, for {options.max_running} sequences at once")
        progress("Compiling the sampler")
        warm_up(sampler, runner)
    return sampler


def _expects_gpu() -> bool:
    """Whether a GPU should be available: the machine has one, or the container's image asks for one."""
    has_sign = any(path.exists() for path in GPU_DEVICES) or "NVIDIA_DRIVER_CAPABILITIES" in os.environ
    return has_sign and torch.version.cuda is not None


def _prepare(
    checkpoint: Checkpoint, options: EngineOptions, progress: Progress
) -> tuple[Receipt, list[Adapter]]:
    """Refuses an unsupported or oversized model before its weights download, and sets its context length.

    Returns the record of an earlier start, and the LoRA adapters.
    """
    config, receipt = checkpoint.config, Receipt(checkpoint, options)
    has_passed = choose_device(options.device).type == "cpu" and receipt.plan is not None
    skeleton = None if has_passed else check_supported(checkpoint, options.ignore_config_key)
    if options.max_context:
        set_max_context(config, options.max_context)
    elif (context := max_context(config)) < (longest := stated_context(config)):
        progress(f"The context is {context:,} tokens; --max-context lifts it to {longest:,}")
    if skeleton is None:
        return receipt, load_adapters(options, checkpoint)
    _check_memory(checkpoint, skeleton, options)
    adapters = load_adapters(options, checkpoint)
    checkpoint.inspect()
    return receipt, adapters


def _check_memory(checkpoint: Checkpoint, skeleton: "PreTrainedModel", options: EngineOptions) -> None:
    device = choose_device(options.device)
    if device.type == "cpu":
        plain_bits = 32 if options.dtype == "float32" else 16
        packs = (
            options.fused and options.tensor_parallel == 1 and (plain_bits == 16 or bool(options.quantize))
        )
        free, place = free_host_bytes(), "this machine"
    else:
        plain_bits = 8 * choose_dtype(checkpoint, options, device).itemsize
        packs = options.fused and not triton_obstacle(device)
        cards = len(rank_devices(device, options.tensor_parallel))
        free = cards * torch.cuda.mem_get_info(device)[0]
        place = f"a set of {cards} cards like {device}" if cards > 1 else str(device)
    quantized_bits = checkpoint.inspect() if packs and checkpoint.quantized else {}
    footprint = Footprint(plain_bits, device.type != "cpu", quantized_bits, packs, options.quantize)
    check_fits(skeleton, footprint, free, place)


def _choose_runner(
    checkpoint: Checkpoint,
    receipt: Receipt,
    adapters: list[Adapter],
    options: EngineOptions,
    progress: Progress,
) -> Runner:
    config, device = checkpoint.config, choose_device(options.device)
    if device.type == "cpu" and options.fp8_kv:
        refuse(config, "--kv-cache-dtype fp8 needs a GPU")
    if device.type == "cpu" and options.quantize == "fp8":
        refuse(config, "--quantize fp8 needs a GPU, and the CPU takes int8 or int4")
    if device.type == "cpu" and options.tensor_parallel > 1 and options.quantize:
        refuse(config, f"on the CPU, --quantize {options.quantize} and --tensor-parallel exclude each other")
    if device.type == "cpu" and options.fused and options.tensor_parallel == 1:
        progress("Preparing the fused CPU layers")
        try:
            return build_fused_runner(checkpoint, adapters, options, receipt)
        except NotFusable as reason:
            if options.quantize:
                refuse(config, f"{options.quantize} needs the fused CPU layers, but {reason}")
            progress(f"Using the slower generic layers, not the fused ones: {reason}")
    elif device.type == "cpu" and options.quantize:
        refuse(config, f"{options.quantize} needs the fused layers, which --no-fused turns off")
    # The fused CPU path needs none of the modelling code that this imports.
    from formwork.engine.module_runners import build_module_runner

    return build_module_runner(checkpoint, adapters, options, device, progress)


def _with_room_for(tokens: int, options: EngineOptions, device: torch.device) -> EngineOptions:
    """Raises the token budget of a pass to at least `tokens`, so that a whole image fits in one."""
    step_tokens = options.step_tokens or (HOST_STEP_TOKENS if device.type == "cpu" else tokens)
    return options.model_copy(update={"step_tokens": tokens}) if step_tokens < tokens else options


def _open_vision(checkpoint: Checkpoint, options: EngineOptions, progress: Progress) -> ImageEncoder | None:
    try:
        return open_encoder(checkpoint, options, progress)
    except ModelRefused as reason:
        progress(f"Serving text only. {reason}")
        return None
