"""Encodes a prompt's images on a thread of its own, while the engine goes on stepping."""

import asyncio
import errno
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from cachetools import LRUCache
from PIL import Image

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
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.files import refusing
from formwork.engine.weights.gguf.checkpoint import GgufCheckpoint

if TYPE_CHECKING:
    from formwork.engine.vision.tower import VisionTower

CACHE_BYTES = 256 * 2**20
"""The size of the cache of recent images' embeddings, which a conversation sends with every turn."""
MAX_REQUESTS = 64
"""How many requests may wait for their images at once."""
TRIAL_SIDES = (4096, 2896, 2048, 1448, 1024, 512, 256, 64)
"""The image sizes, in pixels, that are tried at start-up to find the largest that fits."""


class _Blank(NamedTuple):
    """A black square image, for measuring the vision tower's memory at start-up."""

    side: int
    digest: bytes = b""

    def pixels(self) -> Image.Image:
        return Image.new("RGB", (self.side, self.side))


class ImageEncoder:
    """Turns a prompt's images into embeddings. Its methods belong to one event loop."""

    def __init__(self, family: ImageLayout, load_tower: Callable[[], "VisionTower"], max_length: int) -> None:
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
        """Encodes a prompt's images.

        Returns the prompt with its image placeholders expanded, and the embeddings.
        """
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
            if len(images) > 1:
                await self._check_length(images, cache_salt, length)
            for image in images:
                key = (cache_salt, image.digest)
                encoded.append(self._recent.get(key) or await self._encode_in_turn(key, image, length))
                length += len(encoded[-1].tokens) - 1
        finally:
            self._requests -= 1
        return expand_prompt(self.family, prompt, encoded)

    def encode_largest(self) -> None:
        """Runs the vision tower on the largest image that fits, so that its memory can be measured."""
        assert self._tower
        for side in TRIAL_SIDES:
            with suppress(InvalidRequest, Overloaded):
                self._encode(self._tower, _Blank(side), 0)
                return

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self._recent.clear()
        self._tower = None

    async def _check_length(self, images: Sequence[ImageSource], cache_salt: str, length: int) -> None:
        """Refuses images that can't all fit, before the tower has spent time on the first ones."""
        for image in images:
            if known := self._recent.get((cache_salt, image.digest)):
                length += len(known.tokens) - 1
            else:
                async with self._turn:
                    self._require_tower()
                    length += await asyncio.wrap_future(self._thread.submit(self._count_tokens, image)) - 1
            self._require_room(length)

    async def _encode_in_turn(self, key: tuple[str, bytes], image: ImageSource, length: int) -> EncodedImage:
        """Encodes one image on the encoder's thread. Requests take turns, image by image."""
        async with self._turn:
            tower = self._require_tower()
            if key not in self._recent:
                work = self._thread.submit(self._encode, tower, image, length)
                self._recent[key] = await asyncio.wrap_future(work)
            return self._recent[key]

    def _count_tokens(self, image: ImageSource) -> int:
        with _clear_errors():
            pixels = image.pixels()
            with _refusing_size(pixels):
                return self.family.count_tokens(*pixels.size)

    def _encode(self, tower: Callable[[], "VisionTower"], image: ImageSource, length: int) -> EncodedImage:
        with _clear_errors():
            family, pixels = self.family, image.pixels()
            with _refusing_size(pixels):
                inputs = family.processor(pixels, return_tensors="pt", **family.processor_settings)
            tokens = family.tokens(inputs)
            self._require_room(length + len(tokens) - 1)
            features = torch.cat([tower()(part) for part in family.parts(inputs)], 1)
        return EncodedImage(image.digest, tokens, features, family.rope_positions(inputs))

    def _require_room(self, length: int) -> None:
        if length >= self.max_length:
            limit = self.max_length
            message = f"With its images the prompt has at least {length} tokens, and the limit is {limit}."
            raise PromptTooLong(message, "prompt")

    def _require_tower(self) -> Callable[[], "VisionTower"]:
        if self._tower is None:
            raise Unavailable("The server has shut down.")
        return self._tower


def open_encoder(
    checkpoint: Checkpoint, options: EngineOptions, progress: Callable[[str], None] = lambda _: None
) -> ImageEncoder | None:
    """Opens a model's image encoder, or returns None if it takes no images. Raises `ModelRefused`."""
    weights: Any = checkpoint
    if isinstance(checkpoint, GgufCheckpoint):
        if not (weights := checkpoint.open_projector()):
            return None
        progress(f"Reading images with {weights.name}")
    config = weights.outer_config
    if not (layout := IMAGE_LAYOUTS.get(config.model_type)) or not config.vision_config:
        return None
    from formwork.engine.vision.tower import VisionTower  # It imports transformers' modelling code.

    with refusing(f"the image processor of {checkpoint.name}"):
        is_own = weights is checkpoint
        processor = (
            layout.load_processor(checkpoint.name, checkpoint.revision) if is_own else weights.image_processor
        )
    load_tower = cache(partial(VisionTower, weights, options))
    # On the CPU, text alone costs no memory for it. A GPU's caches take all that is free, so it comes first.
    if choose_device(options.device).type != "cpu":
        load_tower()
    family = layout(config, processor, checkpoint.tokenizer)
    return ImageEncoder(family, load_tower, max_context(checkpoint.config))


@contextmanager
def _refusing_size(pixels: Image.Image) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        message = f"The model can't take an image of {pixels.width} by {pixels.height} pixels: {error}"
        raise InvalidRequest(message, "images") from error


@contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _is_out_of_memory(error):
            message = "The server has no memory for this image now. Try again, or send a smaller one."
            raise Overloaded(message) from error
        if isinstance(error, ModelRefused):
            raise EngineError(str(error)) from error
        raise


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error, or one that it wraps, is a failed allocation on the host or the device."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
        or _is_out_of_memory(error.__cause__ or error.__context__)
    )
