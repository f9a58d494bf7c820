"""Encodes a prompt's images on a thread of its own, while the engine goes on stepping."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import torch
from cachetools import LRUCache
from PIL import Image
from transformers import AutoImageProcessor

from formwork.engine.errors import (
    EngineError,
    InvalidRequest,
    ModelRefused,
    Overloaded,
    PromptTooLong,
    Unavailable,
)
from formwork.engine.families import IMAGE_LAYOUTS
from formwork.engine.families.spec.images import ImageLayout
from formwork.engine.front import ImageSource
from formwork.engine.images import PromptImages
from formwork.engine.models.architecture import max_context
from formwork.engine.models.device import choose_device
from formwork.engine.options import EngineOptions
from formwork.engine.vision.prompt import EncodedImage, expand_prompt
from formwork.engine.vision.tower import VisionTower
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.files import refusing

CACHE_BYTES = 256 * 2**20
"""For the embeddings of recent images, which a conversation sends again with every turn."""
MAX_REQUESTS = 64
"""How many requests may wait for their images at once."""
TRIAL_SIDES = (4096, 2896, 2048, 1448, 1024, 512, 256, 64)
"""In pixels. No supported processor keeps more than 4,096 by 4,096 by default."""


class _Blank(NamedTuple):
    """An `ImageSource` of one colour."""

    side: int
    digest: bytes = b""

    def pixels(self) -> Image.Image:
        return Image.new("RGB", (self.side, self.side))


class ImageEncoder:
    """Its methods belong to one event loop."""

    def __init__(self, family: ImageLayout, load_tower: Callable[[], VisionTower], max_length: int) -> None:
        self.family = family
        self.max_length = max_length
        self._tower: Callable[[], VisionTower] | None = load_tower
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="images")
        self._turn = asyncio.Lock()
        self._requests = 0
        self._recent: LRUCache[tuple[str, bytes], EncodedImage] = LRUCache(
            CACHE_BYTES, getsizeof=lambda image: min(image.features.nbytes, CACHE_BYTES)
        )

    async def encode(
        self, prompt: list[int], images: Sequence[ImageSource], cache_salt: str = ""
    ) -> tuple[list[int], PromptImages]:
        """The prompt with its placeholders expanded, and the `Request.images` that go with it."""
        if (places := prompt.count(self.family.placeholder)) != len(images):
            message = (
                f"There are {len(images)} images, and the model's chat template has places for {places}."
            )
            raise InvalidRequest(message, "images")
        if self._requests >= MAX_REQUESTS:
            raise Overloaded(f"{self._requests} requests are waiting for their images. Try again shortly.")
        encoded: list[EncodedImage] = []
        length = len(prompt)
        self._requests += 1
        try:
            for image in images:
                key = (cache_salt, image.digest)
                encoded.append(self._recent.get(key) or await self._encode_in_turn(key, image, length))
                length += len(encoded[-1].tokens) - 1
        finally:
            self._requests -= 1
        return expand_prompt(self.family, prompt, encoded)

    def encode_largest(self) -> None:
        """Run the tower on the largest image that fits the context and the device."""
        assert self._tower
        for side in TRIAL_SIDES:
            with suppress(InvalidRequest, Overloaded):
                self._encode(self._tower, _Blank(side), 0)
                return

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self._recent.clear()
        self._tower = None

    async def _encode_in_turn(self, key: tuple[str, bytes], image: ImageSource, length: int) -> EncodedImage:
        """Requests take turns, image by image."""
        async with self._turn:
            if self._tower is None:
                raise Unavailable("The server has shut down.")
            if key not in self._recent:
                work = self._thread.submit(self._encode, self._tower, image, length)
                self._recent[key] = await asyncio.wrap_future(work)
            return self._recent[key]

    def _encode(self, tower: Callable[[], VisionTower], image: ImageSource, length: int) -> EncodedImage:
        family, pixels = self.family, image.pixels()
        try:
            inputs = family.processor(pixels, return_tensors="pt", **family.processor_settings)
        except ValueError as error:
            size = f"{pixels.width} by {pixels.height}"
            raise InvalidRequest(
                f"The model can't take an image of {size} pixels: {error}", "images"
            ) from None
        tokens = family.tokens(inputs)
        if (length := length + len(tokens) - 1) >= self.max_length:
            message = (
                f"With its images the prompt has at least {length} tokens, "
                f"and the limit is {self.max_length}."
            )
            raise PromptTooLong(message, "prompt")
        try:
            features = torch.cat([tower()(part) for part in family.parts(inputs)], 1)
        except MemoryError as error:
            raise Overloaded(
                "The device has no memory for this image now. Try again, or send a smaller one."
            ) from error
        except ModelRefused as error:
            raise EngineError(str(error)) from error
        return EncodedImage(image.digest, tokens, features, family.rope_positions(inputs))


def open_encoder(checkpoint: Checkpoint, options: EngineOptions) -> ImageEncoder | None:
    """None for a model whose images are not supported. Raises `ModelRefused` if its files are at fault."""
    config = checkpoint.outer_config
    if config.model_type not in IMAGE_LAYOUTS or not config.vision_config:
        return None
    with refusing(f"the image processor of {checkpoint.name}"):
        processor = AutoImageProcessor.from_pretrained(
            checkpoint.name, backend="pil", revision=checkpoint.revision, trust_remote_code=False
        )
    load_tower = cache(partial(VisionTower, checkpoint, options))
    # On the CPU, text alone costs no memory for it. A GPU's caches take all that is free, so it comes first.
    if choose_device(options.device).type != "cpu":
        load_tower()
    family = IMAGE_LAYOUTS[config.model_type](config, processor, checkpoint.tokenizer)
    return ImageEncoder(family, load_tower, max_context(checkpoint.config))
