"""The Triton kernels of the recurrent layers.

`models/scan.py` has the recurrence, and `StatePlan` what a pass does with it. A segment's *run* is the
tokens that it replays from its ring, and then its own. `counts` holds the number of runs, and then how many
of them are short. Those come first.
"""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import triton
import triton.language as tl


class Run(NamedTuple):
    """A segment's plan for the recurrent layers, as the GPU kernels read it."""

    source: int
    position: int
    start: int
    row: int
    """The row of a sequence's first new token in the batch."""
    ring: int
    keep_from: int
    first_stop: int
    last_stop: int
    """The index of a sequence's last stop, a point at which the recurrent scan saves its state or ends.

    A stop is (tokens, slot), with slot -1 for the segment's end.
    """


_FIELDS = tl.constexpr(len(Run._fields))
_SOURCE, _POSITION, _START, _ROW, _RING, _KEEP_FROM, _FIRST_STOP, _LAST_STOP = map(
    tl.constexpr, range(len(Run._fields))
)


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
    """Returns pointers to a recurrent layer's inputs at some positions: new ones, or cached ones."""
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
    return rows * tl.rsqrt(tl.sum(rows * rows, -1, keep_dims=True) + 1e-6)


@triton.jit
def _step(gates, bias, least, most):
    """Computes the time step by which a recurrent state decays: a softplus within limits."""
    sums = gates.to(tl.float32) + bias
    return tl.minimum(tl.maximum(tl.maximum(sums, 0.0) + tl.log(1 + tl.exp(-tl.abs(sums))), least), most)


