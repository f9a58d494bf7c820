"""Builds a runner on transformers' own modules: on the CPU's generic path, on a GPU, or in several ranks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from transformers import PreTrainedModel

from formwork.engine.errors import ModelRefused, summary
from formwork.engine.gpu.build import build_cuda_runner, load_model
from formwork.engine.models.architecture import refuse, set_max_context
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.footprint import Footprint, check_fits
from formwork.engine.models.linear import pack_matrices
from formwork.engine.models.lora import attach_adapters
from formwork.engine.models.memory import free_host_bytes
from formwork.engine.models.parity import FP8_KV_TOLERANCE, TOLERANCES, Reference
from formwork.engine.models.runner import GenericRunner
from formwork.engine.options import EngineOptions
from formwork.engine.parallel.checkpoint import ShardedCheckpoint
from formwork.engine.parallel.cuts import Rank
from formwork.engine.parallel.group import Group
from formwork.engine.parallel.hooks import join_ranks
from formwork.engine.parallel.runner import rank_devices, start_ranks
from formwork.engine.protocols import Runner
from formwork.engine.weights.checkpoint import Checkpoint, open_checkpoint
from formwork.engine.weights.lora import Adapter, load_adapters
from formwork.engine.weights.modules import streamed_model
from formwork.engine.weights.skeleton import build_skeleton


def build_module_runner(
    checkpoint: Checkpoint,
    adapters: list[Adapter],
    options: EngineOptions,
    device: torch.device,
    progress: Callable[[str], None],
) -> Runner:
    if options.tensor_parallel == 1:
        skeleton = build_skeleton(checkpoint.config, trust_remote_code=checkpoint.trust_remote_code)
        return _build_from_modules(checkpoint, skeleton, adapters, options, device)
    shard = ShardedCheckpoint(checkpoint, Rank(0, options.tensor_parallel))
    progress(f"Starting {options.tensor_parallel} tensor-parallel ranks")
    return start_ranks(
        rank_devices(device, options.tensor_parallel),
        partial(build_shard_runner, shard, adapters, options),
        partial(_build_follower, options),
    )


def build_shard_runner(
    shard: ShardedCheckpoint, adapters: list[Adapter], options: EngineOptions, group: Group
) -> Runner:
    """Builds the model runner of one tensor-parallel rank. All ranks must call it at once."""
    options = options.model_copy(update={"device": str(group.device)})
    adapters = [shard.shard_adapter(adapter) for adapter in adapters]
    join = partial(join_ranks, shard, group)
    return _build_from_modules(shard, shard.skeleton, adapters, options, group.device, join)


def _build_follower(options: EngineOptions, group: Group) -> Runner:
    checkpoint = open_checkpoint(options)
    if options.max_context:
        set_max_context(checkpoint.config, options.max_context)
    shard = ShardedCheckpoint(checkpoint, group.rank)
    return build_shard_runner(shard, load_adapters(options, checkpoint), options, group)


def _build_from_modules(
    checkpoint: Checkpoint,
    skeleton: PreTrainedModel,
    adapters: list[Adapter],
    options: EngineOptions,
    device: torch.device,
    join: Callable[[PreTrainedModel], ExitStack] = lambda _: ExitStack(),
) -> Runner:
    """Builds a runner on transformers' modules, and checks it against transformers' forward pass.

    `join` adds tensor parallelism's hooks to the model. It is called twice, since packing replaces modules.
    """
    on_cpu, half = device.type == "cpu", options.dtype != "float32"
    if on_cpu:
        check_fits(
            skeleton, Footprint(16 if half else 32, holds_embeddings=False), free_host_bytes(), "this machine"
        )
    model = streamed_model(checkpoint) if on_cpu else load_model(checkpoint, options, device)
    try:
        with join(model):
            reference = Reference(model)
        precision = pack_matrices(model, half) if on_cpu else None
        if precision == "float16":
            reference.tolerance = TOLERANCES[torch.float16]
        attach_adapters(model, adapters)
        join(model)
        decoder = PagedDecoder(model)
        if on_cpu:
            runner: Runner = GenericRunner(decoder, options, precision)
        else:
            runner = build_cuda_runner(decoder, options, reference)
        deviation = reference.error(runner)
    except ModelRefused:
        raise
    except Exception as error:
        refuse(checkpoint.config, f"its first pass on {device} failed ({summary(error)})")
    if options.fp8_kv and not deviation <= FP8_KV_TOLERANCE:
        refuse(model.config, f"under --kv-cache-dtype fp8 its logits are {deviation:.0%} off transformers'")
    if not options.fp8_kv and not deviation <= reference.tolerance:
        refuse(
            model.config, f"on a paged cache its logits are {deviation:.0%} off transformers' forward pass"
        )
    return runner
