"""The CPU kernels' matrix products and attention, for inference inside any fp32 torch model."""

from functools import cache
from typing import Any

import torch
from cffi import FFI
from torch import Tensor, nn
from torch.nn.functional import pad

from formwork.engine.cpu.compiler import KERNELS
from formwork.engine.cpu.library import address
from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.cpu.packed.readers import GRAIN, Precision
from formwork.engine.cpu.threads import load_threaded

HEAD_GRAIN = 8

ffi = FFI()
ffi.cdef((KERNELS / "linear_api.h").read_text())
ffi.cdef("""
void multiply_rows(const Matrix *, const void *, int, const void *, int, void *, void *, int);
int block_rows(void);
void attend_all(const void *, const void *, const void *, void *, int, int, int, float, void *, int);
size_t attention_room(int, int);
""")


@cache
def _kernels() -> Any:
    return load_threaded([KERNELS / "modules.c", KERNELS / "linear.c"], [], ffi.dlopen)


def new_packer(precision: Precision) -> Packer:
    """Makes a packer for the weights of `PackedLinear`s. Raises `NotFusable` if C does not compile."""
    return Packer(ffi, _kernels(), precision, cache_key=None)


class PackedLinear(nn.Module):
    """An `nn.Linear` that runs on the CPU kernels. With `gelu`, the tanh form of GELU follows it."""

    def __init__(
        self, packer: Packer, weight: Tensor, bias: Tensor | None = None, gelu: bool = False
    ) -> None:
        super().__init__()
        self._gelu, self._packer = gelu, packer
        self._matrix = packer.pack("", _padded(weight.detach()))
        self._bias = torch.zeros(self._matrix.panels * _kernels().panel_outputs())
        if bias is not None:
            self._bias[: len(bias)] = bias.detach()
        # Some models read their projections' dtype or device. This stand-in has both, and no storage.
        self.weight = torch.full((), torch.nan).expand(weight.shape)

    def forward(self, states: Tensor) -> Tensor:
        if states.dtype != torch.float32 or states.shape[-1] != self.weight.shape[1]:
            raise ValueError(f"{states.dtype} {list(states.shape)} doesn't fit {list(self.weight.shape)}")
        matrix, threads = self._matrix, torch.get_num_threads()
        inputs = _padded(states)
        outputs = torch.empty(*states.shape[:-1], len(self._bias))
        room = torch.empty(threads, _kernels().block_rows(), matrix.inputs)
        bias, source, target, scratch = map(address, (self._bias, inputs, outputs, room))
        rows = inputs.numel() // matrix.inputs
        _kernels().multiply_rows(
            ffi.addressof(matrix), bias, self._gelu, source, rows, target, scratch, threads
        )
        return outputs[..., : matrix.outputs].contiguous()


def attend_all(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Computes non-causal attention on the CPU kernels. All four tensors are [tokens, heads, dim]."""
    tokens, heads, dim = query.shape
    states = [_padded(each, HEAD_GRAIN) for each in (query, key, value)]
    output, padded_dim = torch.empty(states[0].shape), states[0].shape[-1]
    room = torch.empty(heads, _kernels().attention_room(tokens, padded_dim))
    sizes, threads = (tokens, heads, padded_dim, scale), torch.get_num_threads()
    _kernels().attend_all(*map(address, (*states, output)), *sizes, address(room), threads)
    return output[..., :dim]


def _padded(states: Tensor, grain: int = GRAIN) -> Tensor:
    """Pads activations with zeros to a width that is a multiple of `grain`, as the CPU kernels need."""
    missing = -states.shape[-1] % grain
    return (pad(states, (0, missing)) if missing else states).contiguous()