@triton.jit
def _invert(lower, later, earlier, PRECISION: tl.constexpr):
    """Inverts a 16 by 16 matrix, the identity plus a strictly lower triangle, by blocks that double."""
    inverse = tl.where(later == earlier, 1.0, tl.where(later // 2 == earlier // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corners = tl.where((later >> level) ^ (earlier >> level) == 1, lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit
def scan_chunks(
    counts,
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
    """A kernel that runs a recurrent layer over long runs in chunks, for some values of one head."""
    head = tl.program_id(1)
    offsets, key_dims = tl.arange(0, TOKENS), tl.arange(0, KEYS)
    value_dims = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    real_keys, real_values = key_dims < KEY_DIM, value_dims < VALUE_DIM
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + key_dims
    value_columns = head * VALUE_DIM + value_dims
    later, earlier = offsets[:, None], offsets[None, :]
    entries = states + (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    real_entries = real_keys[:, None] & real_values[None, :]
    slot_size = HEADS * KEY_DIM * VALUE_DIM
    first_run = tl.load(counts + 1) + tl.program_id(2)
    for index in tl.range(first_run, tl.load(counts), tl.num_programs(2), disable_licm=True):
        run = runs + index * _FIELDS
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
                    rows = _rows(
                        run, inputs, rings, tails, sources, STRIDE, CHANNELS, WIDTH, TAPS, RING_TOKENS
                    )
                    query = _tap(
                        query, rows, weight + tap * CHANNELS, QUERIES_AT + key_columns, real, real_keys
                    )
                    key = _tap(key, rows, weight + tap * CHANNELS, KEYS_AT + key_columns, real, real_keys)
                    value = _tap(
                        value, rows, weight + tap * CHANNELS, VALUES_AT + value_columns, real, real_values
                    )
                query = _activated(query, bias, QUERIES_AT + key_columns, real_keys)
                key = _activated(key, bias, KEYS_AT + key_columns, real_keys)
                value = _activated(value, bias, VALUES_AT + value_columns, real_values)

                rows = _rows(run, inputs, rings, tails, positions, STRIDE, CHANNELS, WIDTH, TAPS, RING_TOKENS)
                gates = tl.load(rows + CHANNELS + head, real, 0.0)
                steps = tl.where(real, _step(gates, tl.load(step_bias + head), least_step, most_step), 0.0)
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
def _convolved(rows, weight, bias, channels, real_channels, CHANNELS: tl.constexpr):
    """Applies a recurrent layer's short convolution and SiLU to some channels of one token."""
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(len(rows)):
        inputs = tl.load(rows[tap] + channels, real_channels, 0.0).to(tl.float32)
        total += inputs * tl.load(weight + tap * CHANNELS + channels, real_channels, 0.0)
    if bias is not None:
        total += tl.load(bias + channels, real_channels, 0.0).to(tl.float32)
    return total * tl.sigmoid(total)


@triton.jit
def scan_tokens(
    counts,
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
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """Convolves and scans short runs of a recurrent layer, a token at a time.

    With no matrix products it needs few registers, so that many programs at once wait for their states.
    """
    head, key_dims = tl.program_id(1), tl.arange(0, KEYS)
    value_dims = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    real_keys, real_values = key_dims < KEY_DIM, value_dims < VALUE_DIM
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + key_dims
    value_columns = head * VALUE_DIM + value_dims
    entries = (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    real_entries = real_keys[:, None] & real_values[None, :]
    slot_size = HEADS * KEY_DIM * VALUE_DIM
    for index in tl.range(tl.program_id(2), tl.load(counts + 1), tl.num_programs(2), disable_licm=True):
        run = runs + index * _FIELDS
        state = tl.load(states + tl.load(run + _SOURCE).to(tl.int64) * slot_size + entries, real_entries, 0.0)
        done, start = tl.load(run + _POSITION), tl.load(run + _START)
        for stop in tl.range(tl.load(run + _FIRST_STOP), tl.load(run + _LAST_STOP) + 1, disable_licm=True):
            end, slot = tl.load(stops + 2 * stop), tl.load(stops + 2 * stop + 1)
            for position in tl.range(done, end, disable_licm=True):
                rows = ()
                for tap in tl.static_range(TAPS):
                    source = position + (tap + 1 - TAPS)
                    row = _rows(run, inputs, rings, tails, source, STRIDE, CHANNELS, WIDTH, TAPS, RING_TOKENS)
                    # Triton can't unpack a tuple.
                    rows = rows + (row,)  # type: ignore[assignment]  # noqa: RUF005
                query = _convolved(rows, weight, bias, QUERIES_AT + key_columns, real_keys, CHANNELS)
                key = _convolved(rows, weight, bias, KEYS_AT + key_columns, real_keys, CHANNELS)
                value = _convolved(rows, weight, bias, VALUES_AT + value_columns, real_values, CHANNELS)
                gates = rows[TAPS - 1] + CHANNELS + head
                step = _step(tl.load(gates), tl.load(step_bias + head), least_step, most_step)
                state *= tl.exp(-tl.load(decay_rates + head) * step)
                if DELTA:
                    query, key = _unit(query) * KEY_DIM**-0.5, _unit(key)
                    beta = tl.sigmoid(tl.load(gates + HEADS).to(tl.float32))
                    update = beta * (value - tl.sum(key[:, None] * state, 0))
                else:
                    update = value * step
                state += key[:, None] * update[None, :]
                if position >= start:
                    result = tl.sum(query[:, None] * state, 0)
                    if skip is not None:
                        result += tl.load(skip + head) * value
                    targets = output + (tl.load(run + _ROW) + position - start) * (HEADS * VALUE_DIM)
                    tl.store(targets + value_columns, result, mask=real_values)
            done = end
            if slot >= 0:
                tl.store(states + slot.to(tl.int64) * slot_size + entries, state, mask=real_entries)


@triton.jit(do_not_specialize=["output_rows"])
def keep_inputs(
    counts,
    runs,
    stops,
    inputs,
    rings,
    tails,
    output,
    output_rows,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING_TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A kernel that saves a recurrent layer's latest inputs, once the scan has read the old ones.

    It also zeroes the output's padding rows, which go on through the later layers. That saves a launch.
    """
    columns, taps = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, PADDED_TAPS)
    for padding in range(tl.load(counts + 2) + tl.program_id(1), output_rows, tl.num_programs(1)):
        tl.store(output + padding * OUTPUTS + columns, tl.zeros([COLUMNS], tl.float32), columns < OUTPUTS)
    if tl.program_id(1) >= tl.load(counts):
        return
    run = runs + tl.program_id(1) * _FIELDS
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
