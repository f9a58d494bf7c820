"""A quantization method stores one matrix as several tensors, whose names differ in their endings."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol, TypeAlias

from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.lazy import Experts, Reader
from formwork.engine.weights.quantized import Matrix

Readers: TypeAlias = Mapping[str, Callable[[], Tensor]]


class Method(Protocol):
    parts: dict[str, str]
    """What each of a matrix's tensors is, by what stands in its name in place of `.weight`.

    A matrix is quantized if it has "scales", and then it must have "values".
    """

    def decode(self, parts: dict[str, Tensor]) -> Matrix: ...


def gather_matrices(stored: Readers, method: Method) -> dict[str, Reader | Experts]:
    """Puts one reader, under the plain weight's name, in place of each quantized matrix's tensors."""
    weights: dict[str, Reader | Experts] = dict(stored)
    endings = [ending for ending, part in method.parts.items() if part == "scales"]
    for key in stored:
        if (ending := next(filter(key.endswith, endings), None)) is None:
            continue
        stem = key.removesuffix(ending)
        keys = {part: stem + ending for ending, part in method.parts.items() if stem + ending in stored}
        if "values" not in keys:
            raise Unreadable(f"its tensor {key} scales no quantized matrix")
        readers = {part: stored[key] for part, key in keys.items()}
        for part in keys.values():
            del weights[part]
        # Stacked experts are a bare parameter, not a module's weight.
        name = f"{stem}.weight" if ending.startswith(".") else stem
        decode = partial(_decode, method, readers, name)
        values = readers["values"]()
        weights[name] = Experts(len(values), decode) if values.ndim > 2 else decode
    return weights


def _decode(method: Method, readers: Readers, name: str, expert: int | None = None) -> Matrix:
    parts = {part: read() for part, read in readers.items()}
    if expert is not None:
        parts = {part: tensor if part == "shape" else tensor[expert] for part, tensor in parts.items()}
    try:
        return method.decode(parts)
    except KeyError as error:
        raise Unreadable(f"the quantized matrix {name} lacks its {error.args[0]}") from None
    except (RuntimeError, ValueError) as error:
        raise Unreadable(f"the tensors of the quantized matrix {name} don't fit together ({error})") from None
