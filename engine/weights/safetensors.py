"""Lists the tensors in a safetensors or PyTorch weight file."""

import json
import zipfile
from pathlib import Path

import torch
from huggingface_hub import parse_safetensors_file_metadata
from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.mapped import FileTensor, StoredTensor, check_complete
from formwork.engine.weights.repository import Repository

MAX_HEADER_BYTES = 100_000_000
"""The largest header that the safetensors format allows."""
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


class LoadedTensor:
    """A tensor in a PyTorch weight file, which `torch.load` has memory-mapped."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.dtype, self.shape, self.size = (
            tensor,
            tensor.dtype,
            tuple(tensor.shape),
            tensor.nbytes,
        )

    def __call__(self) -> Tensor:
        return self._tensor


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    if path.suffix == ".safetensors":
        return dict(_read_header(path))
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: LoadedTensor(tensor) for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def preview_tensors(repository: Repository, file: str) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file, from its header alone. They can't be read before it is fetched."""
    if path := repository.at_hand(file):
        return list_tensors(path)
    header = parse_safetensors_file_metadata(repository.name, file, revision=repository.revision)
    return {
        name: FileTensor(Path(file), 0, _dtype(name, entry.dtype), tuple(entry.shape))
        for name, entry in header.tensors.items()
    }


def _dtype(tensor: str, name: str) -> torch.dtype:
    if name not in DTYPES:
        raise Unreadable(f"the tensor {tensor} has the type {name}, which is not supported")
    return DTYPES[name]


def _read_header(path: Path) -> dict[str, FileTensor]:
    """Reads a safetensors header. The `safetensors` package doesn't say where a short file ends."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length if length <= MAX_HEADER_BYTES else 0))
        except ValueError:
            raise Unreadable(f"{path.name} is not a safetensors file, or ends within its header") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start = 8 + length + entry["data_offsets"][0]
        tensors[name] = FileTensor(path, start, _dtype(name, entry["dtype"]), tuple(entry["shape"]))
    check_complete(path, tensors)
    return tensors
