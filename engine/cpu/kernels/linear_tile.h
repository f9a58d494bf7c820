// Multiplies a chunk of a panel with a tile of rows. A group's products are summed in registers, as
// integers where the format allows, and only then scaled. Every tile does the same arithmetic for a row.
#pragma once

#include "prefetch.h"
#include "quant_inputs.h"

#define MAX_TILE 12  // The rows whose products would fill the registers of AVX-512.
#define MAX_CHUNK_GROUPS (CHUNK_BYTES / 16)

typedef struct {
    _Alignas(CACHE_LINE) ints levels[CHUNK_BYTES / 4][2];
    floats factors[2 * MAX_CHUNK_GROUPS][2];  // The groups' scales, then their minimums.
    bytes table;
    const char *codes, *records;
    size_t stream_size, first_group;
    int groups;
    int is_regular;  // It has the full length, and the rows are consecutive.
} Chunk;

// Where a tile gets its levels: it unpacks them, and may keep them in the chunk, where others reuse them.
typedef enum { UNPACKS, KEEPS, REUSES } Role;

// AVX-512 runs short of loads and stores before it runs short of arithmetic. So the registers that a tile's
// products leave free hold the scaled sums of this many of its rows.
INLINE int held_rows(FormatInfo format, int count) {
    return LANES == 16 && !is_scaled_by_chunk(format) ? MIN(count, MAX_TILE - count) : 0;
}

// A group is multiplied in runs of up to 8 words. Longer runs would only take longer to compile.
INLINE int group_runs(FormatInfo format) { return operand_bytes(format); }

INLINE size_t run_bytes(FormatInfo format) { return group_bytes(format) / group_runs(format); }

// How often a run prefetches. A tile that unpacks may be the only one, and must then keep up with its reads.
INLINE int run_turns(FormatInfo format, Role role) {
    if (role == REUSES) return LANES == 16 && is_scaled_by_chunk(format) ? 2 : 1;
    return (run_bytes(format) + TURN_BYTES - 1) / TURN_BYTES;
}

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
    if (format.has_minimums) BOTH add_product(total + half, splat(trailer->negated_total), minimums[half]);
    BOTH add_product(total + half, scaled[half], scales[half]);
    BOTH sums[half] = total[half];
}

INLINE void multiply_tile(const int count, const FormatInfo format, const Role role, Chunk *chunk,
                          const int32_t *rows, floats sums[][2], Prefetch ahead) {
    const int words = format.group * operand_bytes(format) / 4;
    const int run = words / group_runs(format), turns = run_turns(format, role);
    const int unpacks = role != REUSES || is_stored_unpacked(format), holds = held_rows(format, count);
    const char *records[MAX_TILE], *const matrix_codes = chunk->codes;
    const size_t row_bytes = chunk->groups * record_bytes(format), stream_size = chunk->stream_size;
    const size_t full_row_bytes = chunk_inputs(format) / format.group * record_bytes(format);
    const bytes table = chunk->table;
    ints(*levels)[2] = chunk->levels;
    floats(*factors)[2] = chunk->factors, (*const end)[2] = factors + chunk->groups;
    ints products[MAX_TILE][2] = {0};
    floats held[MAX_TILE][2];
    const char *last_turn = ahead.address + (STREAMS - TURN_LINES) * ahead.spacing;
    ahead.pace = (ahead.pace + turns - 1) / turns;
    UNROLLED for (int r = 0; r < count; r++) records[r] = chunk->records + rows[r] * row_bytes;
    UNROLLED for (int r = 0; r < holds; r++) BOTH held[r][half] = sums[r][half];
    for (size_t group = chunk->first_group; factors < end; group++, factors++) {
        if (holds < count) OPAQUE(sums);
        const char *codes = matrix_codes + group_offset(format, stream_size, group);
        // The largest tile has no registers for its rows' addresses, so it is for regular chunks alone.
        if (count == MAX_TILE)
            UNROLLED for (int r = 1; r < count; r++) records[r] = records[r - 1] + full_row_bytes;
        if (!is_scaled_by_chunk(format))
            UNROLLED for (int r = 0; r < count; r++)
                BOTH products[r][half] =
                    (ints){0} + (level_bias(format) ? trailer_of(format, records[r])->start : 0);
        ROLLED for (int done = 0; done < words; done += run, codes += run_bytes(format)) {
            UNROLLED for (int word = 0; word < run; word++, levels++) {
                if (word * turns % run < turns) prefetch_turn(&ahead, last_turn);
                ints pair[2];
                BOTH pair[half] = unpacks ? unpack(format, codes, word, half, table) : (*levels)[half];
                if (role == KEEPS && !is_stored_unpacked(format)) BOTH(*levels)[half] = pair[half];
                UNROLLED for (int r = 0; r < count; r++)
                    if (word == 0 && operand_bytes(format) == 1 && !level_bias(format))
                        set_byte_products(products[r], pair, word_at(records[r]));
                    else
                        add_word_products(format, products[r], pair, records[r] + 4 * word);
            }
            if (run < words)
                UNROLLED for (int r = 0; r < count; r++) records[r] += 4 * run;
        }
        floats scales[2];
        if (!is_scaled_by_chunk(format)) BOTH scales[half] = (*factors)[half] * level_unit(format, half);
        UNROLLED for (int r = 0; r < count; r++) {
            if (run < words) records[r] -= 4 * words;
            if (!is_scaled_by_chunk(format))
                add_group(format, products[r], trailer_of(format, records[r]), scales,
                          factors[MAX_CHUNK_GROUPS], r < holds ? held[r] : sums[r]);
            records[r] += record_bytes(format);
            if (!r || count < MAX_TILE) OPAQUE(records[r]);
        }
    }
    UNROLLED for (int r = 0; r < holds; r++) BOTH sums[r][half] = held[r][half];
    if (is_scaled_by_chunk(format))
        UNROLLED for (int r = 0; r < count; r++)
            add_group(format, products[r], trailer_of(format, records[r] - row_bytes), chunk->factors[0],
                      NULL, sums[r]);
}
