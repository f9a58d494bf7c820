"""The stated limits on images and files in requests. docs/images.md and docs/documents.md list them."""

from formwork.server.documents.pictures import FORMATS as FORMATS

IMAGES = 64
"""In one request."""
IMAGE_BYTES = 24 * 2**20
IMAGE_PIXELS = 80_000_000

FILES = 256
"""In one request."""
READ_BYTES = 64 * 2**20
"""The text, word boxes and pictures that one request's files may give together."""
READERS = 2
"""Worker processes, which all requests share."""
REQUESTS_WITH_FILES = 64
"""How many may wait for those processes."""
CACHED_BYTES = 128 * 2**20
"""What is kept of recently read files."""
