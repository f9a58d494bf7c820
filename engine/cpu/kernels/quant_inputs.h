// Encodes rows of activations. Each group of inputs has a scale of its own, as the weights do.
//
// An Input is [chunk][row][group of the chunk], so that a panel's chunk meets the rows in one sweep.
// Each group is its values, then a Trailer. After all of them come the rows' own scales.
#pragma once

#include <math.h>

#include "quant_formats.h"

// One output's unpacked levels in a chunk. A panel's chunk stays in the L1 cache.
#define CHUNK_BYTES 512

// The int16 inputs that share a scale have a Euclidean norm under 2^16, and their weights one under 2^15.
// By Cauchy-Schwarz, their dot product fits an int32.
#define INPUT_NORM 65000.0f
#define WEIGHT_NORM 32700.0f

// Without BYTE_DOT, a group's two int16 sums must be added, and the instruction that does it multiplies
// too. So a group of bytes has a whole number as its scale, in units of the row's scale, at no cost.
#define MAX_MULTIPLIER INT16_MAX

// Keeps a loop a loop. GCC would unroll a short one first, and then fail to vectorize it.
#define ROLLED _Pragma("GCC unroll 1")

typedef struct {
    union {
        float scale;
        int16_t multipliers[2];
    };
    union {
        int32_t start;  // See `level_bias`.
        int16_t starts[2];
    };
    float negated_total;  // Of the scaled values. The minimums multiply it.
} Trailer;

INLINE int chunk_inputs(FormatInfo format) { return CHUNK_BYTES / operand_bytes(format); }

INLINE size_t record_bytes(FormatInfo format) {
    return format.group * operand_bytes(format) + (operand_bytes(format) == 4 ? 0 : sizeof(Trailer));
}

INLINE Trailer *trailer_of(FormatInfo format, const char *record) {
    return (Trailer *)(record + format.group * operand_bytes(format));
}

// Row 0 of the chunk that begins with input `first`.
INLINE char *chunk_records(FormatInfo format, Input input, int first) {
    return (char *)input.data + (size_t)first / format.group * input.rows * record_bytes(format);
}

INLINE char *row_records(FormatInfo format, Input input, int inputs, int first, int row) {
    size_t groups = MIN(chunk_inputs(format), inputs - first) / format.group;
    return chunk_records(format, input, first) + row * groups * record_bytes(format);
}

INLINE float *row_scales(FormatInfo format, Input input, int inputs) {
    return (float *)chunk_records(format, input, inputs);
}

// The largest magnitude, or NaN if there is one, which then reaches the row's logits.
INLINE float peak_of(const float *values, int count) {
    int32_t most = 0, bits;
    ROLLED for (int i = 0; i < count; i++) {
        memcpy(&bits, values + i, sizeof bits);
        most = MAX(most, bits & INT32_MAX);
    }
    float peak;
    memcpy(&peak, &most, sizeof peak);
    return peak;
}

INLINE float norm_of(const float *values, int count) {
    floats squares = {0};
    for (int i = 0; i < count; i += LANES)
        squares = multiply_add(AT(floats, values + i), AT(floats, values + i), squares);
    return sqrtf(lane_sum(squares));
}

// Rounds to nearest, for magnitudes under 2^22, in a way that compilers vectorize.
INLINE int32_t rounded(float x) {
    float shifted = x + 0x1.8p23f;
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    return bits - 0x4B400000;
}

// A NaN reaches the scale through the norm.
INLINE float scale_of_shorts(const float *source, int count) {
    floats squares = {0}, peaks = {0};
    for (int i = 0; i < count; i += PANEL) {
        floats a = AT(floats, source + i), b = AT(floats, source + i + LANES);
        squares += multiply_add(a, a, b * b);
        peaks = larger(peaks, larger(magnitude(a), magnitude(b)));
    }
    return MAX(lane_max(peaks) * (1.0f / INT16_MAX), sqrtf(lane_sum(squares)) * (1 / INPUT_NORM) + 1e-30f);
}

