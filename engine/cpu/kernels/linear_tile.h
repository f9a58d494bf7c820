// Multiplies a chunk of a panel with a tile of rows. A group's products are summed in registers, as
// integers where the format allows, and only then scaled. Every tile does the same arithmetic for a row.
#pragma once

#include "quant_inputs.h"

// The first tile unpacks the chunk for the later ones, and so has fewer registers to spare.
#define FIRST_TILE 4
#define PREFETCH_BYTES 768
#define FETCHING_TILES 4
#define MAX_CHUNK_GROUPS (CHUNK_BYTES / 16)

// Hides a variable's value from the compiler, which would otherwise give each address its own counter.
#define OPAQUE(variable) __asm__("" : "+r"(variable))

typedef struct {
    _Alignas(CACHE_LINE) ints levels[CHUNK_BYTES / 4][2];
    floats factors[2 * MAX_CHUNK_GROUPS][2];  // The groups' scales, then their minimums.
    bytes table;
    const char *codes, *records;
    size_t stream_size, first_group;
    int groups;
} Chunk;

// With each run, a tile prefetches from STREAMS addresses that are `spacing` apart, then moves on.
typedef struct {
    const char *address;
    size_t spacing, step;
} Prefetch;

// A group is multiplied in runs of up to 8 words. Longer runs would only take longer to compile.
INLINE int group_runs(FormatInfo format) { return operand_bytes(format); }

// A run's stored bytes, shared out among the streams.
INLINE size_t run_share(FormatInfo format) { return group_bytes(format) / group_runs(format) / STREAMS; }

INLINE void add_word_products(FormatInfo format, ints sums[2], const ints levels[2], const void *word) {
    if (operand_bytes(format) == 1)
        add_byte_products(sums, levels, word_at(word));
    else if (operand_bytes(format) == 2)
        add_pair_products(sums, levels[0], levels[1], word_at(word));
    else
        add_products((floats *)sums, (floats)levels[0], (floats)levels[1], *(const float *)word);
}

// Adds one group's products to a row's sums.
INLINE void add_group(FormatInfo format, const ints products[2], const Trailer *trailer,
                      const floats scales[2], const floats minimums[2], floats sums[2]) {
    floats scaled[2], total[2];
    if (operand_bytes(format) == 1)
        BOTH scaled[half] = scale_byte_sums(products[half], word_at(&trailer->scale));
    else if (operand_bytes(format) == 2)
        BOTH scaled[half] = to_floats(products[half]) * trailer->scale;
    else
        BOTH scaled[half] = (floats)products[half];
    BOTH total[half] = sums[half];
    if (format.has_minimums)
        BOTH total[half] = multiply_add(splat(trailer->negated_total), minimums[half], total[half]);
    BOTH total[half] = multiply_add(scaled[half], scales[half], total[half]);
    BOTH sums[half] = total[half];
}

