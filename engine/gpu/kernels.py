"""The Triton kernels of paged attention.

A layer's cache has a row of `WIDTH` elements for each slot: the keys of all KV heads, and then their values.
A cache of bytes is in FP8, as `models/fp8_cache.py` describes. The host cuts a pass into *tiles*: a few
consecutive tokens of one sequence, against one *split* of its context. A tile's rows are its tokens times
the query heads that share a KV head, so they share each read of the cache. The amount of work is read from
device memory, so that a captured launch serves any pass.
"""

# Triton takes a parameter's annotation as an order to the compiler, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from formwork.engine.gpu.layout import Tile

_COLUMNS = tl.constexpr(len(Tile._fields))
_FIRST_TOKEN, _TOKENS, _POSITION, _TABLE, _SPLIT = map(tl.constexpr, range(len(Tile._fields)))
_LOG2_E = tl.constexpr(1.4426950408889634)
_UNSEEN = tl.constexpr(-1e30)
"""The initial best attention score, before any key is seen.

It is finite, so that a difference of two is never NaN.
"""
_FEW_ROWS = tl.constexpr(16)
"""The rows of a small attention tile: the least that the tensor cores take, and enough for most decoding."""


@triton.jit
def store_kv(
    key,
    key_token_stride,
    key_head_stride,
    value,
    value_token_stride,
    value_head_stride,
    slots,
    cache,
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """A kernel that copies one token's keys and values to its KV cache slot. Padding has the slot -1."""
    token = tl.program_id(0)
    slot = tl.load(slots + token).to(tl.int64)
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real_heads = heads < tl.where(slot < 0, 0, KV_HEADS)
    real = real_heads & (dims < DIM)
    keys = tl.load(key + token * key_token_stride + heads * key_head_stride + dims, real, 0.0)
    values = tl.load(value + token * value_token_stride + heads * value_head_stride + dims, real, 0.0)
    row = cache + slot * WIDTH
    if cache.dtype.element_ty == tl.uint8:
        keys, key_scales = _to_fp8(keys)
        values, value_scales = _to_fp8(values)
        scales = (row + 2 * KV_HEADS * DIM).to(tl.pointer_type(tl.float32)) + heads
        tl.store(scales, key_scales, mask=real_heads)
        tl.store(scales + KV_HEADS, value_scales, mask=real_heads)
    tl.store(row + heads * DIM + dims, keys, mask=real)
    tl.store(row + (KV_HEADS + heads) * DIM + dims, values, mask=real)


@triton.jit
def _to_fp8(rows):
    """Quantizes each row to FP8 codes and a scale.

    It rounds by hand, since cards before sm_89 can't convert.
    """
    rows = rows.to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(rows), 1, keep_dims=True), 1e-20) / 448.0
    sizes = tl.abs(rows) / scales
    bits = sizes.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (sizes + 16384.0).to(tl.int32, bitcast=True) & 15  # That sum's last bit counts 2**-9.
    signs = rows.to(tl.int32, bitcast=True) >> 24 & 128
    return (tl.where(sizes < 0.015625, subnormal, normal) | signs).to(tl.uint8), scales


@triton.jit
def _from_fp8(codes, HAS_FP8: tl.constexpr):
    """Converts FP8 codes to float16.

    Without the card's instruction, the values come out 256 times too small.
    """
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        values = bits.to(tl.int16).to(tl.float16, bitcast=True)
    return values


