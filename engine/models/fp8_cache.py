"""The KV cache in FP8, for `--kv-cache-dtype fp8`. `gpu/kernels.py` reads and writes the same bytes.

A slot has a byte for each key's and value's element, and then a float32 scale for each head's key and for
each head's value. Each vector is scaled by its own largest element, so none is clipped and no model needs
calibration.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from formwork.engine.models.layers import AttentionLayer

FP8_CACHE = torch.uint8
"""The type of the tensor that holds a KV cache in FP8."""
_FP8 = torch.float8_e4m3fn


def slot_bytes(layer: AttentionLayer) -> int:
    """Returns the bytes of one token's FP8 keys and values, padded to 16 for the card's loads."""
    return -(-sum(_sizes(layer)) // 16) * 16


def encode(layer: AttentionLayer, key: Tensor, value: Tensor) -> Tensor:
    """Quantizes keys and values to FP8, as one cache slot for each token."""
    codes, scales = [], []
    for states in key.float(), value.float():
        scales.append(states.abs().amax(2, keepdim=True).clamp(min=1e-20) / torch.finfo(_FP8).max)
        codes.append((states / scales[-1]).to(_FP8))
    slots = torch.cat([part.flatten(1).contiguous().view(FP8_CACHE) for part in (*codes, *scales)], 1)
    return pad(slots, (0, slot_bytes(layer) - slots.shape[1]))


def decode(layer: AttentionLayer, slots: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Dequantizes FP8 cache slots to keys and values, each of shape (slots, KV heads, head size)."""
    sizes = _sizes(layer)
    parts = [part.unflatten(1, (layer.kv_heads, -1)) for part in slots[:, : sum(sizes)].split(sizes, 1)]
    return [
        (codes.view(_FP8).float() * scales.view(torch.float32)).to(dtype)
        for codes, scales in zip(parts[:2], parts[2:], strict=True)
    ]


def _sizes(layer: AttentionLayer) -> list[int]:
    return [layer.kv_heads * size for size in (layer.key_dim, layer.value_dim, 4, 4)]
