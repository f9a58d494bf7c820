"""An MLP's gated activation function, as one Triton kernel."""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from formwork.engine.families.spec.parts import ActivationKind

_COLUMNS = 1024


@dataclass(frozen=True)
class Activation:
    kind: ActivationKind
    alpha: float = 1.0
    limit: float = 0.0
    """The bound at which a clamped SwiGLU clips its inputs. Other activations have no limit or alpha."""

    def __call__(self, gates: Tensor, values: Tensor | None = None) -> Tensor:
        rows, width = gates.shape
        output = gates.new_empty(rows, width)
        _activate[rows, triton.cdiv(width, _COLUMNS)](
            gates,
            gates.stride(0),
            values,
            0 if values is None else values.stride(0),
            output,
            width,
            STEP=gates.stride(1),
            KIND=self.kind,
            ALPHA=self.alpha,
            LIMIT=self.limit,
            COLUMNS=_COLUMNS,
        )
        return output

    def gated(self, joined: Tensor, interleaved: bool = False) -> Tensor:
        """Applies a gated activation to joined gate and up outputs, which are halves or interleaved."""
        return self(joined[:, ::2], joined[:, 1::2]) if interleaved else self(*joined.chunk(2, 1))


@triton.jit
def _activate(
    gates,
    gate_stride,
    values,
    value_stride,
    output,
    width,
    STEP: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(gates + row * gate_stride + columns * STEP, columns < width, 0.0).to(tl.float32)
    if KIND == "squared_relu":
        result = tl.where(gate < 0, 0.0, gate * gate)
    elif KIND == "gelu":  # (1 + tanh(x)) / 2 is sigmoid(2x).
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        if KIND == "clamped":
            gate = tl.minimum(gate, LIMIT)
        result = gate * tl.sigmoid(ALPHA * gate)
    if values is not None:
        value = tl.load(values + row * value_stride + columns * STEP, columns < width, 0.0).to(tl.float32)
        if KIND == "clamped":
            value = tl.minimum(tl.maximum(value, -LIMIT), LIMIT) + 1
        result *= value
    tl.store(output + row * width + columns, result, mask=columns < width)
