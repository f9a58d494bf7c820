"""Images and files in requests: their decoding and their limits."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from formwork.engine.errors import InvalidRequest, PromptTooLong
from formwork.engine.request import Request
from formwork.server.errors import ApiError
from formwork.server.media import limits
from formwork.server.media.inline import InlineImage

if TYPE_CHECKING:
    from formwork.engine.front import Vision


def require_vision(vision: "Vision | None", field: str) -> "Vision":
    if vision is None:
        raise ApiError("This model takes only text, and the request holds an image.", field)
    return vision


async def attach_images(
    vision: "Vision | None", request: Request, urls: Sequence[str], field: str
) -> Request:
    """Returns a request with its images encoded. Its prompt must have a placeholder for each, in order."""
    if not urls:
        return request
    vision = require_vision(vision, field)
    if len(urls) > limits.IMAGES:
        raise ApiError(f"The request has {len(urls)} images, and the limit is {limits.IMAGES}.", field)
    images = await asyncio.to_thread(
        lambda: [InlineImage(url, number, field) for number, url in enumerate(urls, 1)]
    )
    try:
        prompt, encoded = await vision.encode(request.prompt, images, request.private_salt)
    except PromptTooLong:
        raise
    except InvalidRequest as error:
        raise ApiError(str(error), field) from None
    return replace(request, prompt=prompt, images=encoded)
