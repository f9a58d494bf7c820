"""Scans and pictures: kept for a model that takes images, or read by OCR, or named as missing."""

import base64
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from formwork.server.documents import ocr
from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.layout import Word, lay_out
from formwork.server.documents.options import ReadOptions

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""The image formats that are accepted, by Pillow's names. No other decoder sees a user's bytes."""
IMAGE_SIDE = 2048
"""The longer side of an image as the model gets it, at most."""
_LOGO_PIXELS = 250_000
_ICON_SIDE = 20
"""The size in pixels up to which a picture counts as an icon, with no legible line."""
_PAGE_PIXELS = 2_000_000
_PAPER = (255, 255, 255, 255)


def flattened(stored: Image.Image) -> Image.Image:
    """Returns an image upright, in RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # `convert` would clip it, which leaves a scan all white.
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _PAPER), image.convert("RGBA"))
    return image.convert("RGB")


class Pictures:
    """Reads the pictures of one file, its attachments included, within the limit on scans."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._left = float(options.scans)
        self._read: dict[int, ocr.Recognized] = {}
        """OCR's results by a hash of the pixels, so that a repeated letterhead is read once."""

    def stays_image(self, is_logo: bool) -> bool:
        return self._options.vision and not is_logo

    def read(
        self, draw: Callable[[], Image.Image], name: str, is_logo: bool, into: Content
    ) -> list[Word] | None:
        """Returns the words that OCR finds in a picture, or None if OCR did not read it.

        An unread picture is added to `into` as an image, or as a sentence on what is missing that starts with
        `name`. A logo-sized picture is read by OCR for any model, and skipped if OCR is not installed.
        """
        stays_image = self.stays_image(is_logo)
        if not (stays_image or ocr.is_installed()):
            into.missing += [] if is_logo else [f"{name} was not read. {ocr.ADVICE}"]
            return None
        if self._left <= 0:
            into.missing.append(f"{name} was not read: the limit is {self._options.scans} scanned pages.")
            return None
        picture = draw()
        if stays_image:
            self._left -= 1
            into.images.append(_data_url(picture))
            return None
        if (key := hash(picture.tobytes())) not in self._read:
            self._left -= min(1, picture.width * picture.height / _PAGE_PIXELS) if is_logo else 1
            self._read[key] = ocr.recognize(picture)
        found = self._read[key]
        if not (found.is_legible or is_logo):
            into.missing.append(
                f"{name} is hard to read: it may be blurred, handwritten, or in a script that OCR lacks."
            )
        return found.words

    def read_file(self, data: bytes) -> Content:
        """Reads an image file.

        Each frame of a TIFF is a page, and other formats give only their first frame.
        """
        pages = []
        with _opened(data) as image:
            frames = ImageSequence.Iterator(image) if image.format == "TIFF" else [image]
            for number, frame in enumerate(frames, start=1):
                if number > self._options.pages:
                    raise DocumentError(f"It has more than the limit of {self._options.pages:,} pages.")
                pages.append(notes := Content())
                name = f"The scan on page {number}"
                if words := self.read(partial(flattened, frame), name, False, notes):
                    pages.append(lay_out(words, number))
        return Content.joined(pages)

    def read_embedded(self, data: bytes, name: str) -> Content:
        """Reads a picture inside a text document. Its words get no page or box."""
        content = Content()
        try:
            with _opened(data) as image:
                is_logo = image.width * image.height < _LOGO_PIXELS
                if min(image.size) > _ICON_SIDE and (
                    words := self.read(partial(flattened, image), name, is_logo, content)
                ):
                    content.text = lay_out(words, 1).text
        except (DocumentError, OSError, Image.DecompressionBombError) as error:
            content.missing.append(f"{name} was not read: {error}")
        return content


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise DocumentError("It is not a JPEG, PNG, WebP, GIF, BMP or TIFF image.") from None


def _data_url(picture: Image.Image) -> str:
    picture.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
    picture.save(encoded := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
