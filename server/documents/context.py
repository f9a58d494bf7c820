"""What the readers of all formats share while they read one file and its attachments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.options import NESTING, ReadOptions
from formwork.server.documents.pictures import Pictures


class Context:
    def __init__(self, options: ReadOptions, read: Callable[[str, bytes, "Context"], Content]) -> None:
        """Creates the state for reading one file. `read` reads an attachment of any format."""
        self.options = options
        self.pictures = Pictures(options)
        self._read = read
        self._pages = 0
        self._depth = 0

    def count_pages(self, pages: int) -> None:
        self._pages += pages
        if self._pages > self.options.pages:
            raise DocumentError(f"It has more than the limit of {self.options.pages:,} pages.")

    def attachment(self, name: str, data: bytes) -> Content:
        """Reads an attached file, under a line with its name. One that can't be read is named as missing."""
        try:
            with self.nested():
                content = self._read(name, data, self)
        except DocumentError as error:
            content = Content(missing=[str(error)])
        return attached(name, content)

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self._depth >= NESTING:
            raise DocumentError(f"It lies more than {NESTING} attachments deep.")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


def attached(name: str, content: Content) -> Content:
    content.missing = [f"Attachment {name}: {sentence}" for sentence in content.missing]
    return Content.joined([Content(f"Attachment: {name}"), content])
