// Splits a chunk's rows into tiles, and shares out the prefetching among them.
#pragma once

#include "linear_tile.h"

#define PREFETCH_BYTES 4096  // Of all streams together, beyond what is about to be read.
#define FETCHING_TILES 8

typedef struct {
    Role role;
    int count;
} Tile;

// `next_tile` chooses among few kinds of tile, since each takes time to compile for each format.
#if LANES == 16
// The rows of most tiles.
INLINE int tile_rows(FormatInfo format) { return is_scaled_by_chunk(format) ? MAX_TILE : TILE; }

// A pass that checks a draft often has 7 or 8 rows. The commonest formats take them in one tile.
INLINE int lone_rows(FormatInfo format) {
    return is_scaled_by_chunk(format) || has_raised_levels(format) || format.bits == 6 ? 8 : TILE;
}

#define TILES(X)                                                                        \
    X(UNPACKS, 1) X(UNPACKS, 2) X(UNPACKS, 3) X(UNPACKS, 4) X(UNPACKS, 5) X(UNPACKS, 6) \
    if (lone_rows(format) == 8) { X(UNPACKS, 7) X(UNPACKS, 8) }                         \
    if (!is_stored_unpacked(format)) { X(KEEPS, 4) }                                    \
    X(REUSES, tile_rows(format))

INLINE Tile next_tile(FormatInfo format, const Chunk *chunk, int done, int total) {
    const int most = MIN(tile_rows(format), lone_rows(format));
    // Keeping the levels takes stores, which only several tiles repay.
    const int is_cheap = has_raised_levels(format) || is_stored_unpacked(format);
    int left = total - done;
    if (is_scaled_by_chunk(format)) {
        // The odd rows go first.
        if (chunk->is_regular && total > 2 * most && !(left %= MAX_TILE)) return (Tile){REUSES, MAX_TILE};
    } else if (total > (is_cheap ? 4 : 2) * TILE) {
        if (!done && !is_stored_unpacked(format)) return (Tile){KEEPS, 4};
        if (done && left >= TILE) return (Tile){REUSES, TILE};
    }
    return (Tile){UNPACKS, left <= lone_rows(format) ? left : MIN(left / 2, most)};
}
#else
INLINE int tile_rows(FormatInfo format) { return TILE; }

#define TILES(X) X(UNPACKS, 1) X(UNPACKS, 2) X(KEEPS, 3) X(KEEPS, 4) X(REUSES, 2) X(REUSES, 4) X(REUSES, 6)

// Unpacking takes registers, so the first tile is the smaller.
INLINE Tile next_tile(FormatInfo format, const Chunk *chunk, int done, int total) {
    if (done) return (Tile){REUSES, total - done == 8 ? 4 : MIN(total - done, TILE)};
    return total <= 2 ? (Tile){UNPACKS, total} : (Tile){KEEPS, 4 - total % 2};
}
#endif

INLINE void multiply_chunk(const FormatInfo format, Chunk *chunk, const int32_t *rows, int total,
                           floats sums[][2]) {
    const size_t row_bytes = chunk->groups * record_bytes(format);
    // The first few tiles each fetch their share of the next chunk, so that memory is busy all the while.
    // The rest fetch the next tile's inputs.
    const uint32_t first = next_tile(format, chunk, 0, total).count, most = tile_rows(format);
    const uint32_t fetching = MIN(1 + (total - first + most - 1) / most, FETCHING_TILES);
    // The pace of a tile that fetched it all, with one turn for each run.
    const uint32_t whole = run_bytes(format) / TURN_LINES;
    uint32_t share = whole / fetching;
    if (next_tile(format, chunk, first, total).role == REUSES)
        share = MIN(share, CACHE_LINE * run_turns(format, REUSES));
    // A stream's next group is read at once, so it must have arrived whole.
    size_t lead = MAX(group_bytes(format), fetching > 1 ? chunk->groups * group_bytes(format) / STREAMS : 0);
    lead += (chunk->first_group * group_bytes(format) + PREFETCH_BYTES) / STREAMS;
    Prefetch ahead = {chunk->codes + lead, chunk->stream_size, whole - share * (fetching - 1)};
    for (int done = 0, index = 0; done < total; index++) {
        Tile tile = next_tile(format, chunk, done, total);
        if (index >= fetching)
            ahead = (Prefetch){chunk->records + (rows[done] + most) * row_bytes, most * row_bytes / STREAMS,
                               most * record_bytes(format) / group_runs(format) / TURN_LINES};
#define TRY(its_role, size)                          \
    if (tile.role == its_role && tile.count == size) \
        multiply_tile(size, format, its_role, chunk, rows + done, sums + done, ahead);
        TILES(TRY)
        ahead.address += chunk->groups * group_runs(format) * ahead.pace * TURN_LINES / STREAMS;
        ahead.pace = share;
        done += tile.count;
    }
}
