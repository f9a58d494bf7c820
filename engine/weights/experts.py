"""Reads MoE experts' weights from the forms in which quantizers store them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.lazy import Experts, Reader
from formwork.engine.weights.methods.method import StoredMatrix
from formwork.engine.weights.quantized import Matrix, concatenate, dense, interleave

ONE_EXPERT = re.compile(
    r"(?P<module>.*\.experts)\.(?:(\d+)\.(\w+_proj)|(\w+_proj)s\.(\d+))\.(?P<kind>weight|bias)"
)
"""Matches the name of one expert's module, such as experts.3.down_proj or experts.down_projs.3."""


def group_experts(stored: Mapping[str, Reader]) -> dict[str, list[list[Reader]]]:
    """Groups the readers of separately stored MoE experts by their parameter, and then by projection."""
    found: dict[tuple[str, str], dict[str, dict[int, Reader]]] = defaultdict(lambda: defaultdict(dict))
    for key, reader in stored.items():
        if match := ONE_EXPERT.fullmatch(key):
            ending = "_bias" if match["kind"] == "bias" else ""
            found[match["module"], ending][match[3] or match[4]][int(match[2] or match[5])] = reader
    stacks = {}
    for (module, ending), projections in found.items():
        # An expert past a gap is left out, so that it can't take the place of the missing one.
        lists = {
            name: [readers[index] for index in range(len(readers)) if index in readers]
            for name, readers in projections.items()
        }
        if "gate_proj" in lists:
            stacks[f"{module}.gate_up_proj{ending}"] = [lists.pop("gate_proj"), lists.pop("up_proj", [])]
        stacks |= {f"{module}.{name}{ending}": [readers] for name, readers in lists.items()}
    return stacks


def stack_experts(projections: list[list[Reader]], name: str, model: PreTrainedModel) -> Reader | Experts:
    """Returns a reader for an MoE parameter whose experts are stored separately. Each stays quantized."""
    stack, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
    if any(len(readers) != len(stack) for readers in projections):
        raise Unreadable(f"it doesn't have all {len(stack)} experts of {name}")
    alternates = len(projections) == 2 and not getattr(module, "is_concatenated", True)

    def read(expert: int) -> Matrix:
        parts = [readers[expert]() for readers in projections]
        return interleave(*parts) if alternates else concatenate(parts)

    def read_biases() -> Tensor:
        return torch.stack([dense(read(expert)) for expert in range(len(stack))])

    if stack.ndim == 2:
        return read_biases
    size = sum(each.size for readers in projections for each in readers if isinstance(each, StoredMatrix))
    return Experts(len(stack), read, size)


def quantized_stack(stored: StoredMatrix, name: str, model: PreTrainedModel) -> Experts:
    """Returns a reader for an MoE parameter whose experts are stored as one quantized tensor."""
    stack, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
    outputs = stack.shape[2 if getattr(module, "is_transposed", False) else 1]
    return Experts(len(stack), partial(stored.expert, outputs), stored.size)
