"""Groups the tensors of each quantized matrix, such as its values and scales, under one reader."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.mapped import StoredTensor
from formwork.engine.weights.quantized import Matrix

STACK = re.compile(r"(.*\.experts\.\w*?_proj)(?:[._](.+))?")
"""Matches the name of a tensor of stacked MoE experts, and splits off a suffix such as `_scale`."""
NOT_OF_THE_WEIGHTS = re.compile(r"bias|(input|output|activation|act|[qkv])_(global_)?(scale|zero_point|bias)")
"""Matches a module's tensors that are not part of its quantized weight, such as activation scales."""
COMMON_KEYS = {
    "quant_method",
    # Which modules are quantized, as their tensors tell too.
    *("modules_to_not_convert", "modules_to_convert", "modules_in_block_to_quantize", "ignored_layers"),
    *("block_name_to_quantize", "to_quant_block_names", "quant_block_list", "lm_head", "ignore"),
    # AutoRound adds these to each format that it writes: how it tuned the rounding, and rounds activations.
    *("provider", "autoround_version", "amp", "batch_size", "dataset", "enable_minmax_tuning", "iters", "lr"),
    *("enable_norm_bias_tuning", "enable_quanted_input", "gradient_accumulate_steps", "low_gpu_mem_usage"),
    *("minmax_lr", "nsamples", "n_samples", "seqlen", "train_bs", "scale_dtype", "data_type", "extra_config"),
    *("act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym", "bits", "group_size", "sym"),
    *("static_kv_dtype", "static_kv_granularity", "static_attention_dtype", "static_attention_granularity"),
}
"""Keys of a quantization config that no method needs for reading the weights."""
_device: ContextVar[torch.device | None] = ContextVar("device", default=None)


@contextmanager
def decoding_on(device: torch.device) -> Iterator[None]:
    """A context in which quantized matrices are unpacked on the given device."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


class Method(Protocol):
    parts: dict[str, str]
    """Maps the name endings of a quantized matrix's tensors to their roles, such as "scales".

    A matrix is quantized if it has "scales", and then it must have "values".
    """
    stacks_transposed: bool
    """Whether a method stores MoE experts as [experts, inputs, outputs], where the shapes don't tell."""

    def decode(self, parts: dict[str, Tensor]) -> Matrix:
        """Builds a quantized matrix from its stored tensors, on the device that they are on."""


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """The reader of a quantized matrix, or of a stack of experts."""

    method: Method
    name: str
    parts: dict[str, StoredTensor]

    @property
    def size(self) -> int:
        """Returns the matrix's bytes once loaded. NVFP4's 8-bit scales then take 16 bits."""
        scales = self.parts["scales"]
        growth = scales.size if scales.dtype == torch.float8_e4m3fn else 0
        return sum(part.size for part in self.parts.values()) + growth

    @property
    def is_stack(self) -> bool:
        return len(self.parts["values"].shape) > 2

    def __call__(self) -> Matrix:
        return self._decode({part: read().to(_device.get()) for part, read in self.parts.items()})

    def expert(self, outputs: int, index: int) -> Matrix:
        """Reads one expert's quantized matrix from a stack of MoE experts, as [outputs, inputs]."""
        rows, columns = self.parts["values"].shape[1:3]
        transposed = self.method.stacks_transposed if rows == columns else rows != outputs
        parts = {part: read() for part, read in self.parts.items()}
        parts = {part: each[index] if each.ndim and part != "shape" else each for part, each in parts.items()}
        parts = {part: each.to(_device.get()) for part, each in parts.items()}
        if transposed:
            parts = {part: each.T.contiguous() if each.ndim == 2 else each for part, each in parts.items()}
        return self._decode(parts)

    def _decode(self, parts: dict[str, Tensor]) -> Matrix:
        try:
            return self.method.decode(parts)
        except torch.OutOfMemoryError:
            raise
        except KeyError as error:
            raise Unreadable(f"the quantized matrix {self.name} lacks its {error.args[0]}") from None
        except (RuntimeError, ValueError) as error:
            reason = f"the tensors of the quantized matrix {self.name} don't fit together ({error})"
            raise Unreadable(reason) from None


def gather_matrices(
    stored: Mapping[str, StoredTensor], method: Method
) -> dict[str, StoredTensor | StoredMatrix]:
    """Groups each quantized matrix's tensors, such as values and scales, into one reader under its name."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in stored:
        name, ending = _split(key)
        modules[name][ending] = key
    weights: dict[str, StoredTensor | StoredMatrix] = dict(stored)
    for name, endings in modules.items():
        keys = {method.parts[ending]: key for ending, key in endings.items() if ending in method.parts}
        if "scales" not in keys:
            continue
        if "values" not in keys:
            raise Unreadable(f"its tensor {keys['scales']} scales no quantized matrix")
        for ending, key in endings.items():
            if ending not in method.parts and not NOT_OF_THE_WEIGHTS.fullmatch(ending):
                raise Unreadable(f"its quantized matrix has a tensor {key}, whose effect is not known")
        for key in keys.values():
            del weights[key]
        weights[name] = StoredMatrix(method, name, {part: stored[key] for part, key in keys.items()})
    return weights


def check_keys(section: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuses a quantization config with an unknown key, unless its value is empty or false."""
    if unknown := [key for key, value in section.items() if value and key not in {*known, *COMMON_KEYS}]:
        raise Unreadable(f"its quantization config sets {', '.join(unknown)}, whose effect is not known")


def _split(key: str) -> tuple[str, str]:
    """Splits a quantized tensor's name into the plain weight's name and a suffix such as `scales`."""
    if match := STACK.fullmatch(key):
        # A stack's "scale" is renamed, since other modules have weights of that name.
        return match[1], "weight_scale" if match[2] == "scale" else match[2] or "weight"
    module, _, ending = key.rpartition(".")
    return f"{module}.weight", ending
