"""Expands a prompt's image placeholders into the tokens and positions of the encoded images."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from formwork.engine.families.spec.images import ImageLayout
from formwork.engine.images import ImageSpan, PromptImages


@dataclass(frozen=True, eq=False)
class EncodedImage:
    digest: bytes
    tokens: list[int]
    """The tokens that replace the image's placeholder in the prompt."""
    features: Tensor
    """The image's embeddings and deepstack features, of shape (levels, image tokens, width)."""
    rope_positions: Tensor | None


def expand_prompt(
    family: ImageLayout, prompt: list[int], images: Sequence[EncodedImage]
) -> tuple[list[int], PromptImages]:
    """Replaces each placeholder in a prompt with its image's tokens, and returns their spans."""
    places = [index for index, token in enumerate(prompt) if token == family.placeholder]
    tokens, spans = prompt[: places[0]], []
    for image, place, end in zip(images, places, [*places[1:], len(prompt)], strict=True):
        _extend(family, tokens, image.tokens)
        # Only the image's first token can have been merged, so its places are counted from its end.
        start, used = len(tokens) - len(image.tokens), 0
        for token, run in groupby(image.tokens):
            length = len(list(run))
            if token == family.image_token:
                embeddings, *deepstack = image.features[:, used : used + length]
                spans.append(ImageSpan(start, embeddings, image.digest, tuple(deepstack)))
                used += length
            start += length
        _extend(family, tokens, prompt[place + 1 : end])
    grids = [image.rope_positions for image in images if image.rope_positions is not None]
    positions = _rope_positions(len(tokens), spans, grids) if grids else None
    return tokens, PromptImages(tuple(spans), family.bidirectional, positions, family.rope_axes)


def _extend(family: ImageLayout, tokens: list[int], more: list[int]) -> None:
    """Appends tokens to a prompt. Line breaks that meet are tokenized together, as in one text."""
    seam = family.tokenizer.decode([*tokens[-1:], *more[:1]])
    if tokens and more and set(seam) == {"\n"}:
        tokens[-1:] = [*family.tokenizer.encode(seam, add_special_tokens=False), *more[1:]]
    else:
        tokens += more


def _rope_positions(length: int, spans: list[ImageSpan], grids: list[Tensor]) -> Tensor:
    """Computes a prompt's M-RoPE positions. Text counts up on all axes, and resumes past each image."""
    positions = torch.arange(length).repeat(3, 1)
    for span, grid in zip(spans, grids, strict=True):
        positions[:, span.start : span.end] = grid + positions[0, span.start]
        positions[:, span.end :] -= grid.shape[1] - int(grid.max()) - 1
    return positions
