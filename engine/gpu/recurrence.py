"""The recurrent layers in Triton. Their plans lie in a fixed buffer, so that a CUDA graph can hold them.

`models/scan.py` has the recurrence, and `StatePlan` what a pass does with it. A segment's *run* is the
tokens that it replays from its ring, and then its own.
"""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from formwork.engine.cache.specs import RecurrentSpec
from formwork.engine.gpu.transfer import staged
from formwork.engine.models.batch import Batch
from formwork.engine.models.layers import RecurrentLayer, ScanRule
from formwork.engine.models.recurrence import RecurrentCache

_CHUNK_TOKENS = 16
_VALUES_AT_ONCE = 32
_COLUMNS_AT_ONCE = 256


class _Run(NamedTuple):
    source: int
    position: int
    start: int
    row: int
    """Of the segment's first token."""
    ring: int
    keep_from: int
    first_stop: int
    last_stop: int
    """A stop is (tokens, slot). The last is the segment's end, with the slot -1, and the others are saves."""


_FIELDS = tl.constexpr(len(_Run._fields))
_SOURCE, _POSITION, _START, _ROW, _RING, _KEEP_FROM, _FIRST_STOP, _LAST_STOP = map(
    tl.constexpr, range(len(_Run._fields))
)


class TritonRecurrence:
    """A `Scan` for whichever pass was last loaded when the kernels run. At first that is all padding."""

    def __init__(self, caches: Mapping[RecurrentLayer, RecurrentCache], spec: RecurrentSpec) -> None:
        self._caches, self._spec = caches, spec
        self._max_runs = spec.ring_count + 1  # The start-up check adds a sequence that keeps nothing.
        run_entries, stop_entries = self._max_runs * len(_Run._fields), 2 * (self._max_runs + spec.slot_count)
        device = next(iter(caches.values())).states.device
        self._buffer = torch.zeros(4 + run_entries + stop_entries, dtype=torch.int32, device=device)
        self._count, self._runs, self._stops = self._buffer.split([4, run_entries, stop_entries])

    def load(self, batch: Batch) -> None:
        runs: list[int] = []
        stops: list[tuple[int, int]] = []
        for segment, row in zip(batch.segments, batch.row_starts.tolist(), strict=False):
            plan, first_stop = segment.state, len(stops)
            assert plan
            stops += [*plan.saves, (segment.end, -1)]
            source = self._spec.slot_count if plan.source is None else plan.source
            runs += _Run(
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
        count, run_entries, stop_entries = np.split(host, [4, 4 + len(self._runs)])
        count[0] = len(batch.segments)
        run_entries[: len(runs)] = runs
        stop_entries[: 2 * len(stops)] = np.ravel(stops)
        self._buffer.copy_(staged(host, self._buffer.device), non_blocking=True)

    def __call__(self, rule: ScanRule, inputs: Tensor) -> Tensor:
        layer, cache = rule.layer, self._caches[rule.layer]
        convolution, runs = layer.convolution, min(len(inputs), self._max_runs)
        shared = (self._count, self._runs, self._stops, inputs, cache.rings, cache.tails)
        sizes = {
            "STRIDE": inputs.stride(0),
            "CHANNELS": convolution.channels,
            "WIDTH": convolution.channels + layer.gates,
            "TAPS": convolution.window,
            "RING_TOKENS": self._spec.ring_tokens,
        }
        # Zeros, since padding goes on through the later layers.
        output = inputs.new_zeros((len(inputs), layer.heads * layer.value_dim), dtype=torch.float32)
        _scan_runs[triton.cdiv(layer.value_dim, _VALUES_AT_ONCE), layer.heads, runs](
            *shared,
            cache.states,
            convolution.weight,
            convolution.bias,
            rule.decay_rates,
            rule.step_bias,
            rule.skip,
            *map(float, rule.step_limits),
            output,
            *rule.starts,
            **sizes,
            HEADS=layer.heads,
            KEY_HEADS=rule.key_heads,
            KEY_DIM=layer.key_dim,
            VALUE_DIM=layer.value_dim,
            DELTA=rule.delta,
            PRECISION="ieee" if inputs.dtype == torch.float32 else "tf32",
            TOKENS=_CHUNK_TOKENS,
            KEYS=max(16, triton.next_power_of_2(layer.key_dim)),
            VALUES=_VALUES_AT_ONCE,
            num_warps=8 if layer.key_dim > 32 else 4,
            num_stages=1,
            maxnreg=255,  # Or the assembler may settle for 128, and spill.
        )
        _keep_inputs[triton.cdiv(sizes["WIDTH"], _COLUMNS_AT_ONCE), runs](
            *shared, **sizes, PADDED_TAPS=triton.next_power_of_2(convolution.window), COLUMNS=_COLUMNS_AT_ONCE
        )
        return output


@triton.jit
def _rows(
    run,
    inputs,
    rings,
    tails,
    positions,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING_TOKENS: tl.constexpr,
):
    """Where the inputs of these positions are: in the pass, in the ring, or in the source's tail."""
    position, start = tl.load(run + _POSITION), tl.load(run + _START)
    new = inputs + (tl.load(run + _ROW) + positions - start) * STRIDE
    replayed = rings + (tl.load(run + _RING).to(tl.int64) * RING_TOKENS + positions % RING_TOKENS) * WIDTH
    before = tails + ((tl.load(run + _SOURCE) + 1) * (TAPS - 1) + positions - position) * CHANNELS
    return tl.where(positions >= start, new, tl.where(positions >= position, replayed, before))


@triton.jit
def _tap(total, rows, weight, channels, real_tokens, real_channels):
    inputs = tl.load(rows[:, None] + channels[None, :], real_tokens[:, None] & real_channels[None, :], 0.0)
    return total + inputs.to(tl.float32) * tl.load(weight + channels, real_channels, 0.0)[None, :]


@triton.jit
def _activated(total, bias, channels, real_channels):
    if bias is not None:
        total += tl.load(bias + channels, real_channels, 0.0).to(tl.float32)[None, :]
    return total * tl.sigmoid(total)


@triton.jit
def _unit(rows):
    return rows * tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + 1e-6)


