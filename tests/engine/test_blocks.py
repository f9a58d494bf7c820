from hypothesis import given
from hypothesis import strategies as st

from formwork.engine.cache.blocks import BlockPool, BlockTable


def filled(pool, tokens, salt=""):
    table = BlockTable(salt)
    hit = pool.adopt_prefix(table, tokens)
    assert pool.grow(table, len(tokens))
    pool.share(table, tokens, len(tokens))
    return table, hit


def test_a_prefix_is_found_in_whole_blocks_and_only_under_its_salt():
    pool = BlockPool(16, 2)
    first, _ = filled(pool, [1, 2, 3, 4, 5])
    second, hit = filled(pool, [1, 2, 3, 4, 5, 6])
    assert hit == 4
    assert second.blocks[:2] == first.blocks[:2]
    assert filled(pool, [9, 9, 3, 4])[1] == 0
    assert filled(pool, [1, 2, 3, 4], salt="other")[1] == 0


def test_a_prefix_is_evicted_from_its_end():
    pool = BlockPool(3, 2)
    pool.release(filled(pool, [1, 2, 3, 4, 5, 6])[0])
    assert pool.usage == 0
    pool.release(filled(pool, [7])[0])
    assert filled(pool, [1, 2, 3, 4, 5, 6])[1] == 4


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9) | st.integers(0, 5), max_size=40))
def test_an_adopted_block_always_holds_the_prefix_it_was_found_by(actions):
    pool, tables, contents = BlockPool(8, 2), [], {}
    for action in actions:
        if isinstance(action, int):
            if tables:
                pool.release(tables.pop(action % len(tables)))
        else:
            table = BlockTable("")
            shared = pool.adopt_prefix(table, action) // 2
            assert [contents[block] for block in table.blocks] == [action[: 2 * n + 2] for n in range(shared)]
            if pool.grow(table, len(action)):
                contents |= {block: action[: 2 * n + 2] for n, block in enumerate(table.blocks)}
                pool.share(table, action, len(action))
                tables.append(table)
            else:
                pool.release(table)
        pool.check_integrity(tables)
