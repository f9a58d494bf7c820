"""A GGUF file's metadata and table of tensors.

`gguf.GGUFReader` makes several arrays for each token of a vocabulary, which takes many seconds.
"""

import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import torch
from gguf import GGMLQuantizationType, GGUFValueType

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.locating import MAGIC
from formwork.engine.weights.mapped import FileTensor, HubTensor, check_complete
from formwork.engine.weights.quantized import GgmlMatrix, Matrix
from formwork.engine.weights.repository import Repository

DENSE_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
NUMBER_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
LENGTH = struct.Struct("<Q")
FIRST_PREVIEW_BYTES = 4 << 20
MAX_PREVIEW_BYTES = 256 << 20
"""The most bytes that are fetched for a GGUF header. One with 262,144 tokens takes 16 MB."""


@dataclass(frozen=True)
class GgufTensor:
    data: FileTensor
    """The tensor's stored values, or its quantized blocks with a row's bytes in the last dimension."""
    type: GGMLQuantizationType

    @property
    def count(self) -> int:
        """Returns the number of weights in the tensor."""
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        return self.data.size // size * weights

    def __call__(self) -> Matrix:
        data = self.data()
        return data if self.type in DENSE_TYPES else GgmlMatrix(data.view(-1, data.shape[-1]), self.type)

    def expert(self, index: int) -> Matrix:
        count, *shape = self.data.shape
        offset = self.data.offset + index * (self.data.size // count)
        return replace(self, data=replace(self.data, offset=offset, shape=tuple(shape)))()


Header: TypeAlias = tuple[dict[str, Any], dict[str, GgufTensor]]
"""A GGUF file's header: its metadata, and its tensors by name."""
NewTensor: TypeAlias = Callable[[int, torch.dtype, tuple[int, ...]], FileTensor]


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        _check_magic(path, file.read(len(MAGIC)))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if not (header := _parse(data, partial(FileTensor, path))):
                raise Unreadable(f"{path.name} is cut short or damaged within its header")
    check_complete(path, {name: tensor.data for name, tensor in header[1].items()})
    return header


def preview_header(repository: Repository, file: str) -> Header:
    """The header of a file that need not be downloaded. Nothing states a header's length in advance."""
    if path := repository.at_hand(file):
        return read_header(path)
    path, data = Path(file), b""
    while len(data) < MAX_PREVIEW_BYTES and (
        more := repository.read(file, len(data), len(data) or FIRST_PREVIEW_BYTES)
    ):
        data += more
        _check_magic(path, data)
        if header := _parse(data, partial(HubTensor, path, repository=repository)):
            return header
    raise Unreadable(f"{path.name} is cut short or damaged within its header")


def _check_magic(path: Path, start: bytes) -> None:
    if not start.startswith(MAGIC):
        raise Unreadable(f"{path.name} is not a GGUF file")


def _parse(data: mmap.mmap | bytes, new_tensor: NewTensor) -> Header | None:
    """Parses a GGUF header, or returns None if the data does not hold all of it."""
    try:
        metadata, entries, end = _Parser(data).header()
    except (struct.error, KeyError, OverflowError, RecursionError):
        return None
    start = end + -end % metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    return metadata, {
        name: _tensor(new_tensor, name, shape, kind, start + offset) for name, shape, kind, offset in entries
    }


def _tensor(new_tensor: NewTensor, name: str, shape: tuple[int, ...], kind: int, offset: int) -> GgufTensor:
    if kind not in gguf.GGML_QUANT_SIZES:
        raise Unreadable(f"the tensor {name} has ggml's type {kind}, which the gguf package doesn't know")
    ggml_type = GGMLQuantizationType(kind)
    if ggml_type in DENSE_TYPES:
        return GgufTensor(new_tensor(offset, DENSE_TYPES[ggml_type], shape), ggml_type)
    if ggml_type not in gguf.quants._type_traits:
        raise Unreadable(f"the tensor {name} has the type {ggml_type.name}, which is not supported")
    if shape[-1] % gguf.GGML_QUANT_SIZES[ggml_type][0]:
        raise Unreadable(f"the rows of the tensor {name} are not whole blocks of {ggml_type.name}")
    in_bytes = gguf.quant_shape_to_byte_shape(shape, ggml_type)
    return GgufTensor(new_tensor(offset, torch.uint8, in_bytes), ggml_type)


class _Parser:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data, self._position = data, len(MAGIC)

    def header(self) -> tuple[dict[str, Any], list[tuple], int]:
        """The metadata; each tensor's name, shape, type and offset; and where the header ends."""
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in gguf.READER_SUPPORTED_VERSIONS:
            kind = "big-endian" if version % 65536 == 0 else f"version {version} of"
            raise Unreadable(f"it is {kind} GGUF, which is not supported")
        metadata = {}
        for _ in range(key_count):
            (key,) = self._strings(1)
            (metadata[key],) = self._values(self._numbers("I")[0], 1)
        entries = []
        for _ in range(tensor_count):
            (name,), (dimensions,) = self._strings(1), self._numbers("I")
            entries.append((name, self._numbers(f"{dimensions}Q")[::-1], *self._numbers("IQ")))
        return metadata, entries, self._position

    def _values(self, kind: GGUFValueType, count: int) -> list:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind == GGUFValueType.ARRAY:
            return [self._values(*self._numbers("IQ")) for _ in range(count)]
        return list(self._numbers(f"{count}{NUMBER_FORMATS[kind]}"))

    def _numbers(self, layout: str) -> tuple:
        numbers = struct.unpack_from(f"<{layout}", self._data, self._position)
        self._position += struct.calcsize(f"<{layout}")
        return numbers

    def _strings(self, count: int) -> list[str]:
        data, end, size, strings = self._data, self._position, len(self._data), []
        for _ in range(count):
            start = end + LENGTH.size
            end = start + LENGTH.unpack_from(data, end)[0]
            if end > size:
                raise struct.error
            strings.append(data[start:end].decode(errors="replace"))
        self._position = end
        return strings
