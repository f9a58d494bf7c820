"""A Triton kernel for short causal convolutions, whose past inputs are kept in a paged cache."""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from formwork.engine.models.layers import Convolution

_COLUMNS = 512


def convolve(
    caches: Mapping[Convolution, Tensor], slots: Tensor, convolution: Convolution, inputs: Tensor
) -> Tensor:
    """Runs a short convolution over paged inputs in Triton, as `Caches.convolve` does in torch."""
    cache, output = caches[convolution], inputs.new_empty(inputs.shape)
    cache[slots[:, -1]] = inputs
    _convolve_windows[len(inputs), triton.cdiv(convolution.channels, _COLUMNS)](
        cache,
        slots,
        convolution.weight,
        convolution.bias,
        output,
        CHANNELS=convolution.channels,
        TAPS=convolution.window,
        COLUMNS=_COLUMNS,
    )
    return output


@triton.jit
def _convolve_windows(
    cache, slots, weight, bias, output, CHANNELS: tl.constexpr, TAPS: tl.constexpr, COLUMNS: tl.constexpr
):
    token, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < CHANNELS
    total = tl.zeros((COLUMNS,), tl.float32)
    for tap in tl.static_range(TAPS):
        slot = tl.load(slots + token * TAPS + tap).to(tl.int64)
        inputs = tl.load(cache + slot * CHANNELS + columns, columns < tl.where(slot < 0, 0, CHANNELS), 0.0)
        total += inputs.to(tl.float32) * tl.load(weight + tap * CHANNELS + columns, real, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, real, 0.0).to(tl.float32)
    tl.store(output + token * CHANNELS + columns, total, mask=real)
