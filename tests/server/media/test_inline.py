import base64
import io
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image

from formwork.engine.request import Request
from formwork.server.errors import ApiError
from formwork.server.media import attach_images, limits
from formwork.server.media.inline import InlineImage

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (10, 16, 3), np.uint8))


def saved(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def pixels(url):
    return np.array(InlineImage(url, 2, "messages").pixels())


@pytest.mark.parametrize("kind", limits.FORMATS)
def test_each_format_is_known_by_its_bytes_and_not_by_its_label(kind):
    decoded = pixels(data_url(saved(Image.new("RGB", (16, 10), (200, 30, 90)), kind)))
    assert decoded.shape == (10, 16, 3)
    assert abs(decoded.astype(int) - (200, 30, 90)).max() < 5


@pytest.mark.parametrize(
    "encode",
    [
        lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
        lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
        lambda data: quote(base64.b64encode(data), safe=""),
    ],
    ids=["line breaks", "url-safe and unpadded", "escaped"],
)
def test_base64_as_encoders_write_it(encode):
    assert np.array_equal(pixels(f" DATA:image/png;name=a.png;base64,{encode(saved(NOISE))}\n"), NOISE)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert np.array_equal(pixels(data_url(saved(NOISE, exif=exif))), np.rot90(NOISE, -1))


def test_transparency_is_white_and_a_16_bit_scan_keeps_its_greys():
    assert pixels(data_url(saved(Image.new("RGBA", (2, 2))))).min() == 255
    scan = Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16))
    assert pixels(data_url(saved(scan)))[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        ("https://example.invalid/a.png", "No URL is fetched"),
        ("a.png", "No URL is fetched"),
        ("data:image/svg+xml,<svg/>", "must be a base64 data URL"),
        ("data:image/png;base64,no*base64", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        (data_url(b""), "not in one of the formats"),
        (data_url(b"%PDF-1.7"), "not in one of the formats"),
        (data_url(saved(NOISE, "PPM")), "not in one of the formats"),
        (data_url(saved(NOISE)[:200]), "is damaged"),
        (data_url(saved(NOISE, "TIFF", save_all=True, append_images=[NOISE])), "several frames or pages"),
    ],
    ids=range(10),
)
def test_a_refusal_names_the_image_and_its_fault(url, fault):
    with pytest.raises(ApiError, match=f"^Image 2 .*{fault}") as raised:
        pixels(url)
    assert (raised.value.status, raised.value.param) == (400, "messages")


@pytest.mark.parametrize(("limit", "fault"), [("IMAGE_PIXELS", "more pixels"), ("IMAGE_BYTES", "bytes, and")])
def test_limits_are_checked_before_any_pixel_is_decoded(monkeypatch, limit, fault):
    monkeypatch.setattr(limits, limit, 159)
    with pytest.raises(ApiError, match=fault):
        InlineImage(data_url(saved(NOISE)[:200]), 1, "input")


async def test_a_text_model_refuses_images_and_no_model_takes_too_many():
    request, url = Request([1]), data_url(saved(NOISE))
    assert await attach_images(None, request, [], "messages") is request
    with pytest.raises(ApiError, match="takes only text"):
        await attach_images(None, request, [url], "messages")
    with pytest.raises(ApiError, match="65 images, and the limit is 64"):
        await attach_images(object(), request, [url] * 65, "messages")
