import base64
import io

import pypdfium2
import pytest
from PIL import Image

from formwork.server.documents import ocr
from formwork.server.documents.content import DocumentError
from tests.server.documents.files import TABLE, draw, place_of, read, sample, saved

needs_ocr = pytest.mark.skipif(not ocr.is_installed(), reason="needs the `ocr` extra")


@pytest.fixture
def no_ocr(monkeypatch):
    monkeypatch.setattr(ocr, "is_installed", lambda: False)


def stamped_scan():
    document = pypdfium2.PdfDocument(sample("scan.pdf"))
    document.del_page(1)
    page = document[0]
    draw(document, page, "Scanned with PocketScan", 400, 10)
    page.gen_content()
    return saved(document)


def last_page(kind, turn=0):
    """Returns an image of the last page's top left, which has all its text."""
    page = pypdfium2.PdfDocument(sample("order.pdf"))[1].render(scale=2).to_pil().crop((0, 0, 600, 300))
    page.rotate(turn, expand=True).save(data := io.BytesIO(), kind)
    return data.getvalue()


@needs_ocr
def test_a_skewed_scan_with_a_stamp_reads_as_its_original_does():
    scan = read("scan.pdf", stamped_scan())
    assert TABLE in scan.text and scan.text.count("Scanned with PocketScan") == 1 and not scan.missing
    found, original = (place_of(content, "1,250.50") for content in (scan, read("order.pdf")))
    assert found.page == 1 and found.box == pytest.approx(original.box, abs=0.02)


@needs_ocr
@pytest.mark.parametrize(("kind", "turn"), [("PNG", 0), ("JPEG", 90), ("TIFF", 180), ("WEBP", 270)])
def test_a_photo_is_read_any_way_up(kind, turn):
    assert read(f"photo.{kind}", last_page(kind, turn)).text.endswith("Total due 1,610.51 EUR")


@needs_ocr
def test_a_picture_in_a_page_of_html_is_read_in_its_place():
    source = f"data:image/png;base64,{base64.b64encode(last_page('PNG')).decode()}"
    text = read("a.html", f'<p>Before</p><img src="{source}"><p>After</p>').text
    assert text.startswith("Before") and text.endswith("1,610.51 EUR\n\nAfter")


def test_without_ocr_a_scan_says_what_to_install(no_ocr):
    with pytest.raises(DocumentError, match=r"scan on page 1-2 was not read.*pip install '\.\[ocr\]'"):
        read("scan.pdf")
    (missing,) = read("scan.pdf", stamped_scan()).missing
    assert missing.startswith("The scan on page 1 was not read")


def test_a_model_that_takes_images_gets_the_pages_up_to_the_limit(no_ocr):
    content = read("scan.pdf", vision=True, scans=1)
    (url,) = content.images
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert image.width > image.height > 1000 and image.convert("L").getextrema()[0] < 100
    assert content.missing == ["The scan on page 2 was not read: the limit is 1 scanned pages."]
