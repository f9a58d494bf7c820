"""From a model's name to its weights on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from formwork.engine.errors import ModelRefused
from formwork.engine.models.architecture import check_architecture, refuse
from formwork.engine.options import EngineOptions


def load_model(options: EngineOptions, progress: Callable[[str], None]) -> PreTrainedModel:
    device = _choose_device(options.device)
    _check_folder(options.model)
    progress(f"Loading {options.model}")
    with _refusing(options):
        config = AutoConfig.from_pretrained(options.model, trust_remote_code=options.trust_remote_code)
    check_architecture(config)
    with _refusing(options):
        model, report = AutoModelForCausalLM.from_pretrained(
            options.model,
            config=config,
            dtype=_choose_dtype(options, device, config.dtype),
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
        )
        model.to(device)
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them at random.
        refuse(
            config, f"its checkpoint lacks {len(missing)} of a language model's weights, such as {missing[0]}"
        )
    return model


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise ModelRefused(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ModelRefused(
            f"There is no device {name!r}: torch sees {torch.cuda.device_count()} CUDA devices."
        )
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def _choose_dtype(
    options: EngineOptions, device: torch.device, stored: torch.dtype | None
) -> torch.dtype | str:
    if device.type == "cpu":
        # The CPU's runners convert the weights as they pack them, so a second rounding would only lose.
        return "auto"
    if options.dtype != "auto":
        return getattr(torch, options.dtype)
    if stored != torch.float16 and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def _check_folder(name: str) -> None:
    path = Path(name)
    if path.is_file():
        raise ModelRefused(f"{name} is a file. Give the folder that holds config.json and the safetensors.")
    if path.is_dir() and not (path / "config.json").exists():
        raise ModelRefused(f"The folder {name} has no config.json, so it holds no transformers model.")
    if not path.exists() and name.startswith(("/", ".", "~")):
        raise ModelRefused(f"There is no folder {name}.")


@contextmanager
def _refusing(options: EngineOptions) -> Iterator[None]:
    """The hub, safetensors and transformers raise many types for a model that is missing or broken."""
    try:
        yield
    except Exception as error:
        if "trust_remote_code" in str(error) and not options.trust_remote_code:
            reason = "it needs to run code from its repository. If you trust that, pass --trust-remote-code."
        else:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelRefused(f"Can't load {options.model}: {reason}") from error
