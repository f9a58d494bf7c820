// The packed formats: how codes and scales lie in memory, and how they are unpacked.
//
// A panel is PANEL outputs, and is stored front to back along the inputs. Unpacked, it is a series of
// vectors: for each word of inputs, one for its left LANES outputs and one for its right. Codes under
// 8 bits are split into planes of 4, 2 and 1 bits, and a stored vector holds one plane of several
// unpacked vectors, so that unpacking takes only shifts and masks.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "linear_api.h"
#include "simd_integer.h"

// Every matrix has a multiple of this many inputs.
#define GRAIN 32
#define VECTOR_BYTES (4 * LANES)

// Name, bits, group, center, has minimums, level bits, is table.
#define FORMATS(X)                           \
    X(UINT2, 2, 16, 0, 1, 4, 0)              \
    X(UINT3, 3, 16, 0, 1, 4, 0)              \
    X(UINT4, 4, 32, 0, 1, 4, 0)              \
    X(UINT5, 5, 32, 16, 1, 5, 0)             \
    X(UINT6, 6, 16, 32, 0, 6, 0)             \
    X(UINT8, 8, 32, 128, 0, 8, 0)            \
    X(UINT8_ASYMMETRIC, 8, 32, 128, 1, 8, 0) \
    X(SMALL_TABLE, 4, 32, 0, 0, 5, 1)        \
    X(SHORT_TABLE, 4, 16, 0, 0, 5, 1)        \
    X(WIDE_TABLE, 4, 32, 0, 0, 8, 1)         \
    X(INT16, 16, 32, 0, 0, 16, 0)            \
    X(FLOAT8, 8, 32, 0, 0, 32, 0)            \
    X(FLOAT32, 32, 32, 0, 0, 32, 0)

#define FORMAT_INFO(name, ...) [name] = {__VA_ARGS__},
static const FormatInfo formats[] = {FORMATS(FORMAT_INFO)};

// The size of a level, and of an input, as they are multiplied: int8, int16 or float. Without BYTE_DOT,
// products of full bytes would saturate.
INLINE int operand_bytes(FormatInfo format) {
    return format.level_bits == 8 && !BYTE_DOT ? 2 : MAX(1, format.level_bits / 8);
}

// What is added to a centered level to make it unsigned. A group's sum starts at -bias times the sum of
// its inputs, which takes that out again. An int16 sum may wrap on the way, but ends in range: it has
// 16 products of a level within 16, or 8 of a level within 32, and an input within 127.
INLINE int level_bias(FormatInfo format) {
    if (format.level_bits == 8) return BYTE_DOT && UNSIGNED_WEIGHTS ? 128 : 0;
    return format.level_bits == 5 ? 16 : format.level_bits == 6 ? 32 : 0;
}

// Whether stored bytes are sign-extended to int16. A word's bytes are then its inputs 0, 2, 1 and 3.
INLINE int is_extended(FormatInfo format) { return format.level_bits == 8 && operand_bytes(format) == 2; }

INLINE int is_stored_unpacked(FormatInfo format) { return format.bits == 8 * operand_bytes(format); }

// Whether the right half's levels stay in the high bits of their bytes, which saves a shift.
INLINE int has_raised_levels(FormatInfo format) {
    return BYTE_DOT && UNSIGNED_WEIGHTS && format.bits == 4 && format.level_bits == 4;
}

// The factor that turns a half's unpacked bytes into its levels.
INLINE float level_unit(FormatInfo format, int half) {
    return half && has_raised_levels(format) ? 1.0f / 16 : 1;
}

// Whether weights and inputs have one scale for a whole chunk. 16 bits are precise enough for that, and
// scaling each group would take an eighth of the time.
INLINE int is_scaled_by_chunk(FormatInfo format) { return format.level_bits == 16; }

INLINE size_t group_bytes(FormatInfo format) { return format.group * PANEL * format.bits / 8; }

// A matrix's groups, counted through all its panels, are dealt in turn to several streams, because a
// core reads four distant ranges of memory almost half again as fast as one, and sixteen a sixth faster
// again. Narrower vectors leave less time for prefetching, so they get fewer streams.
#define STREAMS LANES

INLINE size_t stream_bytes(FormatInfo format, const Matrix *matrix) {
    size_t groups = (size_t)matrix->panels * (matrix->inputs / format.group);
    // An odd number of lines keeps the streams in different sets of the caches.
    size_t lines = ((groups + STREAMS - 1) / STREAMS * group_bytes(format) + CACHE_LINE - 1) / CACHE_LINE;
    return (lines | (64 / STREAMS + 1)) * CACHE_LINE;
}

INLINE size_t group_offset(FormatInfo format, size_t stream_size, size_t group) {
    return group % STREAMS * stream_size + group / STREAMS * group_bytes(format);
}

// The codes of a group's byte vector number `index`.
INLINE bytes join_planes(FormatInfo format, const char *group, int index) {
    if (format.bits == 8) return AT(bytes, group + index * VECTOR_BYTES);
    bytes codes = {0};
    int low_bits = 0;
    UNROLLED for (int bits = 4; bits > 0; bits /= 2) {
        if (!(format.bits & bits)) continue;
        unsigned_shorts plane = AT(unsigned_shorts, group + index * bits / 8 * VECTOR_BYTES);
        int shift = index * bits % 8 - low_bits;
        uint8_t mask = ((1 << bits) - 1) << low_bits;
        codes |= (bytes)(plane >> MAX(shift, 0) << MAX(-shift, 0)) & mask;
        group += format.group * PANEL * bits / 8, low_bits += bits;
    }
    return codes;
}

