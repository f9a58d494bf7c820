"""Measures how documents are read. See docs/documents.md.

python -m benchmarks.documents words FILE...
python -m benchmarks.documents invoices FOLDER --url URL
python -m benchmarks.documents scans WORKLOAD FOLDER --url URL --count 30
python -m benchmarks.documents speed FILE...
python -m benchmarks.documents growth
"""

import email
import email.policy
import io
import json
import multiprocessing
import re
import resource
import subprocess
import sys
import tempfile
import time
import unicodedata
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from email.message import EmailMessage
from pathlib import Path
from typing import Any

import lxml.html
import openpyxl
import pypdfium2
import typer

from formwork.server.bench.workload import load_workload
from formwork.server.documents.content import Content, DocumentError
from formwork.server.documents.formats import read_file
from formwork.server.documents.options import ReadOptions
from formwork.server.extraction.counts import Counts, count_values

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

SAMPLES = Path(__file__).parents[1] / "tests/server/documents/samples"
_EVERY_SHEET = "csv:Text - txt - csv (StarCalc):44,34,76,,,,false,false,false,false,false,-1"
_CONVERSIONS = {".docx": "pdf", ".pptx": "pdf", ".xlsx": _EVERY_SHEET, ".xls": _EVERY_SHEET}
_ITEM = {"description": {"type": "string"}, "amount": {"type": "number"}}
_INVOICE = {
    "invoice_number": {"type": "string"},
    "date": {"type": "string", "format": "date", "description": "The date of the invoice"},
    "total": {"type": "number", "description": "The amount to pay, with tax"},
    "items": {
        "type": "array",
        "description": "Each line item, with its line's total as the amount",
        "items": {"type": "object", "properties": _ITEM, "required": [*_ITEM]},
        "maxItems": 12,
    },
}


def _read(path: Path) -> Content:
    try:
        return read_file(path.name, path.read_bytes(), ReadOptions())
    except DocumentError as error:
        return Content(missing=[str(error)])


def _output(*command: str | Path) -> bytes:
    return subprocess.run(command, check=True, capture_output=True).stdout


def _peer_text(path: Path, converted: Path) -> str:
    """Returns a file's text as another reader sees it. `converted` has LibreOffice's conversions."""
    if path.suffix == ".pdf":
        return _output("pdftotext", path, "-").decode()
    if _CONVERSIONS.get(path.suffix) == "pdf":
        return _peer_text(converted / f"{path.stem}.pdf", converted)
    if path.suffix in _CONVERSIONS:
        return "\n".join(sheet.read_text() for sheet in converted.glob(f"{path.stem}-*.csv"))
    data = _output("msgconvert", "--outfile", "-", path) if path.suffix == ".msg" else path.read_bytes()
    message = email.message_from_bytes(data, policy=email.policy.default)
    body = message.get_body(("html", "plain"))
    text = body.get_content() if body else ""
    if body and body.get_content_subtype() == "html":
        shown = "//text()[not(ancestor::head or ancestor::style or ancestor::script)]"
        text = " ".join(
            lxml.html.fromstring(text.encode(), parser=lxml.html.HTMLParser(encoding="utf-8")).xpath(shown)
        )
    return "\n".join([*(str(message.get(name, "")) for name in ("From", "To", "Cc", "Subject")), text])


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold())


@app.command()
def words(files: list[Path]) -> None:
    """Checks that our document reader finds each word that another reader does, or reports the gap.

    The other readers are Poppler, LibreOffice, msgconvert, and Python's `email` with lxml. A word that we
    have only as part of a word or across two, as where a hyphen is mended, counts as `parted_otherwise`.
    """
    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for suffix, target in _CONVERSIONS.items():
            if chosen := [path for path in files if path.suffix == suffix]:
                _output(
                    "soffice",
                    "--headless",
                    "--convert-to",
                    target,
                    "--outdir",
                    folder + f"/{suffix}",
                    *chosen,
                )
        for path in files:
            content, theirs = _read(path), set(_words(_peer_text(path, Path(folder, path.suffix))))
            ours = _words(content.text)
            joined, differing = "".join(ours), theirs - set(ours)
            absent = sorted(word for word in differing if word not in joined)
            verdict = "whole" if not absent else "named" if content.missing else "silent"
            counts = {
                "words": len(theirs),
                "parted_otherwise": len(differing) - len(absent),
                "absent": len(absent),
            }
            totals.update(counts | {verdict: 1, path.suffix: 1})
            print(json.dumps({"file": path.name, verdict: absent[:20], **counts, "missing": content.missing}))
    print(json.dumps(totals))


