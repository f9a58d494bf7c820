"""The Triton kernels of the sampler.

`summarize_chunks` reads the logits once, with a program for each chunk of each row, and leaves two
numbers a chunk. `pick_token` chooses a chunk from those, and reads only that one again. Rows with
top-k, top-p or min-p go through `find_floor` first. The mask is expanded in registers, and no sum
uses atomics, so a seed repeats.

`bits` is None in a batch of free rows, and `floors` in a batch without truncation. Triton compiles
a variant for each case, which `warm_up` has it do at start-up.
"""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl

from formwork.engine.sampling.device import Settings

_COLUMNS = tl.constexpr(len(Settings._fields))
_MASK_ROW, _SCALE, _UNIFORM, _TOP_K, _TOP_P, _MIN_P = map(tl.constexpr, range(len(Settings._fields)))
_INF = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _locate(logits, stride, settings):
    """Returns the row that a sampling kernel's program works on: its index, logits, settings and mask."""
    row = tl.program_id(0)
    own = settings + row * _COLUMNS
    return row, logits + row.to(tl.int64) * stride, own, tl.load(own + _MASK_ROW).to(tl.int32)


@triton.jit
def _load_chunk(logits, bits, mask_row, chunk, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    """Loads a chunk of masked logits, as (words, 32).

    A masked token is -inf, and a legal NaN becomes +inf.
    """
    words = chunk * (CHUNK // 32) + tl.arange(0, CHUNK // 32)[:, None]
    lanes = tl.arange(0, 32)[None, :]
    tokens = words * 32 + lanes
    values = tl.load(logits + tokens, mask=tokens < VOCAB, other=-_INF).to(tl.float32)
    values = tl.where(values == values, values, _INF)
    if bits is not None:  # noqa: SIM102 (this test is made at compile time, the next at run time)
        if mask_row >= 0:
            width = (VOCAB + 31) // 32
            packed = tl.load(bits + mask_row * width + words, mask=words < width, other=0)
            values = tl.where((packed >> lanes) & 1 != 0, values, -_INF)
    return values


@triton.jit
def _weigh(values, peak, scale, floor):
    """Converts logits to probabilities relative to that of `peak`, with zero below `floor`.

    A scale of 0 counts tokens.
    """
    return tl.where(values >= floor, tl.exp2((values - peak) * (scale * 1.4426950408889634)), 0.0)


@triton.jit
def _tally(logits, bits, mask_row, peak, scale, pivot, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    """Returns the probability mass of the logits from `pivot` up, and the nearest logit on each side."""
    mass = tl.zeros((CHUNK // 32, 32), tl.float32)
    above = tl.full((CHUNK // 32, 32), _INF, tl.float32)
    below = tl.full((CHUNK // 32, 32), -_INF, tl.float32)
    for chunk in tl.range((VOCAB + CHUNK - 1) // CHUNK, num_stages=4):
        values = _load_chunk(logits, bits, mask_row, chunk, VOCAB, CHUNK)
        mass += _weigh(values, peak, scale, pivot)
        above = tl.minimum(above, tl.where(values >= pivot, values, _INF))
        below = tl.maximum(below, tl.where(values >= pivot, -_INF, values))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _bisect(logits, bits, mask_row, peak, scale, low, goal, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    """Bisects for the top-k or top-p cutoff: the greatest logit from which the mass is `goal`, or `low`.

    Each round moves a bound onto a logit of the row, so the search ends with the exact one.
    """
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where(middle > low, middle, high)
        mass, above, below = _tally(logits, bits, mask_row, peak, scale, pivot, VOCAB, CHUNK)
        low = tl.where(mass >= goal, above, low)
        high = tl.where(mass >= goal, high, below)
    return low


@triton.jit
def find_floor(logits, stride, bits, settings, floors, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    """A sampling kernel that stores the least logit which a row's top-k, top-p and min-p keep."""
    row, logits, settings, mask_row = _locate(logits, stride, settings)
    scale = tl.load(settings + _SCALE)
    top_k = tl.load(settings + _TOP_K)
    top_p = tl.load(settings + _TOP_P)
    min_p = tl.load(settings + _MIN_P)
    floor = tl.full((), _LOWEST, tl.float32)
    if (scale > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        peak = _tally(logits, bits, mask_row, 0.0, 0.0, _INF, VOCAB, CHUNK)[2]
        if top_k > 0:
            floor = _bisect(logits, bits, mask_row, peak, 0.0, floor, top_k, VOCAB, CHUNK)
        if top_p < 1:
            total = _tally(logits, bits, mask_row, peak, scale, floor, VOCAB, CHUNK)[0]
            floor = _bisect(logits, bits, mask_row, peak, scale, floor, top_p * total, VOCAB, CHUNK)
        if min_p > 0:
            floor = tl.maximum(floor, peak + tl.minimum(tl.log(min_p), 0.0) / scale)
    tl.store(floors + row, floor)


@triton.jit
def summarize_chunks(
    logits, stride, bits, settings, floors, summary, VOCAB: tl.constexpr, CHUNK: tl.constexpr
):
    """A sampling kernel that stores a chunk's greatest logit, and its probability mass relative to that."""
    row, logits, settings, mask_row = _locate(logits, stride, settings)
    chunk = tl.program_id(1)
    values = _load_chunk(logits, bits, mask_row, chunk, VOCAB, CHUNK)
    peak = tl.max(values)
    summary += (row * tl.num_programs(1) + chunk) * 2
    tl.store(summary, peak)
    scale = tl.load(settings + _SCALE)
    if scale > 0:
        floor = _LOWEST if floors is None else tl.load(floors + row)
        tl.store(summary + 1, tl.sum(_weigh(values, peak, scale, floor)))


@triton.jit
def _first(flags):
    return tl.min(tl.where(flags, tl.arange(0, flags.shape[0]), flags.shape[0]))


@triton.jit
def _invert_cdf(weights, uniform):
    """Samples by inverse CDF. Returns an index of nonzero weight, and how far into it `uniform` falls."""
    places = tl.arange(0, weights.shape[0])
    cdf = tl.cumsum(weights, 0)
    target = uniform * tl.sum(weights)
    # Rounding can leave the target beyond the end of the running sum.
    last = tl.max(tl.where(weights > 0, places, 0))
    place = tl.minimum(_first((cdf > target) & (weights > 0)), last)
    return place, tl.sum(tl.where(places == place, 1 - (cdf - target) / weights, 0.0))


@triton.jit
def pick_token(
    logits,
    stride,
    bits,
    settings,
    floors,
    summary,
    tokens,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
):
    """A kernel that samples a row's token, or stores -1 if its best legal logit is not finite."""
    row, logits, settings, mask_row = _locate(logits, stride, settings)
    count = (VOCAB + CHUNK - 1) // CHUNK
    chunks = tl.arange(0, PADDED_CHUNKS)
    summary += (row * count + chunks) * 2
    peaks = tl.load(summary, mask=chunks < count, other=-_INF)
    peak = tl.max(peaks)
    scale = tl.load(settings + _SCALE)
    floor = _LOWEST if floors is None else tl.load(floors + row)

    if tl.abs(peak) == _INF:
        tl.store(tokens + row, -1)
    elif scale == 0:
        chunk = _first(peaks == peak)
        values = tl.reshape(_load_chunk(logits, bits, mask_row, chunk, VOCAB, CHUNK), (CHUNK,))
        tl.store(tokens + row, chunk * CHUNK + _first(values == peak))
    else:
        masses = tl.load(summary + 1, mask=chunks < count, other=0.0) * _weigh(peaks, peak, scale, floor)
        chunk, within = _invert_cdf(masses, tl.load(settings + _UNIFORM))
        values = tl.reshape(_load_chunk(logits, bits, mask_row, chunk, VOCAB, CHUNK), (CHUNK,))
        place = _invert_cdf(_weigh(values, tl.max(values), scale, floor), within)[0]
        tl.store(tokens + row, chunk * CHUNK + place)
