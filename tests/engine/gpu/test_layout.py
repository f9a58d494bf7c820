from collections import Counter
from itertools import count, islice, pairwise
from operator import itemgetter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from formwork.engine.gpu.graphs import token_buckets
from formwork.engine.gpu.layout import PassBuffers, Tile, Tiling
from formwork.engine.models.batch import BlockTables, pack
from formwork.engine.models.layers import StatefulLayers
from formwork.engine.protocols import Segment

CPU = torch.device("cpu")


@given(st.integers(1, 20000))
def test_buckets_reach_the_budget_with_little_padding(most):
    buckets = token_buckets(most)
    assert (buckets[0], buckets[-1]) == (1, most)
    assert all(0 <= high - (low + 1) <= max(7, low // 4) for low, high in pairwise(buckets))
    assert len(buckets) < 50


@given(
    spans=st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 70)), min_size=1, max_size=8),
    tile_tokens=st.sampled_from([1, 9, 16]),
    full_load=st.integers(1, 600),
    padding=st.integers(0, 7),
)
def test_tiles_cover_each_token_once_in_each_of_its_splits(spans, tile_tokens, full_load, padding):
    batch = pack([Segment([1] * new, cached, [0] * 600, []) for cached, new in spans], 16)
    padded = len(batch.tokens) + padding
    buffers = PassBuffers(StatefulLayers(), CPU, padded, 600 * len(spans), Tiling(tile_tokens, full_load))
    buffers.load(batch)

    length, split_keys = buffers.header[:2].tolist()
    tiles = map(Tile._make, buffers.tiles[: length * len(Tile._fields)].view(length, -1).tolist())
    covered = [
        (tile.first_token + n, tile.position + n, tile.split) for tile in tiles for n in range(tile.tokens)
    ]
    assert len(set(covered)) == len(covered)
    starts, splits = buffers.partial_starts[: len(batch.tokens) + 1], Counter(token for token, *_ in covered)
    assert starts.diff().tolist() == [count * (count > 1) for _, count in sorted(splits.items())]
    assert starts[0] == 0 and starts[-1] <= buffers.most_partials(padded)
    assert set(covered) >= {
        (token, position, split)
        for token, position in enumerate(batch.positions.tolist())
        for split in range(position // split_keys + 1)
    }
    assert buffers.slots[0][len(batch.tokens) : padded].tolist() == [-1] * padding


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1, unique_by=itemgetter(0)))
)
def test_kept_block_tables_follow_sequences_that_grow_leave_and_start_again(passes):
    kept, lists, blocks = BlockTables(), {}, count(1)
    for members in passes:
        for name, growth in members:
            if growth == 3 or name not in lists:
                lists[name] = [next(blocks)], [next(blocks)]
            for pool, table in enumerate(lists[name]):
                table += islice(blocks, max(growth - pool, 0))
        segments = [Segment([1], 0, lists[name][0], [], lists[name][1:]) for name, _ in members]
        tables = [table.T.tolist() for table in kept.update(segments)]
        assert [tuple(list(filter(None, pool)) for pool in table) for table in tables] == [
            lists[name] for name, _ in members
        ]


def test_one_long_sequence_is_split_to_fill_the_device():
    buffers = PassBuffers(StatefulLayers(), CPU, 1, 512, Tiling(16, full_load=66))
    buffers.load(pack([Segment([1], 8191, [0] * 512, [0])], 16))
    assert buffers.header[0] == 64


def test_a_long_sequence_is_split_beside_a_full_prompt_chunk_and_widens_no_other_table():
    segments = [Segment([1] * 2000, 0, [0] * 125, []), Segment([1], 131071, [0] * 8192, [0])]
    batch = pack(segments + [Segment([1], 99, [0] * 7, [0])] * 47, 16)
    buffers = PassBuffers(StatefulLayers(), CPU, 2048, 125 + 8192 + 47 * 7, Tiling(16, full_load=66))
    buffers.load(batch)
    assert buffers.partial_starts[:2049].diff().tolist() == [0] * 2000 + [34] + [0] * 47
    first_tokens = buffers.tiles[:: len(Tile._fields)]
    assert first_tokens[:33].tolist() == [2000] * 33


def test_a_pass_too_large_for_the_tables_asks_for_a_smaller_one():
    with pytest.raises(MemoryError):
        PassBuffers(StatefulLayers(), CPU, 8, 4, Tiling(16, 4)).load(
            pack([Segment([1], 0, [0, 1, 2], [])] * 2, 16)
        )
