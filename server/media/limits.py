"""The stated limits on images. docs/images.md lists them."""

from formwork.server.documents.pictures import FORMATS as FORMATS

IMAGES = 64
"""In one request."""
IMAGE_BYTES = 24 * 2**20
IMAGE_PIXELS = 80_000_000
