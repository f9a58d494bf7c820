"""Runs a vision tower's linear maps on the fused CPU path's 16-bit matrices."""

from pathlib import Path
from typing import Any

import torch
from cffi import FFI
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.activations import GELUTanh

from formwork.engine.cpu.compiler import KERNELS, load_compiled
from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.cpu.packed.readers import GRAIN

SOURCES = (Path(__file__).with_name("product.c"), KERNELS / "linear.c")
GELU_AFTER = {"fc1": "activation_fn", "linear_fc1": "act_fn"}
"""The first map of the towers' MLPs, and the activation that follows it, by their attributes' names."""

ffi = FFI()
ffi.cdef((KERNELS / "linear_api.h").read_text())
ffi.cdef("""
void multiply_rows(const Matrix *, const void *, int, const void *, int, void *, void *, int);
int block_rows(void);
""")


class _PackedLinear(nn.Module):
    def __init__(self, stock: nn.Linear, gelu: bool, kernels: Any, packer: Packer) -> None:
        super().__init__()
        self._gelu, self._kernels, self._packer = gelu, kernels, packer
        self._padding = (0, -stock.in_features % GRAIN)
        self._matrix = packer.pack("", pad(stock.weight, self._padding))
        self._bias = torch.zeros(self._matrix.panels * kernels.panel_outputs())
        if stock.bias is not None:
            self._bias[: stock.out_features] = stock.bias
        # Some towers read their maps' dtype or device. This stand-in has both, and no storage.
        self.weight = torch.full((), torch.nan).expand(stock.weight.shape)

    def forward(self, states: Tensor) -> Tensor:
        matrix, threads = self._matrix, torch.get_num_threads()
        inputs = (pad(states, self._padding) if any(self._padding) else states).contiguous()
        outputs = torch.empty(*states.shape[:-1], len(self._bias))
        room = torch.empty(threads, self._kernels.block_rows(), matrix.inputs)
        bias, source, target, scratch = (
            ffi.cast("void *", each.data_ptr()) for each in (self._bias, inputs, outputs, room)
        )
        rows = inputs.numel() // matrix.inputs
        self._kernels.multiply_rows(
            ffi.addressof(matrix), bias, self._gelu, source, rows, target, scratch, threads
        )
        return outputs[..., : matrix.outputs].contiguous()


@torch.no_grad()
def pack_tower(model: nn.Module) -> None:
    """Takes a model in fp32, and packs the maps that have weights. Raises `NotFusable` before any change."""
    kernels = load_compiled(SOURCES, [], ffi.dlopen)
    packer = Packer(ffi, kernels, "16-bit", cache_key=None)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear and not child.weight.is_meta:
                if gelu := isinstance(getattr(parent, GELU_AFTER.get(name, ""), None), GELUTanh):
                    setattr(parent, GELU_AFTER[name], nn.Identity())
                setattr(parent, name, _PackedLinear(child, gelu, kernels, packer))
