"""Finds the common prefix of several texts."""

from collections.abc import Sequence
from os.path import commonprefix


def common_prefix(texts: Sequence[bytes]) -> bytes:
    return commonprefix(texts) or b""  # noqa: RUF071 (bytes, not paths)