// Trailers are filled in place. A returned one is copied through the stack with a load that spans two
// stores, which waits for every earlier store, and those miss the cache.
INLINE void encode_shorts(const int needs_total, const float *restrict source, float scale,
                          int16_t *restrict values, Trailer *restrict trailer) {
    float inverse = 1.0f / scale;
    int32_t total = 0;
    ROLLED for (int i = 0; i < GRAIN; i++) total += values[i] = rounded(source[i] * inverse);
    trailer->scale = scale;
    if (needs_total) trailer->negated_total = -total * scale;
}

INLINE void encode_bytes(const int count, int bias, const float *restrict source, int multiplier,
                         float inverse, int8_t *restrict values, Trailer *restrict trailer) {
    int32_t front = 0, back = 0;
    if (BYTE_DOT) {
        ROLLED for (int i = 0; i < count; i++) {
            int32_t value = rounded(source[i] * inverse);
            values[i] = value, front += value;
        }
        trailer->scale = multiplier, trailer->start = -bias * front;
    } else {
        int32_t wide[GRAIN];
        ROLLED for (int i = 0; i < count; i++) values[i] = wide[i] = rounded(source[i] * inverse);
        VECTOR(int32_t, 4) sums = {0};
        for (int i = 0; i < count; i += 4) sums += AT(__typeof__(sums), wide + i);
        front = sums[0] + sums[1], back = sums[2] + sums[3];
        trailer->multipliers[0] = trailer->multipliers[1] = multiplier;
        trailer->starts[0] = -bias * front, trailer->starts[1] = -bias * back;
    }
    trailer->negated_total = -(front + back) * (float)multiplier;
}

// Each step has a loop of its own over the groups, so that no group waits for the one before.
INLINE void encode_byte_row(const int group, FormatInfo format, const float *source, int inputs, Input input,
                            int row) {
    int groups = inputs / group, multipliers[groups];
    float peaks[groups], inverses[groups];
    for (int g = 0; g < groups; g++) peaks[g] = peak_of(source + g * group, group);
    float scale = peak_of(peaks, groups) / (INT8_MAX * MAX_MULTIPLIER) + 1e-36f, unit = 1.0f / scale;
    row_scales(format, input, inputs)[row] = scale;
    for (int g = 0; g < groups; g++) {
        int multiplier = rounded(peaks[g] * unit * (1.0f / INT8_MAX) + 0.5f);
        multipliers[g] = MAX(1, MIN(multiplier, MAX_MULTIPLIER)), inverses[g] = unit / multipliers[g];
    }
    for (int first = 0, g = 0; first < inputs; first += CHUNK_BYTES) {
        char *record = row_records(format, input, inputs, first, row);
        for (; g < MIN(first + CHUNK_BYTES, inputs) / group; g++, record += group + sizeof(Trailer))
            encode_bytes(group, level_bias(format), source + g * group, multipliers[g], inverses[g],
                         (int8_t *)record, (Trailer *)(record + group));
    }
}

static void encode(FormatInfo format, const float *source, int inputs, Input input, int row) {
    if (operand_bytes(format) == 1) {
        if (format.group == GRAIN)
            encode_byte_row(GRAIN, format, source, inputs, input, row);
        else
            encode_byte_row(GRAIN / 2, format, source, inputs, input, row);
        return;
    }
    for (int first = 0; first < inputs; first += chunk_inputs(format)) {
        int groups = MIN(chunk_inputs(format), inputs - first) / GRAIN;
        char *record = row_records(format, input, inputs, first, row);
        float chunk_scale = is_scaled_by_chunk(format) ? scale_of_shorts(source, groups * GRAIN) : 0;
        for (int g = 0; g < groups; g++, source += GRAIN, record += record_bytes(format)) {
            Trailer *trailer = trailer_of(format, record);
            if (operand_bytes(format) == 4)
                memcpy(record, source, GRAIN * sizeof(float));
            else if (is_scaled_by_chunk(format))
                encode_shorts(0, source, chunk_scale, (int16_t *)record, trailer);
            else
                encode_shorts(1, source, scale_of_shorts(source, GRAIN), (int16_t *)record, trailer);
        }
    }
}
