"""Chooses the runner for a model and its device, and checks it against the stock forward pass."""

from collections.abc import Callable

from transformers import PreTrainedModel

from formwork.engine.cpu.build import build_fused_runner
from formwork.engine.cpu.library import NotFusable
from formwork.engine.errors import ModelRefused
from formwork.engine.models.architecture import check_architecture, refuse
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.linear import pack_linear_maps
from formwork.engine.models.parity import Reference
from formwork.engine.models.runner import GenericRunner
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner


def build_runner(
    model: PreTrainedModel, options: EngineOptions, progress: Callable[[str], None] = lambda _: None
) -> Runner:
    """The model is used up: the runner alters it, or frees its weights."""
    check_architecture(model.config)
    model.eval().requires_grad_(False)
    if model.device.type == "cpu" and options.fused:
        progress("Preparing the fused CPU layers")
        try:
            return build_fused_runner(model, options)
        except NotFusable as reason:
            if options.quantize:
                refuse(model.config, f"int8 needs the fused CPU layers, but {reason}")
            progress(f"Using the slower generic layers, not the fused ones: {reason}")
    elif options.quantize:
        refuse(model.config, "int8 needs the fused layers, on the CPU")
    return _build_on_stock_layers(model, options)


def _build_on_stock_layers(model: PreTrainedModel, options: EngineOptions) -> Runner:
    on_cpu = model.device.type == "cpu"
    try:
        precision = pack_linear_maps(model, half=options.dtype != "float32") if on_cpu else None
        reference = Reference(model)
        decoder = PagedDecoder(model)
    except ModelRefused:
        raise
    except Exception as error:
        refuse(model.config, f"its code fails on a packed batch ({type(error).__name__}: {error})")
    if on_cpu:
        runner: Runner = GenericRunner(decoder, options, precision)
    else:
        from formwork.engine.gpu.build import build_cuda_runner

        runner = build_cuda_runner(decoder, options)
    if not (deviation := reference.error(runner)) <= reference.tolerance:
        refuse(model.config, f"on a paged cache its logits are {deviation:.0%} off its stock forward pass")
    return runner
