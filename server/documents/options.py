"""Options for reading a document, and the limits on its size, pages, nesting, memory and time."""

from dataclasses import dataclass

FILE_BYTES = 200 * 2**20
MEMORY_BYTES = 4 * 2**30
"""The address space that reading one file may add to its worker."""
NESTING = 10
"""How deep attachments may lie inside attachments."""


@dataclass(frozen=True)
class ReadOptions:
    password: str | None = None
    """The password for an encrypted PDF. A file that needs none ignores it."""
    vision: bool = False
    """Whether the model takes images. If so, scans and photos stay images, and otherwise OCR reads them."""
    characters: int = FILE_BYTES
    """The most characters of one file's text, which a compressed file could exceed many times over."""
    pages: int = 5_000
    """The most pages of one file."""
    scans: int = 500
    """The most pages and pictures of one file that are read by OCR or kept as images."""
    seconds: int = 1_800
    """The most processor time for reading one file, in seconds."""


IN_REQUESTS = ReadOptions(characters=8_000_000, pages=500, scans=20, seconds=90)
