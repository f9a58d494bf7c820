"""From a model's name to an engine."""

import atexit
import gc
from collections.abc import Callable
from functools import partial

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from formwork.engine.engine import Engine
from formwork.engine.errors import ModelRefused
from formwork.engine.models.build import build_runner
from formwork.engine.models.loading import load_model
from formwork.engine.options import EngineOptions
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
    engine = Engine(runner, sampler, tokenizer, vocabulary, options)
    # A full collection walks every object of torch and transformers, which would stall many passes.
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)
    return engine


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
