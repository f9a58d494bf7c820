"""An image that a request holds in a data URL. Nothing is ever fetched."""

import binascii
import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from PIL import Image

from formwork.server.documents.pictures import FORMATS, flattened
from formwork.server.errors import ApiError
from formwork.server.media import limits

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class BadImage(ApiError):
    def __init__(self, number: int, fault: str, field: str) -> None:
        super().__init__(f"Image {number} {fault}.", field)
        self.fault = fault


def from_base64(text: str) -> bytes:
    """Decodes base64 whatever its line breaks, alphabet, escaping and padding. Raises `ValueError`."""
    digits = unquote(text).encode("ascii").translate(_URL_SAFE, b" \t\r\n=")
    return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)


class InlineImage:
    """An image from a request's data URL.

    Making one reads only the file's header, which is enough to refuse most bad images.
    """

    def __init__(self, url: str, number: int, field: str) -> None:
        """Decodes and checks a data URL. `number` (from 1) and `field` name the image in errors."""
        self._number, self._field = number, field
        self._data = self._decode(url)
        self.digest = hashlib.sha256(self._data).digest()
        with self._open() as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise self._too_many_pixels()
            # A phone's JPEG may hold further pictures, such as a depth map, which Pillow calls MPO.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise self._refusal("has several frames or pages. Send each as an image of its own")

    def pixels(self) -> Image.Image:
        with self._open() as stored:
            return flattened(stored)

    def _decode(self, url: str) -> bytes:
        header, _, text = url.strip().partition(",")
        if not header.lower().startswith("data:") or not header.lower().endswith(";base64"):
            raise self._refusal(
                "must be a base64 data URL, such as data:image/png;base64,… No URL is fetched"
            )
        try:
            data = from_base64(text)
        except ValueError:
            raise self._refusal("is not valid base64") from None
        if len(data) > limits.IMAGE_BYTES:
            raise self._refusal(f"has {len(data):,} bytes, and the limit is {limits.IMAGE_BYTES:,}")
        return data

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._data), formats=FORMATS) as image:
                yield image
        except (ApiError, MemoryError):
            raise
        except Image.UnidentifiedImageError:
            raise self._refusal(f"is not in one of the formats {', '.join(FORMATS)}") from None
        except Image.DecompressionBombError:
            raise self._too_many_pixels() from None
        except Exception as error:  # Pillow's decoders raise many types.
            raise self._refusal(f"is damaged: {error}") from None

    def _too_many_pixels(self) -> ApiError:
        return self._refusal(f"has more pixels than the limit of {limits.IMAGE_PIXELS:,}")

    def _refusal(self, fault: str) -> ApiError:
        return BadImage(self._number, fault, self._field)
