"""The stated limits on images and files in requests. docs/images.md and docs/documents.md list them."""

from formwork.server.documents.pictures import FORMATS as FORMATS

IMAGES = 64
"""The most images in one request."""
IMAGE_BYTES = 24 * 2**20
IMAGE_PIXELS = 80_000_000

FILES = 256
"""The most files in one request."""
READ_BYTES = 64 * 2**20
"""The most bytes of text, word boxes and pictures that one request's files may give together."""
READERS = 2
"""How many worker processes read files, shared by all requests."""
REQUESTS_WITH_FILES = 64
"""The most requests that may wait for the processes that read files."""
CACHED_BYTES = 128 * 2**20
"""The capacity of the cache of recently read files, in bytes."""