// The left (`half` 0) or right levels of a group's word number `word`.
INLINE ints unpack(FormatInfo format, const char *group, int word, int half, bytes table) {
    if (is_stored_unpacked(format)) return AT(ints, group + (2 * word + half) * VECTOR_BYTES);
    if (format.level_bits == 32) {
        // An e4m3's bits, moved into a float16, give 1/256 of its value.
        ints codes = load_int8(group + (2 * word + half) * LANES) << 7 & ~0x4000;
        return (ints)(from_halves(__builtin_convertvector(codes, halves)) * 256.0f);
    }
    if (has_raised_levels(format))
        return (ints)(AT(bytes, group + word * VECTOR_BYTES) & (uint8_t)(0x0F << 4 * half));
    bytes levels = join_planes(format, group, 2 * (is_extended(format) ? word / 2 : word) + half);
    if (format.is_table) levels = look_up(table, levels);
    if (!is_extended(format)) return (ints)levels;
    return (ints)((shorts)(word % 2 ? (unsigned_shorts)levels : (unsigned_shorts)levels << 8) >> 8);
}

INLINE bytes biased_table(FormatInfo format, const Matrix *matrix) {
    bytes table = {0};
    if (format.is_table)
        for (int i = 0; i < VECTOR_BYTES; i++) table[i] = matrix->table[i % 16] + level_bias(format);
    return table;
}

// Coarse factors `index` to `index + LANES`.
INLINE floats load_coarse(const void *coarse, int type, size_t index) {
    if (type == FLOAT16_FACTOR) return from_halves(AT(halves, (const int16_t *)coarse + index));
    if (type == FLOAT32_FACTOR) return AT(floats, (const float *)coarse + index);
    return (floats)((load_int8((const int8_t *)coarse + index) & 255) << 23);
}

// Multiplies out the factors of a panel's groups from number `first` on.
INLINE void expand_factors(Factors factors, int group, int inputs, int panel, int first, int count,
                           floats target[][2]) {
    int size = factors.type == FLOAT32_FACTOR ? 4 : factors.type == FLOAT16_FACTOR ? 2 : 1;
    int sharing = factors.span / group, left = sharing - first % sharing;
    size_t coarse = ((size_t)panel * ((inputs + factors.span - 1) / factors.span) + first / sharing) * PANEL;
    const int8_t *fine = factors.fine + ((size_t)panel * (inputs / group) + first) * PANEL;
    for (int g = 0; g < count; coarse += PANEL, left = sharing) {
        __builtin_prefetch((const char *)factors.coarse + (coarse + 32 * PANEL) * size);
        floats a = load_coarse(factors.coarse, factors.type, coarse);
        floats b = load_coarse(factors.coarse, factors.type, coarse + LANES);
        int end = MIN(count, g + left);
        if (factors.fine)
            for (; g < end; g++, fine += PANEL) {
                __builtin_prefetch(fine + 32 * PANEL);
                target[g][0] = a * to_floats(load_int8(fine));
                target[g][1] = b * to_floats(load_int8(fine + LANES));
            }
        else
            for (; g < end; g++) target[g][0] = a, target[g][1] = b;
    }
}

// With constants for the K-quants, finding their factors takes no division.
static void expand_any_factors(const Factors *factors, int group, int inputs, int panel, int first, int count,
                               floats target[][2]) {
    Factors usual = {factors->coarse, factors->fine, FLOAT16_FACTOR, 256};
    int is_usual = factors->type == usual.type && factors->span == usual.span;
    if (is_usual && group == GRAIN)
        expand_factors(usual, GRAIN, inputs, panel, first, count, target);
    else if (is_usual && group == GRAIN / 2)
        expand_factors(usual, GRAIN / 2, inputs, panel, first, count, target);
    else
        expand_factors(*factors, group, inputs, panel, first, count, target);
}

// Finds the scales and minimums by which a weight is scale * (level - center) - minimum.
static void expand_scales(const Matrix *matrix, int panel, int first, int count, floats scales[][2],
                          floats minimums[][2]) {
    FormatInfo format = formats[matrix->format];
    if (matrix->scales.coarse)
        expand_any_factors(&matrix->scales, format.group, matrix->inputs, panel, first, count, scales);
    else
        for (int g = 0; g < count; g++) scales[g][0] = scales[g][1] = splat(1);
    if (!format.has_minimums) return;
    if (matrix->minimums.coarse)
        expand_any_factors(&matrix->minimums, format.group, matrix->inputs, panel, first, count, minimums);
    else
        memset(minimums, 0, count * sizeof minimums[0]);
    if (matrix->zero == format.center) return;
    floats zero = splat(matrix->zero - format.center);
    for (int g = 0; g < count; g++)
        BOTH minimums[g][half] = multiply_add(scales[g][half], zero, minimums[g][half]);
}