@triton.jit
def _invert(lower, later, earlier, PRECISION: tl.constexpr):
    """The inverse of the identity plus a strictly lower triangle of 16 rows, by blocks that double."""
    inverse = tl.where(later == earlier, 1.0, tl.where(later // 2 == earlier // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corners = tl.where((later >> level) ^ (earlier >> level) == 1, lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit
def _scan_runs(
    count,
    runs,
    stops,
    inputs,
    rings,
    tails,
    states,
    weight,
    bias,
    decay_rates,
    step_bias,
    skip,
    least_step,
    most_step,
    output,
    QUERIES_AT: tl.constexpr,
    KEYS_AT: tl.constexpr,
    VALUES_AT: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DELTA: tl.constexpr,
    PRECISION: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """Convolve and scan one run in chunks, for some values of one head. The state stays in registers."""
    if tl.program_id(2) >= tl.load(count):
        return
    run, head = runs + tl.program_id(2) * _FIELDS, tl.program_id(1)
    offsets, key_dims = tl.arange(0, TOKENS), tl.arange(0, KEYS)
    value_dims = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    real_keys, real_values = key_dims < KEY_DIM, value_dims < VALUE_DIM
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + key_dims
    value_columns = head * VALUE_DIM + value_dims
    later, earlier = offsets[:, None], offsets[None, :]
    entries = states + (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    real_entries = real_keys[:, None] & real_values[None, :]
    slot_size = HEADS * KEY_DIM * VALUE_DIM
    state = tl.load(entries + tl.load(run + _SOURCE).to(tl.int64) * slot_size, real_entries, 0.0)

    done, start = tl.load(run + _POSITION), tl.load(run + _START)
    for stop in tl.range(tl.load(run + _FIRST_STOP), tl.load(run + _LAST_STOP) + 1, disable_licm=True):
        end, slot = tl.load(stops + 2 * stop), tl.load(stops + 2 * stop + 1)
        for first in tl.range(done, end, TOKENS, disable_licm=True):
            positions = first + offsets
            real = positions < end
            query, key = tl.zeros((TOKENS, KEYS), tl.float32), tl.zeros((TOKENS, KEYS), tl.float32)
            value = tl.zeros((TOKENS, VALUES), tl.float32)
            for tap in tl.range(TAPS, loop_unroll_factor=1, disable_licm=True):  # Unrolled, it spills.
                sources = positions + (tap + 1 - TAPS)
                rows = _rows(run, inputs, rings, tails, sources, STRIDE, CHANNELS, WIDTH, TAPS, RING_TOKENS)
                query = _tap(query, rows, weight + tap * CHANNELS, QUERIES_AT + key_columns, real, real_keys)
                key = _tap(key, rows, weight + tap * CHANNELS, KEYS_AT + key_columns, real, real_keys)
                value = _tap(
                    value, rows, weight + tap * CHANNELS, VALUES_AT + value_columns, real, real_values
                )
            query = _activated(query, bias, QUERIES_AT + key_columns, real_keys)
            key = _activated(key, bias, KEYS_AT + key_columns, real_keys)
            value = _activated(value, bias, VALUES_AT + value_columns, real_values)

            rows = _rows(run, inputs, rings, tails, positions, STRIDE, CHANNELS, WIDTH, TAPS, RING_TOKENS)
            steps = tl.load(rows + CHANNELS + head, real, 0.0).to(tl.float32) + tl.load(step_bias + head)
            steps = tl.maximum(steps, 0.0) + tl.log(1 + tl.exp(-tl.abs(steps)))  # softplus
            steps = tl.where(real, tl.minimum(tl.maximum(steps, least_step), most_step), 0.0)
            log_decay = -tl.load(decay_rates + head) * steps
            total, whole = tl.cumsum(log_decay, 0), tl.sum(log_decay)
            decay = tl.exp(total)[:, None]
            between = tl.exp(tl.where(later >= earlier, total[:, None] - total[None, :], -float("inf")))
            if DELTA:
                query, key = _unit(query) * KEY_DIM**-0.5, _unit(key)
                beta = tl.sigmoid(tl.load(rows + CHANNELS + HEADS + head, real, 0.0).to(tl.float32))
                beta = tl.where(real, beta, 0.0)[:, None]
                overlaps = beta * between * tl.dot(key, tl.trans(key), input_precision=PRECISION)
                inverse = _invert(tl.where(later > earlier, overlaps, 0.0), later, earlier, PRECISION)
                update = beta * (value - decay * tl.dot(key, state, input_precision=PRECISION))
                update = tl.dot(inverse, update, input_precision=PRECISION)
            else:
                update = value * steps[:, None]

            scores = between * tl.dot(query, tl.trans(key), input_precision=PRECISION)
            result = decay * tl.dot(query, state, input_precision=PRECISION)
            result = tl.dot(scores, update, result, input_precision=PRECISION)
            if skip is not None:
                result += tl.load(skip + head) * value
            targets = output + (tl.load(run + _ROW) + positions - start) * (HEADS * VALUE_DIM)
            wanted = (real & (positions >= start))[:, None] & real_values[None, :]
            tl.store(targets[:, None] + value_columns[None, :], result, mask=wanted)
            update *= tl.exp(whole - total)[:, None]
            state = tl.dot(tl.trans(key), update, state * tl.exp(whole), input_precision=PRECISION)
        done = end
        if slot >= 0:
            tl.store(entries + slot.to(tl.int64) * slot_size, state, mask=real_entries)


@triton.jit
def _keep_inputs(
    count,
    runs,
    stops,
    inputs,
    rings,
    tails,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING_TOKENS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Write some columns of one run's saved tails and of its ring, once the scan has read the old ones."""
    if tl.program_id(1) >= tl.load(count):
        return
    run = runs + tl.program_id(1) * _FIELDS
    columns, taps = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, PADDED_TAPS)
    in_tail = (taps[:, None] < TAPS - 1) & (columns[None, :] < CHANNELS)
    last_stop = tl.load(run + _LAST_STOP)
    for is_source in tl.static_range(2):  # The other tails may take rows of the source's, so it goes last.
        for stop in range(tl.load(run + _FIRST_STOP), last_stop):
            end, slot = tl.load(stops + 2 * stop), tl.load(stops + 2 * stop + 1)
            if (slot == tl.load(run + _SOURCE)).to(tl.int32) == is_source:
                positions = end + 1 - TAPS + taps
                rows = _rows(run, inputs, rings, tails, positions, STRIDE, CHANNELS, WIDTH, TAPS, RING_TOKENS)
                tail = tl.load(rows[:, None] + columns[None, :], in_tail)
                tl.debug_barrier()  # Another thread may write what this one has read.
                tl.store(
                    tails + (slot * (TAPS - 1) + taps[:, None]) * CHANNELS + columns[None, :], tail, in_tail
                )
    start, ring = tl.load(run + _START), tl.load(run + _RING).to(tl.int64)
    for position in range(tl.maximum(tl.load(run + _KEEP_FROM), start), tl.load(stops + 2 * last_stop)):
        row = tl.load(inputs + (tl.load(run + _ROW) + position - start) * STRIDE + columns, columns < WIDTH)
        tl.store(
            rings + (ring * RING_TOKENS + position % RING_TOKENS) * WIDTH + columns, row, columns < WIDTH
        )
