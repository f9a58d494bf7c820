"""Puts encoded images in the place of a prompt's placeholders."""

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
    """What replaces its placeholder."""
    features: Tensor
    """Shape (levels, image tokens, width): the embeddings, and then each level of `ImageSpan.deepstack`."""
    rope_positions: Tensor | None


def expand_prompt(
    family: ImageLayout, prompt: list[int], images: Sequence[EncodedImage]
) -> tuple[list[int], PromptImages]:
    """The prompt has one placeholder for each image."""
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
    """Line breaks that meet are tokenized together, as they would be in one text."""
    seam = family.tokenizer.decode([*tokens[-1:], *more[:1]])
    if tokens and more and set(seam) == {"\n"}:
        tokens[-1:] = [*family.tokenizer.encode(seam, add_special_tokens=False), *more[1:]]
    else:
        tokens += more


def _rope_positions(length: int, spans: list[ImageSpan], grids: list[Tensor]) -> Tensor:
    """Text counts up on all three axes. An image starts where text would, and text resumes past it."""
    positions = torch.arange(length).repeat(3, 1)
    for span, grid in zip(spans, grids, strict=True):
        positions[:, span.start : span.end] = grid + positions[0, span.start]
        positions[:, span.end :] -= grid.shape[1] - int(grid.max()) - 1
    return positions