INLINE void multiply_tile(const int count, const FormatInfo format, const int is_first, Chunk *chunk,
                          const int32_t *rows, floats sums[][2], Prefetch ahead) {
    const int words = format.group * operand_bytes(format) / 4;
    const int run = words / group_runs(format);
    const size_t prefetched = is_first ? run_share(format) : 1;
    const int unpacks = is_first || is_stored_unpacked(format);
    // A first tile of one or two rows is the only one.
    const int keeps_levels = is_first && count > 2 && !is_stored_unpacked(format);
    const char *records[TILE], *const matrix_codes = chunk->codes;
    const size_t row_bytes = chunk->groups * record_bytes(format), stream_size = chunk->stream_size;
    const size_t end = chunk->first_group + chunk->groups;
    const bytes table = chunk->table;
    ints(*levels)[2] = chunk->levels;
    floats(*scales)[2] = chunk->factors;
    ints products[TILE][2] = {0};
    UNROLLED for (int r = 0; r < count; r++) records[r] = chunk->records + rows[r] * row_bytes;
    for (size_t group = chunk->first_group; group < end; group++, scales++) {
        OPAQUE(sums);
        const char *codes = matrix_codes + group_offset(format, stream_size, group);
        if (!is_scaled_by_chunk(format))
            UNROLLED for (int r = 0; r < count; r++)
                BOTH products[r][half] =
                    (ints){0} + (level_bias(format) ? trailer_of(format, records[r])->start : 0);
        ROLLED for (int done = 0; done < words;
                    done += run, codes += group_bytes(format) / group_runs(format)) {
            UNROLLED for (size_t line = 0; line < prefetched; line += CACHE_LINE)
                UNROLLED for (int stream = 0; stream < STREAMS; stream++)
                    __builtin_prefetch(ahead.address + stream * ahead.spacing + line);
            ahead.address += ahead.step;
            OPAQUE(ahead.address);
            UNROLLED for (int word = 0; word < run; word++, levels++) {
                ints pair[2];
                BOTH pair[half] = unpacks ? unpack(format, codes, word, half, table) : (*levels)[half];
                if (keeps_levels) BOTH(*levels)[half] = pair[half];
                UNROLLED for (int r = 0; r < count; r++)
                    if (word == 0 && operand_bytes(format) == 1 && !level_bias(format))
                        set_byte_products(products[r], pair, word_at(records[r]));
                    else
                        add_word_products(format, products[r], pair, records[r] + 4 * word);
            }
            if (run < words)
                UNROLLED for (int r = 0; r < count; r++) records[r] += 4 * run;
        }
        UNROLLED for (int r = 0; r < count; r++) {
            if (run < words) records[r] -= 4 * words;
            if (!is_scaled_by_chunk(format))
                add_group(format, products[r], trailer_of(format, records[r]), *scales,
                          scales[MAX_CHUNK_GROUPS], sums[r]);
            records[r] += record_bytes(format);
            OPAQUE(records[r]);
        }
    }
    if (is_scaled_by_chunk(format))
        UNROLLED for (int r = 0; r < count; r++)
            add_group(format, products[r], trailer_of(format, records[r] - row_bytes), chunk->factors[0],
                      NULL, sums[r]);
}

#define TILE_OF(size, ...) \
    if (count == size) multiply_tile(size, __VA_ARGS__)

INLINE void multiply_chunk(const FormatInfo format, Chunk *chunk, const int32_t *rows, int total,
                           floats sums[][2]) {
    // Later tiles have an even size, so that there are fewer to compile.
    int count = total <= FIRST_TILE ? total : FIRST_TILE - total % 2;
    // The first few tiles each fetch their share of the next chunk, so that memory is busy all the while.
    // The rest fetch the next tile's inputs.
    int fetching = MIN(1 + (total - count + TILE - 1) / TILE, FETCHING_TILES);
    size_t runs = chunk->groups * group_runs(format);
    Prefetch ahead = {chunk->codes + chunk->first_group * group_bytes(format) / STREAMS, chunk->stream_size,
                      (run_share(format) + fetching - 1) / fetching};
    ahead.address += fetching == 1 ? PREFETCH_BYTES : runs * run_share(format);
    TILE_OF(1, format, 1, chunk, rows, sums, ahead);
    TILE_OF(2, format, 1, chunk, rows, sums, ahead);
    TILE_OF(3, format, 1, chunk, rows, sums, ahead);
    TILE_OF(4, format, 1, chunk, rows, sums, ahead);
    for (int done = count, tile = 1; done < total; done += count, tile++) {
        count = total - done == 8 ? 4 : MIN(total - done, TILE);
        ahead.address += runs * ahead.step;
        if (tile >= fetching) {
            ahead.address = chunk->records + (rows[done] + count) * chunk->groups * record_bytes(format);
            ahead.step = count * record_bytes(format) / group_runs(format),
            ahead.spacing = ahead.step / STREAMS;
        }
        TILE_OF(2, format, 0, chunk, rows + done, sums + done, ahead);
        TILE_OF(4, format, 0, chunk, rows + done, sums + done, ahead);
        TILE_OF(6, format, 0, chunk, rows + done, sums + done, ahead);
    }
}
