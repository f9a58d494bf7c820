"""From a model's name to an engine."""

from collections.abc import Callable
from functools import partial

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from formwork.engine.cpu.build import build_fused_runner
from formwork.engine.cpu.library import NotFusable
from formwork.engine.engine import Engine
from formwork.engine.errors import ModelRefused
from formwork.engine.models.architecture import check_architecture, refuse
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.linear import pack_linear_maps
from formwork.engine.models.loading import load_model
from formwork.engine.models.parity import Reference
from formwork.engine.models.runner import GenericRunner
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Runner
from formwork.engine.sampling import create_sampler
from formwork.grammar.vocabulary import Vocabulary


def load_engine(options: EngineOptions, progress: Callable[[str], None] = lambda _: None) -> Engine:
    model = load_model(options, progress)
    tokenizer = _load_tokenizer(options)
    stop_tokens = _stop_tokens(model, tokenizer)
    device = model.device
    runner = build_runner(model, options, progress)
    del model
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, runner.info.vocab_size, stop_tokens)
    sampler = partial(create_sampler, options.sampler, device, vocabulary.size)
    return Engine(runner, sampler, tokenizer, vocabulary, options)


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


def _load_tokenizer(options: EngineOptions) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model, trust_remote_code=options.trust_remote_code)
    except (OSError, ValueError) as error:
        raise ModelRefused(f"The tokenizer of {options.model} can't be loaded: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelRefused(f"{options.model} has no tokenizer.json, which constraints need.")
    return tokenizer


def _stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    declared = model.generation_config.eos_token_id
    tokens = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    stop_tokens = [token for token in dict.fromkeys(tokens) if token is not None]
    if not stop_tokens:
        raise ModelRefused("The model names no end-of-sequence token, so no reply could stop.")
    return stop_tokens
