"""The Triton kernels of paged attention.

A layer's cache has shape (slots, 2, KV heads, head size), with keys before values. The host cuts a
pass into *tiles*: a few consecutive tokens of one sequence, against one *split* of its context. A
tile's rows are its tokens times the query heads that share a KV head, so they share each read of the
cache. The amount of work is read from device memory, so that a captured launch serves any pass.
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
"""The best score before any key is seen. It is finite, so that a difference of two is never NaN."""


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
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """Copy one token's keys and values to its slot. Padding has the slot -1."""
    token = tl.program_id(0)
    slot = tl.load(slots + token).to(tl.int64)
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real = (heads < tl.where(slot < 0, 0, KV_HEADS)) & (dims < DIM)
    keys = tl.load(key + token * key_token_stride + heads * key_head_stride + dims, mask=real)
    values = tl.load(value + token * value_token_stride + heads * value_head_stride + dims, mask=real)
    entry = cache + (slot * 2 * KV_HEADS + heads) * DIM + dims
    tl.store(entry, keys, mask=real)
    tl.store(entry + KV_HEADS * DIM, values, mask=real)


@triton.jit
def attend_tiles(
    query,
    query_token_stride,
    query_head_stride,
    cache,
    header,
    tiles,
    tables,
    partial,
    log_weights,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    POOL: tl.constexpr,
    POOLS: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    """Attend with an online softmax, for one KV head and a share of the tiles.

    Each split leaves its result in `partial`, and the log of its softmax denominator in `log_weights`.
    """
    tile_count, split_keys, max_splits = tl.load(header), tl.load(header + 1), tl.load(header + 2)
    kv_head = tl.program_id(1)
    offsets = tl.arange(0, ROWS) // (HEADS // KV_HEADS)
    heads = kv_head * (HEADS // KV_HEADS) + tl.arange(0, ROWS) % (HEADS // KV_HEADS)
    dims = tl.arange(0, PADDED_DIM)[None, :]

    # Addresses hoisted out of this loop would hold registers that the inner one needs.
    for index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), disable_licm=True):
        tile = tiles + index * _COLUMNS
        count, position, split = tl.load(tile + _TOKENS), tl.load(tile + _POSITION), tl.load(tile + _SPLIT)
        table = tables + tl.load(tile + _TABLE) + POOL
        tokens = tl.load(tile + _FIRST_TOKEN) + offsets
        positions = position + offsets
        real = offsets < count
        places = tokens * query_token_stride + heads * query_head_stride
        queries = tl.load(query + places[:, None] + dims, mask=real[:, None] & (dims < DIM), other=0.0)

        start = split * split_keys
        end = tl.minimum(start + split_keys, position + count)
        if WINDOW is not None:
            start = tl.maximum(start, position - WINDOW + 1)
        best = tl.full((ROWS,), _UNSEEN, tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        result = tl.zeros((ROWS, PADDED_DIM), tl.float32)
        for first in range(start, end, KEYS):
            keys = first + tl.arange(0, KEYS)
            blocks = tl.load(table + keys // BLOCK_SIZE * POOLS, mask=keys < end, other=0)
            slots = blocks.to(tl.int64) * BLOCK_SIZE + keys % BLOCK_SIZE
            entries = cache + (slots[:, None] * 2 * KV_HEADS + kv_head) * DIM + dims
            # Slots past the end may hold anything, and even a weight of zero would keep a NaN.
            stored = (keys[:, None] < end) & (dims < DIM)
            key = tl.load(entries, mask=stored, other=0.0)
            value = tl.load(entries + KV_HEADS * DIM, mask=stored, other=0.0)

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
            result = tl.dot(weights.to(value.dtype), value, result * decay[:, None], input_precision="ieee")

        total = tl.maximum(total, 1e-30)  # A window can hide a whole split from a token.
        places = (tokens * HEADS + heads) * max_splits + split
        tl.store(
            partial + places[:, None] * DIM + dims, result / total[:, None], mask=real[:, None] & (dims < DIM)
        )
        tl.store(log_weights + places, best + tl.log2(total), mask=real)


@triton.jit
def merge_splits(
    header,
    positions,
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
    """Join the splits of one token, for some of its heads. Padding gets zeros."""
    token = tl.program_id(0)
    split_keys, max_splits = tl.load(header + 1), tl.load(header + 2)
    splits = tl.where(tl.load(slots + token) < 0, 0, tl.load(positions + token) // split_keys + 1)
    heads = tl.program_id(1) * MERGED_HEADS + tl.arange(0, MERGED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    real = (heads < HEADS) & (dims < DIM)
    best = tl.full((MERGED_HEADS, 1), _UNSEEN, tl.float32)
    total = tl.zeros((MERGED_HEADS, 1), tl.float32)
    result = tl.zeros((MERGED_HEADS, PADDED_DIM), tl.float32)
    if sinks is not None:  # Like a split with one key, whose value is zero.
        best = tl.load(sinks + heads, mask=heads < HEADS, other=0.0).to(tl.float32) * _LOG2_E
        total += 1.0
    for split in tl.range(splits, num_stages=4):
        places = (token * HEADS + heads) * max_splits + split
        log_weight = tl.load(log_weights + places, mask=heads < HEADS, other=0.0)
        new_best = tl.maximum(best, log_weight)
        weight, decay = tl.exp2(log_weight - new_best), tl.exp2(best - new_best)
        best = new_best
        total = total * decay + weight
        result = result * decay + weight * tl.load(partial + places * DIM + dims, mask=real, other=0.0)
    tl.store(output + (token * HEADS + heads) * DIM + dims, result / tl.maximum(total, 1e-30), mask=real)
