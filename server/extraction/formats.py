"""Reading one file of each kind into text, or into images where it has no text."""

import base64
import codecs
import email
import email.policy
import io
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import lxml.html
import pypdfium2
from inscriptis import get_text
from inscriptis.html_engine import Inscriptis
from PIL import Image, ImageSequence, UnidentifiedImageError

from formwork.server.documents.pictures import FORMATS, flattened
from formwork.server.extraction.records import DocumentError
from formwork.server.jsontext import NotJson, decode

IMAGE_SIDE = 2048
"""The longer side of an image as it is sent, at most."""
IMAGE_PAGES = 200
"""The most pages that one document may have as images."""
_PAGE_PIXELS_PER_POINT = 2.5
_PDFIUM = threading.Lock()
"""PDFium may be called from one thread at a time."""


@dataclass
class Content:
    text: str = ""
    images: list[str] = field(default_factory=list)
    """Data URLs."""

    def add_image(self, image: Image.Image) -> None:
        if len(self.images) >= IMAGE_PAGES:
            raise DocumentError(f"It has more than {IMAGE_PAGES} pages without text. Split the file.")
        page = flattened(image)
        page.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
        page.save(encoded := io.BytesIO(), "JPEG", quality=90)
        self.images.append(f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}")


def read_content(name: str, data: bytes) -> Content:
    """The name's extension, which must be one of `READERS`, picks the format. Raises `DocumentError`."""
    suffix = PurePath(name).suffix.lower()
    try:
        content = READERS[suffix](data)
    except DocumentError:
        raise
    # Each library has exceptions of its own for a damaged file.
    except Exception as error:
        raise DocumentError(f"It can't be read as a {suffix} file: {error}") from None
    content.text = content.text.replace("\r\n", "\n").replace("\r", "\n")
    return content


def _text(data: bytes) -> Content:
    try:
        text = decode(data)
    except NotJson as error:
        raise DocumentError(f"It is {error}.") from None
    if "\0" in text:
        raise DocumentError("It holds NUL bytes, so it is binary or UTF-16: save it as UTF-8.")
    return Content(text)


def _html(data: bytes) -> Content:
    try:
        return Content(get_text(data.decode("utf-8-sig")).strip())
    except UnicodeDecodeError:
        # Given bytes, the parser follows the page's own declaration of its encoding.
        return Content(Inscriptis(lxml.html.document_fromstring(data)).get_text().strip())


def _email(data: bytes) -> Content:
    data = data.removeprefix(codecs.BOM_UTF8).lstrip()
    # Where lines end with a lone CR, the parser would stop at the first soft line break.
    lines = data if b"\n" in data else data.replace(b"\r", b"\n")
    message = email.message_from_bytes(lines, policy=email.policy.default)
    headers = [
        f"{name}: {message[name]}" for name in ("From", "To", "Cc", "Date", "Subject") if message[name]
    ]
    sections, images = ["\n".join(headers)], []
    if body := message.get_body(("plain", "html")):
        # The default would be ASCII, which mail that declares nothing often is not.
        if not body.get_content_charset():
            body.set_param("charset", "utf-8")
        text = body.get_content()
        sections.append((get_text(text) if body.get_content_subtype() == "html" else text).strip())
    for attachment in message.iter_attachments():
        is_message = attachment.get_content_type() == "message/rfc822"
        name = attachment.get_filename() or ("message.eml" if is_message else "")
        is_logo = attachment.get_content_maintype() == "image" and not attachment.is_attachment()
        if not name or is_logo:
            continue
        sections.append(f"Attachment: {name}")
        if PurePath(name).suffix.lower() in READERS:
            payload: Any = (
                attachment.get_content().as_bytes() if is_message else attachment.get_payload(decode=True)
            )
            try:
                attached = read_content(name, payload)
            except DocumentError as error:
                raise DocumentError(f"Its attachment {name}: {error}") from None
            sections.append(attached.text)
            images += attached.images
    return Content("\n\n".join(filter(None, sections)), images)


def _pdf(data: bytes) -> Content:
    content, texts = Content(), []
    with _PDFIUM, closing(pypdfium2.PdfDocument(data)) as document:
        for page in document:
            with closing(page):
                if text := page.get_textpage().get_text_bounded().strip():
                    texts.append(text)
                elif next(page.get_objects(), None) is not None:
                    scale = min(_PAGE_PIXELS_PER_POINT, IMAGE_SIDE / max(page.get_size()))
                    with closing(page.render(scale=scale)) as bitmap:
                        content.add_image(bitmap.to_pil())
    content.text = "\n\n".join(texts)
    return content


def _image(data: bytes) -> Content:
    content = Content()
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise DocumentError("It is not a JPEG, PNG, WebP, GIF, BMP or TIFF image.") from None
    # A TIFF's frames are the pages of a scan. In the other formats they are an animation.
    for frame in ImageSequence.Iterator(image) if image.format == "TIFF" else [image]:
        content.add_image(frame)
    return content


READERS: dict[str, Callable[[bytes], Content]] = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".log"], _text),
    **dict.fromkeys([".html", ".htm", ".xhtml"], _html),
    ".eml": _email,
    ".pdf": _pdf,
    **dict.fromkeys([".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"], _image),
}
