"""The settings that go with a model's weights: its sampling defaults, chat template and stop tokens."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from formwork.engine.errors import ModelRefused
from formwork.engine.weights.checkpoint import Checkpoint

TRUNCATION = ("top_p", "top_k", "min_p")
SAMPLING_DEFAULTS = {
    "off": (),
    "truncation": TRUNCATION,
    "auto": ("temperature", *TRUNCATION, "repetition_penalty"),
}
"""The checkpoint's sampling defaults that apply under each value of `--generation-config`."""


def sampling_defaults(checkpoint: Checkpoint, choice: str) -> dict[str, Any]:
    config, names = checkpoint.generation_config, SAMPLING_DEFAULTS[choice]
    stated = {name: value for name in names if (value := getattr(config, name, None)) is not None}
    if "top_k" in stated:
        stated["top_k"] = max(stated["top_k"], 0)  # llama.cpp and vLLM write -1 for none.
    return stated | {"temperature": 0.0} if config.do_sample is False and "temperature" in names else stated


def suppressed_tokens(checkpoint: Checkpoint, vocab_size: int) -> list[int]:
    """The tokens that the model must never write. As in transformers, ids beyond its head are ignored."""
    return [token for token in checkpoint.generation_config.suppress_tokens or () if 0 <= token < vocab_size]


def read_template(path: str) -> str:
    try:
        template = Path(path).expanduser().read_text("utf-8-sig")
        if not template.strip():
            raise ModelRefused(f"The chat template {path} is empty.")
        render_jinja_template(conversations=[], chat_template=template)
    except OSError as error:
        raise ModelRefused(f"Can't read the chat template {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ModelRefused(f"The chat template {path} is not in UTF-8.") from error
    except TemplateSyntaxError as error:
        cause = f"line {error.lineno}: {error.message}".rstrip(".")
        raise ModelRefused(f"The chat template {path} is not valid Jinja at {cause}.") from error
    return template


def find_stop_tokens(checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    declared = checkpoint.generation_config.eos_token_id
    tokens = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    stop_tokens = [token for token in dict.fromkeys(tokens) if token is not None]
    if not stop_tokens:
        raise ModelRefused("The model names no end-of-sequence token, so no reply could stop.")
    return stop_tokens
