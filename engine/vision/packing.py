"""Runs a vision tower's projections and attention on the fused CPU path's 16-bit kernels."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from cffi import FFI
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from formwork.engine.cpu.compiler import KERNELS
from formwork.engine.cpu.library import address
from formwork.engine.cpu.packed.packer import Packer
from formwork.engine.cpu.packed.readers import GRAIN
from formwork.engine.cpu.threads import load_threaded

ATTENTION = "formwork_vision"
SOURCES = (Path(__file__).with_name("kernels.c"), KERNELS / "linear.c")
GELU_AFTER = {"fc1": "activation_fn", "linear_fc1": "act_fn"}
"""The first projection of the towers' MLPs, and the activation after it, by their attributes' names."""

ffi = FFI()
ffi.cdef((KERNELS / "linear_api.h").read_text())
ffi.cdef("""
void multiply_rows(const Matrix *, const void *, int, const void *, int, void *, void *, int);
int block_rows(void);
void attend_all(const void *, const void *, const void *, void *, int, int, int, float, void *, size_t, int);
""")


@cache
def _kernels() -> Any:
    return load_threaded(SOURCES, [], ffi.dlopen)


class _PackedLinear(nn.Module):
    def __init__(self, stock: nn.Linear, gelu: bool, packer: Packer) -> None:
        super().__init__()
        self._gelu, self._packer = gelu, packer
        self._matrix = packer.pack("", _whole_grains(stock.weight))
        self._bias = torch.zeros(self._matrix.panels * _kernels().panel_outputs())
        if stock.bias is not None:
            self._bias[: stock.out_features] = stock.bias
        # Some towers read their projections' dtype or device. This stand-in has both, and no storage.
        self.weight = torch.full((), torch.nan).expand(stock.weight.shape)

    def forward(self, states: Tensor) -> Tensor:
        matrix, threads = self._matrix, torch.get_num_threads()
        inputs = _whole_grains(states)
        outputs = torch.empty(*states.shape[:-1], len(self._bias))
        room = torch.empty(threads, _kernels().block_rows(), matrix.inputs)
        bias, source, target, scratch = map(address, (self._bias, inputs, outputs, room))
        rows = inputs.numel() // matrix.inputs
        _kernels().multiply_rows(
            ffi.addressof(matrix), bias, self._gelu, source, rows, target, scratch, threads
        )
        return outputs[..., : matrix.outputs].contiguous()


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **settings: Any,
) -> tuple[Tensor, None]:
    """As transformers' attention functions. The kernel takes one image, whose tokens all see each other."""
    if attention_mask is not None or len(query) > 1 or not query.shape == key.shape == value.shape:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings)
    _, heads, tokens, dim = query.shape
    states = [_whole_grains(each.transpose(1, 2)) for each in (query, key, value)]
    output, padded_dim = torch.empty(states[0].shape), states[0].shape[-1]
    room = torch.zeros(heads, (tokens // GRAIN + 2) * GRAIN, padded_dim + 2)
    sizes = (tokens, heads, padded_dim, settings.get("scaling") or dim**-0.5)
    threads = torch.get_num_threads()
    _kernels().attend_all(*map(address, (*states, output)), *sizes, address(room), room[0].nbytes, threads)
    return output[..., :dim], None


def _whole_grains(states: Tensor) -> Tensor:
    """Contiguous, and padded with zeros to a width that the kernels take."""
    missing = -states.shape[-1] % GRAIN
    return (pad(states, (0, missing)) if missing else states).contiguous()


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


@torch.no_grad()
def pack_tower(model: PreTrainedModel) -> None:
    """Packs the projections of a model in fp32 that have weights. Raises `NotFusable` before any change."""
    packer = Packer(ffi, _kernels(), "16-bit", cache_key=None)
    model.set_attn_implementation({"vision_config": ATTENTION})
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear and not child.weight.is_meta:
                if gelu := isinstance(getattr(parent, GELU_AFTER.get(name, ""), None), GELUTanh):
                    setattr(parent, GELU_AFTER[name], nn.Identity())
                setattr(parent, name, _PackedLinear(child, gelu, packer))
