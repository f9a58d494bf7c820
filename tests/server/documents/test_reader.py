"""The worker processes, and their limits."""

import asyncio
import io
import zipfile
from contextlib import closing

import psutil
import pytest

from formwork.server.documents import reader as reader_module
from formwork.server.documents.content import DocumentError
from formwork.server.documents.options import ReadOptions
from formwork.server.documents.reader import Reader
from tests.server.documents.files import TABLE, sample


@pytest.fixture
def reader():
    with closing(Reader(processes=1)) as reader:
        yield reader


def swollen_docx(paragraphs):
    """Makes a small Word file of very many paragraphs, which takes minutes and gigabytes to read."""
    with zipfile.ZipFile(io.BytesIO(sample("order.docx"))) as small:
        parts = {name: small.read(name) for name in small.namelist()}
    filler = b"<w:body>" + b"<w:p><w:r><w:t>word</w:t></w:r></w:p>" * paragraphs
    parts["word/document.xml"] = parts["word/document.xml"].replace(b"<w:body>", filler)
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as large:
        for name, part in parts.items():
            large.writestr(name, part)
    return data.getvalue()


async def test_each_limit_fails_its_file_alone(reader, monkeypatch):
    async def refused(name, data, cause, **options):
        with pytest.raises(DocumentError, match=cause):
            await reader.read(name, data, ReadOptions(**options))

    await refused("a.pdf", sample("order.pdf"), "limit of 1 pages", pages=1)
    await refused("a.pdf", sample("order.pdf"), "limit of 100 characters", characters=100)
    await refused("a.docx", swollen_docx(10**6), "limit of 1 seconds", seconds=1)
    with monkeypatch.context() as patch:
        patch.setattr(reader_module, "MEMORY_BYTES", 2**26)
        await refused("a.docx", swollen_docx(10**6), "memory")
        patch.setattr(reader_module, "FILE_BYTES", 1000)
        await refused("a.pdf", sample("order.pdf"), "larger than the limit")
    assert TABLE in (await reader.read("a.pdf", sample("order.pdf"), ReadOptions())).text


async def test_cancelling_kills_the_work(reader):
    before = set(psutil.Process().children())
    await reader.read("a.txt", b"Hello", ReadOptions())
    (worker,) = set(psutil.Process().children()) - before
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(reader.read("a.docx", swollen_docx(10**6), ReadOptions()), 0.2)
    assert not worker.is_running()
    assert (await reader.read("a.txt", b"Hello", ReadOptions())).text == "Hello"
