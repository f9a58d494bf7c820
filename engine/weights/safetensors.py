"""The table of contents of a file of named tensors: safetensors, or one of torch's own."""

import json
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from formwork.engine.weights.files import FileTensor, Unreadable, check_complete

MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def list_tensors(path: Path) -> dict[str, Callable[[], Tensor]]:
    if path.suffix == ".safetensors":
        return dict(_read_header(path))
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: partial(tensors.__getitem__, name) for name in tensors}


def _read_header(path: Path) -> dict[str, FileTensor]:
    """The `safetensors` package maps a file whole, and doesn't say where a short one ends."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length if length <= MAX_HEADER_BYTES else 0))
        except ValueError:
            raise Unreadable(f"{path.name} is not a safetensors file, or ends within its header") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise Unreadable(f"the tensor {name} has the type {entry['dtype']}, which is not supported")
        start = 8 + length + entry["data_offsets"][0]
        tensors[name] = FileTensor(path, start, DTYPES[entry["dtype"]], tuple(entry["shape"]))
    check_complete(path, tensors)
    return tensors
