"""Launches the recurrent layers' Triton kernels, from a fixed buffer that a CUDA graph can capture."""

from collections.abc import Mapping

import numpy as np
import torch
import triton
from torch import Tensor

from formwork.engine.cache.specs import RecurrentSpec
from formwork.engine.gpu.scans import Run, keep_inputs, scan_chunks, scan_tokens
from formwork.engine.gpu.transfer import staged
from formwork.engine.models.batch import Batch
from formwork.engine.models.layers import RecurrentLayer, ScanRule
from formwork.engine.models.recurrence import RecurrentCache

_CHUNK_TOKENS = 16
_SHORT_TOKENS = 4
"""The most tokens of a sequence that the recurrent kernels scan one at a time, and not in chunks."""
_SHORT_RUNS_AT_ONCE, _LONG_RUNS_AT_ONCE = 32, 4
"""How many short and long sequences the recurrent kernels scan at once: just enough to fill a GPU."""
_VALUES_AT_ONCE = 32
_COLUMNS_AT_ONCE = 256


class TritonRecurrence:
    """Runs the recurrent layers' scan in Triton, for the batch that was last loaded.

    Before the first one is loaded, the batch is all padding.
    """

    def __init__(self, caches: Mapping[RecurrentLayer, RecurrentCache], spec: RecurrentSpec) -> None:
        self._caches, self._spec = caches, spec
        self._max_runs = spec.ring_count + 1  # The start-up check adds a sequence that keeps nothing.
        run_entries, stop_entries = self._max_runs * len(Run._fields), 2 * (self._max_runs + spec.slot_count)
        device = next(iter(caches.values())).states.device
        self._buffer = torch.zeros(4 + run_entries + stop_entries, dtype=torch.int32, device=device)
        self._counts, self._runs, self._stops = self._buffer.split([4, run_entries, stop_entries])

    def load(self, batch: Batch) -> None:
        short: list[int] = []
        long: list[int] = []
        stops: list[tuple[int, int]] = []
        for segment, row in zip(batch.segments, batch.row_starts.tolist(), strict=False):
            plan, first_stop = segment.state, len(stops)
            assert plan
            stops += [*plan.saves, (segment.end, -1)]
            source = self._spec.slot_count if plan.source is None else plan.source
            runs = short if segment.end - plan.position <= _SHORT_TOKENS else long
            runs += Run(
                source,
                plan.position,
                segment.start,
                row,
                plan.ring,
                plan.keep_from,
                first_stop,
                len(stops) - 1,
            )
        host = np.zeros(len(self._buffer), np.int32)
        counts, run_entries, stop_entries = np.split(host, [4, 4 + len(self._runs)])
        counts[:3] = len(batch.segments), len(short) // len(Run._fields), batch.row_starts[-1]
        run_entries[: len(short) + len(long)] = short + long
        stop_entries[: 2 * len(stops)] = np.ravel(stops)
        self._buffer.copy_(staged(host, self._buffer.device), non_blocking=True)

    def __call__(self, rule: ScanRule, inputs: Tensor) -> Tensor:
        layer, cache = rule.layer, self._caches[rule.layer]
        convolution, runs = layer.convolution, min(len(inputs), self._max_runs)
        shared = (self._counts, self._runs, self._stops, inputs, cache.rings, cache.tails)
        sizes = {
            "STRIDE": inputs.stride(0),
            "CHANNELS": convolution.channels,
            "WIDTH": convolution.channels + layer.gates,
            "TAPS": convolution.window,
            "RING_TOKENS": self._spec.ring_tokens,
        }
        output = inputs.new_empty((len(inputs), layer.heads * layer.value_dim), dtype=torch.float32)
        parameters = (convolution.weight, convolution.bias, rule.decay_rates, rule.step_bias, rule.skip)
        arguments = (*shared, cache.states, *parameters, *map(float, rule.step_limits), output, *rule.starts)
        constants = sizes | {
            "HEADS": layer.heads,
            "KEY_HEADS": rule.key_heads,
            "KEY_DIM": layer.key_dim,
            "VALUE_DIM": layer.value_dim,
            "DELTA": rule.delta,
            "KEYS": max(16, triton.next_power_of_2(layer.key_dim)),
            "VALUES": _VALUES_AT_ONCE,
            "num_stages": 1,
        }
        parts = triton.cdiv(layer.value_dim, _VALUES_AT_ONCE), layer.heads
        scan_tokens[*parts, min(runs, _SHORT_RUNS_AT_ONCE)](*arguments, **constants, num_warps=4)
        scan_chunks[*parts, min(runs, _LONG_RUNS_AT_ONCE)](
            *arguments,
            **constants,
            PRECISION="ieee" if inputs.dtype == torch.float32 else "tf32",
            TOKENS=_CHUNK_TOKENS,
            num_warps=8 if layer.key_dim > 32 else 4,
            maxnreg=255,  # Or the assembler may settle for 128, and spill.
        )
        keep_inputs[triton.cdiv(sizes["WIDTH"], _COLUMNS_AT_ONCE), runs](
            *shared,
            output,
            len(output),
            **sizes,
            OUTPUTS=output.shape[1],
            PADDED_TAPS=triton.next_power_of_2(convolution.window),
            COLUMNS=_COLUMNS_AT_ONCE,
        )
        return output
