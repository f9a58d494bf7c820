"""Hooks that inject image embeddings and M-RoPE positions into a text-only decoder."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from formwork.engine.models.context import forward_context
from formwork.engine.models.images import ImageRows


def hook_images(body: Any) -> None:
    body.get_input_embeddings().register_forward_hook(_embed)
    for index, layer in enumerate(getattr(body, "layers", ())):
        layer.register_forward_hook(partial(_add_deepstack, index))
    if rotary := getattr(body, "rotary_emb", None):
        rotary.register_forward_hook(_rotate)


def _images() -> ImageRows | None:
    context = forward_context.get(None)
    return context.images if context else None


def _embed(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
    images = _images()
    return embeddings.index_copy(1, images.rows, images.embeddings[None]) if images else embeddings


def _add_deepstack(index: int, _: nn.Module, __: Any, hidden: Tensor) -> Tensor:
    if (images := _images()) and index < len(images.deepstack):
        return hidden.index_add(1, images.rows, images.deepstack[index][None])
    return hidden


def _rotate(rotary: Any, arguments: Any, rotation: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Applies M-RoPE, in which each frequency takes its angle from the position on one of three axes."""
    if not (images := _images()) or not images.rope_axes:
        return rotation
    positions = images.rope_positions
    axes = torch.tensor(images.rope_axes * 2, device=positions.device)
    return tuple(
        torch.take_along_dim(each.view(3, -1, len(axes)), axes[None, None], 0)
        for each in rotary.forward(arguments[0], positions.view(1, -1))
    )