@triton.jit
def attend_tiles(
    query,
    query_token_stride,
    query_head_stride,
    cache,
    header,
    tiles,
    tables,
    partial_starts,
    output,
    partial,
    log_weights,
    sinks,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    POOL: tl.constexpr,
    POOLS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    WIDE_STAGES: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """The paged attention kernel, for one KV head and some tiles of `_FEW_ROWS` or `ROWS` rows.

    A context that is not split goes straight to `output`. Otherwise each split leaves its result in
    `partial`, and the log of its softmax denominator in `log_weights`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, split_keys = tl.program_id(0), tl.load(header + 1)
    # Addresses hoisted out of this loop would hold registers that the inner one needs.
    for index in tl.range(tl.program_id(1), tl.load(header), tl.num_programs(1), disable_licm=True):
        tile = tiles + index * _COLUMNS
        count, position, split = tl.load(tile + _TOKENS), tl.load(tile + _POSITION), tl.load(tile + _SPLIT)
        first_token, table = tl.load(tile + _FIRST_TOKEN), tables + tl.load(tile + _TABLE) + POOL
        start = split * split_keys
        end = tl.minimum(start + split_keys, position + count)
        if WINDOW is not None:
            start = tl.maximum(start, position - WINDOW + 1)
        for is_wide in tl.static_range(1 if GROUP > _FEW_ROWS else 0, 2):
            if (count * GROUP > _FEW_ROWS).to(tl.int32) == is_wide:
                rows, dims = tl.arange(0, ROWS if is_wide else _FEW_ROWS), tl.arange(0, PADDED_DIM)[None, :]
                tokens, heads = first_token + rows // GROUP, kv_head * GROUP + rows % GROUP
                real = rows < count * GROUP
                entries = real[:, None] & (dims < DIM)
                sources = query + (tokens * query_token_stride + heads * query_head_stride)[:, None] + dims
                result, best, total = _attend(
                    tl.load(sources, entries, 0.0),
                    position + rows // GROUP,
                    cache,
                    table,
                    start,
                    end,
                    scale,
                    KV_HEADS,
                    DIM,
                    WIDTH,
                    BLOCK_SIZE,
                    POOLS,
                    WINDOW,
                    SOFTCAP,
                    HAS_FP8,
                    KEYS,
                    WIDE_STAGES if is_wide else STAGES,
                )
                if position + count <= split_keys:
                    if sinks is not None:
                        total += tl.exp2(tl.load(sinks + heads).to(tl.float32) * _LOG2_E - best)
                    targets = output + (tokens * HEADS + heads)[:, None] * DIM + dims
                    tl.store(targets, result / total[:, None], mask=entries)
                else:
                    total = tl.maximum(total, 1e-30)  # A window can hide a whole split from a token.
                    places = (tl.load(partial_starts + tokens, real, 0) + split) * HEADS + heads
                    tl.store(partial + places[:, None] * DIM + dims, result / total[:, None], mask=entries)
                    tl.store(log_weights + places, best + tl.log2(total), mask=real)


@triton.jit
def _attend(
    queries,
    positions,
    cache,
    table,
    start,
    end,
    scale,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    POOLS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Attends to the keys from `start` to `end` by online softmax. Gives values, best score and weight."""
    IN_FP8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    UNIT: tl.constexpr = 1.0 if HAS_FP8 else 256.0
    kv_head, dims = tl.program_id(0), tl.arange(0, queries.shape[1])[None, :]
    if IN_FP8 and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # FP8 becomes float16 in one instruction, and bfloat16 in three.
    best = tl.full(positions.shape, _UNSEEN, tl.float32)
    total = tl.zeros(positions.shape, tl.float32)
    result = tl.zeros(queries.shape, tl.float32)
    for first in tl.range(start, end, KEYS, num_stages=STAGES):
        keys = first + tl.arange(0, KEYS)
        blocks = tl.load(table + keys // BLOCK_SIZE * POOLS, mask=keys < end, other=0)
        rows = cache + (blocks.to(tl.int64) * BLOCK_SIZE + keys % BLOCK_SIZE) * WIDTH
        entries = rows[:, None] + (kv_head * DIM + dims)
        # Slots past the end may hold anything, and even a weight of zero would keep a NaN.
        stored = (keys[:, None] < end) & (dims < DIM)
        key = tl.load(entries, mask=stored, other=0)
        value = tl.load(entries + KV_HEADS * DIM, mask=stored, other=0)
        if IN_FP8:
            key, value = (
                _from_fp8(key, HAS_FP8).to(queries.dtype),
                _from_fp8(value, HAS_FP8).to(queries.dtype),
            )
            scales = (rows + 2 * KV_HEADS * DIM).to(tl.pointer_type(tl.float32)) + kv_head
            key_scales = tl.load(scales, keys < end, 0.0) * (UNIT * scale)
            scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * key_scales[None, :]
        else:
            scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        visible = keys[None, :] <= tl.minimum(positions, end - 1)[:, None]
        if WINDOW is not None:
            visible &= keys[None, :] > positions[:, None] - WINDOW
        scores = tl.where(visible, scores * _LOG2_E, -float("inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        best = new_best
        total = total * decay + tl.sum(weights, 1)
        if IN_FP8:  # Times 256, a scale is about as large as its values, so float16 holds the product.
            weights *= tl.load(scales + KV_HEADS, keys < end, 0.0)[None, :] * 256.0
        result = tl.dot(weights.to(value.dtype), value, result * decay[:, None], input_precision="ieee")
    if IN_FP8:
        result *= UNIT / 256.0
    return result, best, total


@triton.jit
def merge_splits(
    partial_starts,
    slots,
    output,
    partial,
    log_weights,
    sinks,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MERGED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """Merges the partial attention results of one token's splits, for some of its heads.

    Padding gets zeros.
    """
    token = tl.program_id(0)
    first, end = tl.load(partial_starts + token), tl.load(partial_starts + token + 1)
    if (first == end) & (tl.load(slots + token) >= 0):
        return
    heads = tl.program_id(1) * MERGED_HEADS + tl.arange(0, MERGED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real = (heads < HEADS) & (dims < DIM)
    best = tl.full((MERGED_HEADS, 1), _UNSEEN, tl.float32)
    total = tl.zeros((MERGED_HEADS, 1), tl.float32)
    result = tl.zeros((MERGED_HEADS, PADDED_DIM), tl.float32)
    if sinks is not None:  # Like a split with one key, whose value is zero.
        best = tl.load(sinks + heads, mask=heads < HEADS, other=0.0).to(tl.float32) * _LOG2_E
        total += 1.0
    for split in tl.range(first, end, num_stages=4):
        places = split * HEADS + heads
        log_weight = tl.load(log_weights + places, mask=heads < HEADS, other=0.0)
        new_best = tl.maximum(best, log_weight)
        weight, decay = tl.exp2(log_weight - new_best), tl.exp2(best - new_best)
        best = new_best
        total = total * decay + weight
        result = result * decay + weight * tl.load(partial + places * DIM + dims, mask=real, other=0.0)
    tl.store(output + (token * HEADS + heads) * DIM + dims, result / tl.maximum(total, 1e-30), mask=real)
