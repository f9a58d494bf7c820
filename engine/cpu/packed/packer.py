"""Packs weight matrices into the layout that the CPU kernels read, a few rows at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict

import numpy as np
import torch

from formwork.engine.cpu.arena import ALIGNMENT, Arena
from formwork.engine.cpu.packed.cache import WeightCache
from formwork.engine.cpu.packed.readers import GRAIN, Precision, Readers
from formwork.engine.weights.codes import Codes
from formwork.engine.weights.quantized import ALL_ROWS, Matrix, PermutedMatrix

WEIGHTS_AT_ONCE = 1 << 19
FACTOR_TYPES = {"float32": "FLOAT32_FACTOR", "float16": "FLOAT16_FACTOR", "uint8": "EXPONENT_FACTOR"}


class Layout(TypedDict):
    """The byte layout of a packed weight matrix, by the C struct's field names, dotted if nested."""

    numbers: dict[str, Any]
    offsets: dict[str, int]


class Packer:
    """Packs matrices into the layout that the CPU kernels multiply.

    It owns the memory of the matrices that it returns.

    `precision` applies to weights that are not quantized yet, and float32 to all. `cache_key` identifies
    the checkpoint, and is None if there is to be no cache.
    """

    def __init__(
        self,
        ffi: Any,
        kernels: Any,
        precision: Precision,
        cache_key: str | None,
        cache_bytes: int = 0,
    ) -> None:
        self._ffi, self._kernels, self._precision = ffi, kernels, precision
        self._readers = Readers(ffi, kernels)
        self._arena = Arena()
        self._panel = kernels.panel_outputs()
        key = f"{cache_key} {precision} {kernels.packing_variant()}"
        self._cache = WeightCache(key, cache_bytes) if cache_key and cache_bytes else None
        self._weights_by_bits: Counter[int] = Counter()
        self.nbytes = 0

    @property
    def has_cache(self) -> bool:
        return self._cache is not None

    @property
    def is_cached(self) -> bool:
        """Whether an earlier start left this checkpoint's packed weights on disk at this precision."""
        return self._cache is not None and self._cache.is_mapped

    @property
    def description(self) -> str:
        """Names the precision of most of the model's packed weights, such as "4-bit"."""
        [(bits, _)] = self._weights_by_bits.most_common(1)
        return "float32" if bits == 32 else f"{bits}-bit"

    def pack(
        self,
        name: str,
        weight: Matrix | Callable[[], Matrix],
        outputs: slice = ALL_ROWS,
        precision: Precision | None = None,
    ) -> Any:
        """Packs a weight as a C `Matrix`, or takes it from the cache under `name`.

        `precision` overrides the packer's.
        """
        precision = precision or self._precision
        name = f"{name} {precision}"
        packed = self._cache.get(name) if self._cache else None
        if packed is None:
            packed = self._pack((weight() if callable(weight) else weight)[outputs], precision)
            if self._cache:
                self._cache.put(name, *packed)
        data, layout = packed
        matrix = self._struct(layout, data.ctypes.data)[0]
        self.nbytes += len(data)
        self._weights_by_bits[self._kernels.format_info(matrix.format).bits] += matrix.inputs * matrix.outputs
        return matrix

    def finish(self) -> None:
        """Completes the cache file, so that later starts can use the matrices packed so far."""
        if self._cache:
            self._cache.commit()

    def _pack(self, weight: Matrix, precision: Precision) -> tuple[np.ndarray, Layout]:
        outputs, inputs = weight.shape
        if inputs % GRAIN:
            raise ValueError(f"a matrix has {inputs} inputs, which is not a multiple of {GRAIN}")
        order = None
        if isinstance(weight, PermutedMatrix):
            order = weight.inputs.numpy().astype(np.int32)
            weight = weight.stored
        read = self._readers.choose(weight, precision)
        layout, size = self._lay_out(read(slice(0, 1)), outputs, order is not None)
        data = self._arena.empty(size, dtype=torch.uint8).numpy()
        matrix = self._struct(layout, data.ctypes.data)
        if order is not None:
            _write(data, layout["offsets"]["order"], order)
        step = max(1, WEIGHTS_AT_ONCE // inputs // self._panel) * self._panel

        def pack_rows(first: int) -> None:
            codes = read(slice(first, first + step))
            values = self._in_panels(codes.values)
            self._kernels.pack_codes(matrix, first // self._panel, len(values), self._ffi.from_buffer(values))
            for field, array in _factor_arrays(codes):
                _write(
                    data,
                    layout["offsets"][field] + first * array[0].nbytes,
                    self._in_panels(array).swapaxes(1, 2),
                )

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(pack_rows, range(0, outputs, step)))
        return data, layout

    def _lay_out(self, row: Codes, outputs: int, has_order: bool) -> tuple[Layout, int]:
        """Returns the layout and the size in bytes of a packed matrix, given one of its rows."""
        inputs, panels = row.values.shape[1], -(-outputs // self._panel)
        numbers = {"format": getattr(self._kernels, row.format), "zero": row.zero, "table": list(row.table)}
        numbers |= {"inputs": inputs, "outputs": outputs, "panels": panels}
        for field, factors in ("scales", row.scales), ("minimums", row.minimums):
            if factors:
                numbers[f"{field}.type"] = getattr(self._kernels, FACTOR_TYPES[factors.coarse.dtype.name])
                numbers[f"{field}.span"] = factors.span or inputs // factors.coarse.shape[1]
        layout = Layout(numbers=numbers, offsets={})
        sizes = {"codes": self._kernels.codes_size(self._struct(layout, 0))}
        sizes |= {field: panels * self._panel * array.nbytes for field, array in _factor_arrays(row)}
        if has_order:
            sizes["order"] = 4 * inputs
        total = 0
        for field, size in sizes.items():
            layout["offsets"][field] = total
            total += size + -size % ALIGNMENT
        return layout, total

    def _struct(self, layout: Layout, address: int) -> Any:
        pointers = {field: self._ffi.cast("void *", address + at) for field, at in layout["offsets"].items()}
        matrix = self._ffi.new("Matrix *")
        for field, value in (layout["numbers"] | pointers).items():
            outer, _, inner = field.rpartition(".")
            setattr(getattr(matrix, outer) if outer else matrix, inner, value)
        return matrix

    def _in_panels(self, array: np.ndarray) -> np.ndarray:
        """Splits a weight matrix into panels of output rows, as [panel, output, column], zero-padded."""
        if missing := -len(array) % self._panel:
            array = np.pad(array, ((0, missing), (0, 0)))
        return np.ascontiguousarray(array).reshape(-1, self._panel, array.shape[1])


def _factor_arrays(codes: Codes) -> Iterator[tuple[str, np.ndarray]]:
    for field, factors in ("scales", codes.scales), ("minimums", codes.minimums):
        if factors:
            yield f"{field}.coarse", factors.coarse
            if factors.fine is not None:
                yield f"{field}.fine", factors.fine


def _write(data: np.ndarray, offset: int, array: np.ndarray) -> None:
    data[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