def _extract(inputs: Iterable[Path], schema: Any, flags: list[str]) -> list[Any]:
    """Runs `formwork extract`, and returns its output's rows."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "schema.json").write_text(json.dumps(schema))
        command = [sys.executable, "-m", "formwork", "extract", *(str(path.resolve()) for path in inputs)]
        command += ["--schema=schema.json", "--output=out.jsonl", *flags]
        # A document that fails makes the command fail, and is scored all the same.
        subprocess.run(command, cwd=folder, check=False, stdout=sys.stderr)
        return [json.loads(line) for line in Path(folder, "out.jsonl").read_text().splitlines()]


def _summary(fields: dict[str, Counts]) -> dict[str, Any]:
    return {
        name: {
            "right": counts.right,
            "given": counts.given,
            "of": counts.expected,
            "f1": round(counts.f1 or 0, 3),
        }
        for name, counts in fields.items()
    }


@app.command()
def invoices(folder: Path, url: str = "http://127.0.0.1:8000") -> None:
    """Scores header fields and line items' amounts, on PDFs with invoice2data's labels beside them."""
    files = sorted(folder.glob("*.pdf"))
    schema = {"type": "object", "properties": _INVOICE, "required": [*_INVOICE]}
    flags = [f"--url={url}", "--instructions=Extract the invoice.", "--max-tokens=512"]
    fields: dict[str, Counts] = defaultdict(Counts)
    for path, row in zip(files, _extract(files, schema, flags), strict=True):
        label, value = json.loads(path.with_suffix(".json").read_text())[0], row["value"] or {}
        for ours, theirs in [("invoice_number", "invoice_number"), ("date", "date"), ("total", "amount")]:
            if theirs in label:
                fields["header"] += count_values(value.get(ours), label[theirs])
        prices = (
            next((line[key] for key in ("price_subtotal", "price", "price_unit") if key in line), None)
            for line in label.get("lines", ())
        )
        if amounts := [float(price) for price in prices if price is not None]:
            fields["items"] += count_values(
                [item["amount"] for item in value.get("items", ()) if item["amount"] is not None], amounts
            )
        print(json.dumps({"file": path.name, "value": value, "error": row["error"]}))
    print(json.dumps(_summary(fields)))


@app.command()
def scans(workload: Path, folder: Path, url: str = "http://127.0.0.1:8000", count: int = 30) -> None:
    """F1 from the images of a workload's rows, and from their transcribed text. Row `x_7` is 007.jpg.

    Both are compared without case and spaces, since the transcriptions and labels are all in capitals.
    """
    cases = load_workload(workload)[:count]
    flags = [f"--url={url}", f"--instructions={cases[0].messages[0]['content']}", "--max-tokens=256"]
    with tempfile.TemporaryDirectory() as name:
        table = Path(name, "texts.jsonl")
        table.write_text("".join(json.dumps({"text": case.messages[-1]["content"]}) + "\n" for case in cases))
        images = [folder / f"{str(case.name).rpartition('_')[2]:0>3}.jpg" for case in cases]
        for kind, inputs in {"scans": images, "transcribed": [table]}.items():
            fields: dict[str, Counts] = defaultdict(Counts)
            rows = _extract(inputs, cases[0].json_schema, flags)
            for case, row in zip(cases, rows, strict=True):
                for field, label in case.expected.items():
                    pair = (row["value"] or {}).get(field), label
                    fields["exact"] += count_values(*pair)
                    counts = count_values(*("".join((each or "").upper().split()) for each in pair))
                    fields[field] += counts
                    fields["all"] += counts
            errors = sum(bool(row["error"]) for row in rows)
            print(json.dumps({"from": kind, "rows_with_errors": errors, **_summary(fields)}), flush=True)


@app.command()
def speed(files: list[Path]) -> None:
    """Measures pages of PDFs and images read per CPU second. The first file is also an untimed warm-up."""
    _read(files[0])
    pages = sum(len(pypdfium2.PdfDocument(path)) if path.suffix == ".pdf" else 1 for path in files)
    started = time.process_time()
    for path in files:
        _read(path)
    print(json.dumps({"pages": pages, "per_cpu_second": round(pages / (time.process_time() - started), 2)}))


def _pdf(size: int) -> bytes:
    document, pages = pypdfium2.PdfDocument.new(), pypdfium2.PdfDocument(SAMPLES / "columns.pdf")
    for _ in range(size // 50):
        document.import_pages(pages)
    document.save(data := io.BytesIO())
    return data.getvalue()


def _html(size: int) -> bytes:
    return ("<table>" + "".join(f"<tr><td>Item {n}<td>{n}.50<td>3" for n in range(size))).encode()


def _docx(size: int) -> bytes:
    with (
        zipfile.ZipFile(SAMPLES / "order.docx") as small,
        zipfile.ZipFile(data := io.BytesIO(), "w") as large,
    ):
        for name in small.namelist():
            filler = b"<w:body>" + b"<w:p><w:r><w:t>One more line of the order.</w:t></w:r></w:p>" * size
            large.writestr(name, small.read(name).replace(b"<w:body>", filler))
    return data.getvalue()


def _xlsx(size: int) -> bytes:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for number in range(size):
        sheet.append([f"Item {number}", number + 0.5, 3])
    book.save(data := io.BytesIO())
    return data.getvalue()


def _eml(size: int) -> bytes:
    message = EmailMessage()
    message.set_content(_html(size).decode(), subtype="html")
    for number in range(size // 100):
        message.add_attachment("One more line of the order.\n" * 100, filename=f"{number}.txt")
    return message.as_bytes()


_MAKERS: dict[str, Callable[[int], bytes]] = {
    ".pdf": _pdf,
    ".html": _html,
    ".docx": _docx,
    ".xlsx": _xlsx,
    ".eml": _eml,
}


def _cost(suffix: str, warm_up: bytes, data: bytes) -> dict[str, float]:
    read_file(f"a{suffix}", warm_up, ReadOptions())
    started, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    characters = len(read_file(f"a{suffix}", data, ReadOptions()).text)
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    seconds = round(time.process_time() - started, 2)
    return {"characters": characters, "cpu_seconds": seconds, "added_megabytes": round(added / 1024, 1)}


@app.command()
def growth(rows: int = 2_000) -> None:
    """Measures how a document reader's time and peak memory grow from ROWS rows to ten times as many.

    A PDF has a page for each 50 rows.
    """
    for suffix, make in _MAKERS.items():
        for size in (rows, 10 * rows):
            # A child of this process would start from its peak, and reuse the memory that it has freed.
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
                cost = process.submit(_cost, suffix, make(100), make(size)).result()
            print(json.dumps({"kind": suffix, "rows": size, **cost}), flush=True)


if __name__ == "__main__":
    app()
