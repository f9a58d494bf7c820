// Multiplies a chunk of a panel with a tile of rows. A group's products are summed in registers, as
// integers where the format allows, and only then scaled. Every tile does the same arithmetic for a row.
#pragma once

#include "quant_inputs.h"

// The first tile unpacks the chunk for the later ones, and so has fewer registers to spare.
#define FIRST_TILE 4
#define PREFETCH_BYTES 768
#define MAX_CHUNK_GROUPS (CHUNK_BYTES / 16)

// Hides a variable's value from the compiler, which would otherwise give each address its own counter.
#define OPAQUE(variable) __asm__("" : "+r"(variable))

typedef struct {
    _Alignas(CACHE_LINE) ints levels[CHUNK_BYTES / 4][2];
    floats scales[MAX_CHUNK_GROUPS][2], minimums[MAX_CHUNK_GROUPS][2];
    bytes table;
    const char *codes, *records;
    size_t stream_size, first_group;
    int groups;
} Chunk;

// With each group, a tile prefetches from STREAMS addresses that are `spacing` apart, then moves on.
typedef struct {
    const char *address;
    size_t spacing, step;
} Prefetch;

INLINE void add_word_products(FormatInfo format, ints sums[2], const ints levels[2], ints inputs) {
    if (operand_bytes(format) == 1)
        add_byte_products(sums, levels, inputs);
    else if (operand_bytes(format) == 2)
        add_short_products(sums, levels, inputs);
    else
        BOTH sums[half] = (ints)multiply_add((floats)levels[half], (floats)inputs, (floats)sums[half]);
}

// Adds one group's products to a row's sums.
INLINE void add_group(FormatInfo format, const ints products[2], const Trailer *trailer,
                      const floats scales[2], const floats minimums[2], floats sums[2]) {
    floats scaled[2], total[2];
    if (operand_bytes(format) == 4) {
        BOTH scaled[half] = (floats)products[half];
    } else if (operand_bytes(format) == 2 || BYTE_DOT) {
        BOTH scaled[half] = to_floats(products[half]) * trailer->scale;
    } else {
        ints joined[2] = {0};
        add_short_products(joined, products, broadcast_word(trailer->multipliers));
        BOTH scaled[half] = to_floats(joined[half]);
    }
    BOTH total[half] = sums[half];
    if (format.has_minimums)
        BOTH total[half] = multiply_add(splat(trailer->negated_total), minimums[half], total[half]);
    BOTH total[half] = multiply_add(scaled[half], scales[half], total[half]);
    BOTH sums[half] = total[half];
}

INLINE void multiply_tile(const int count, const FormatInfo format, const int is_first, Chunk *chunk,
                          const int32_t *rows, floats sums[][2], Prefetch ahead) {
    const int words = format.group * operand_bytes(format) / 4;
    // Unrolled further, wide operands would only take longer to compile.
    const int run = operand_bytes(format) == 1 ? words : 4;
    const int unpacks = is_first || is_stored_unpacked(format);
    // A first tile of one or two rows is the only one.
    const int keeps_levels = is_first && count > 2 && !is_stored_unpacked(format);
    const char *records[TILE], *const matrix_codes = chunk->codes;
    const size_t end = chunk->groups * record_bytes(format), stream_size = chunk->stream_size;
    const bytes table = chunk->table;
    size_t group = chunk->first_group;
    ints(*levels)[2] = chunk->levels;
    floats(*scales)[2] = chunk->scales;
    UNROLLED for (int r = 0; r < count; r++) records[r] = chunk->records + rows[r] * end;
    for (size_t at = 0; at < end;
         at += record_bytes(format), scales++, group++, ahead.address += ahead.step) {
        OPAQUE(at);
        OPAQUE(sums);
        OPAQUE(ahead.address);
        UNROLLED for (size_t line = 0; line < (is_first ? group_bytes(format) / STREAMS : 1);
                      line += CACHE_LINE)
            UNROLLED for (int stream = 0; stream < STREAMS; stream++)
                __builtin_prefetch(ahead.address + stream * ahead.spacing + line);
        const char *codes = matrix_codes + group_offset(format, stream_size, group);
        ints products[TILE][2] = {0};
        ROLLED for (int done = 0; done < words; done += run) {
            UNROLLED for (int word = 0; word < run; word++, levels++) {
                ints pair[2];
                BOTH pair[half] = unpacks ? unpack(format, codes, word, half, table) : (*levels)[half];
                if (keeps_levels) BOTH(*levels)[half] = pair[half];
                UNROLLED for (int r = 0; r < count; r++) {
                    const char *record = records[r] + at;
                    if (level_bias(format) && word == 0)
                        BOTH products[r][half] = broadcast_word(&trailer_of(format, record)->start);
                    add_word_products(format, products[r], pair, broadcast_word(record + 4 * (done + word)));
                }
            }
            codes += group_bytes(format) * run / words;
        }
        UNROLLED for (int r = 0; r < count; r++)
            add_group(format, products[r], trailer_of(format, records[r] + at), *scales,
                      (floats *)((char *)scales + offsetof(Chunk, minimums) - offsetof(Chunk, scales)),
                      sums[r]);
    }
}

#define TILE_OF(size, ...) \
    if (count == size) multiply_tile(size, __VA_ARGS__)

INLINE void multiply_chunk(const FormatInfo format, Chunk *chunk, const int32_t *rows, int total,
                           floats sums[][2]) {
    const size_t share = group_bytes(format) / STREAMS;
    Prefetch weights = {chunk->codes + chunk->first_group * share + PREFETCH_BYTES, chunk->stream_size,
                        share};
    // Later tiles have an even size, so that there are fewer to compile.
    int count = total <= FIRST_TILE ? total : FIRST_TILE - total % 2;
    TILE_OF(1, format, 1, chunk, rows, sums, weights);
    TILE_OF(2, format, 1, chunk, rows, sums, weights);
    TILE_OF(3, format, 1, chunk, rows, sums, weights);
    TILE_OF(4, format, 1, chunk, rows, sums, weights);
    // They fetch the next chunk, so that memory is busy all the while, and then each other's inputs.
    weights.address += chunk->groups * share, weights.step = MIN(share, CACHE_LINE);
    const char *weights_end = weights.address + chunk->groups * share;
    for (int done = count; done < total; done += count, weights.address += chunk->groups * weights.step) {
        count = total - done == 8 ? 4 : MIN(total - done, TILE);
        size_t step = count * record_bytes(format);
        Prefetch inputs = {chunk->records + (rows[done] + count) * chunk->groups * record_bytes(format),
                           step / STREAMS, step};
        Prefetch ahead = weights.address < weights_end ? weights : inputs;
        TILE_OF(2, format, 0, chunk, rows + done, sums + done, ahead);
        TILE_OF(4, format, 0, chunk, rows + done, sums + done, ahead);
        TILE_OF(6, format, 0, chunk, rows + done, sums + done, ahead);
    }
}
