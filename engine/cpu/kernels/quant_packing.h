// Puts weights into the packed formats.
#pragma once

#include "quant_inputs.h"

#define REFITS 3

FormatInfo format_info(int format) { return formats[format]; }

int panel_outputs(void) { return PANEL; }

int packing_variant(void) { return 2 * PANEL + BYTE_DOT; }

size_t codes_size(const Matrix *matrix) { return STREAMS * stream_bytes(formats[matrix->format], matrix); }

// The inverse of `join_planes`, for a whole group.
static void split_planes(FormatInfo format, const bytes *vectors, bytes *target) {
    int count = format.group / 2, low_bits = 0;
    memset(target, 0, group_bytes(format));
    for (int bits = 4; bits > 0; bits /= 2) {
        if (!(format.bits & bits)) continue;
        for (int index = 0; index < count; index++) {
            bytes plane = (bytes)((unsigned_shorts)vectors[index] >> low_bits) & (uint8_t)((1 << bits) - 1);
            target[index * bits / 8] |= (bytes)((unsigned_shorts)plane << index * bits % 8);
        }
        target += count * bits / 8, low_bits += bits;
    }
}

static void pack_group(FormatInfo format, const uint8_t *codes, size_t row_bytes, void *target) {
    if (format.bits == 8 && format.level_bits == 32) {
        for (int input = 0; input < format.group; input++)
            for (int output = 0; output < PANEL; output++)
                ((uint8_t *)target)[input * PANEL + output] = codes[output * row_bytes + input];
        return;
    }
    uint32_t transposed[GRAIN * PANEL];
    int words = format.group * MAX(format.bits, 8) / 32;
    for (int output = 0; output < PANEL; output++)
        for (int word = 0; word < words; word++)
            memcpy(&transposed[word * PANEL + output], codes + output * row_bytes + 4 * word, 4);
    if (is_extended(format))
        for (int i = 0; i < words * PANEL; i++)
            transposed[i] = (transposed[i] & 0xFF0000FF) | (__builtin_bswap32(transposed[i]) & 0x00FFFF00);
    // Whole bytes are stored as they are multiplied.
    if (format.bits == 8 && !level_bias(format))
        for (int i = 0; i < words * PANEL; i++) transposed[i] ^= 0x80808080;
    if (format.bits < 8)
        split_planes(format, (const bytes *)transposed, target);
    else
        memcpy(target, transposed, group_bytes(format));
}

void pack_codes(const Matrix *matrix, int first_panel, int count, const void *codes) {
    FormatInfo format = formats[matrix->format];
    size_t groups = matrix->inputs / format.group, source_bytes = format.group * MAX(format.bits, 8) / 8;
    size_t stream_size = stream_bytes(format, matrix);
    for (int panel = 0; panel < count; panel++)
        for (size_t g = 0; g < groups; g++)
            pack_group(format, (const uint8_t *)codes + (panel * PANEL * groups + g) * source_bytes,
                       groups * source_bytes,
                       (char *)matrix->codes +
                           group_offset(format, stream_size, (first_panel + panel) * groups + g));
}

// Rounds `x` to a float16, and stores that number's bits.
INLINE float stored_as_half(float x, int16_t *bits) {
    halves rounded = to_halves(splat(x));
    *bits = rounded[0];
    return from_halves(rounded)[0];
}

INLINE ints nearest_within(floats x, int most) {
    return nearest(-larger(splat(-most), -larger(splat(0), x)));
}

INLINE void store_codes(const float *weights, float scale, float minimum, int most, uint8_t *codes) {
    int32_t wide[GRAIN];
    for (int i = 0; i < GRAIN; i += LANES)
        AT(ints, wide + i) =
            nearest_within((AT(floats, weights + i) + minimum) * (scale ? 1 / scale : 0), most);
    for (int i = 0; i < GRAIN; i++) codes[i] = wide[i];
}

// Starts with the group's range, then in turn rounds the weights and fits a line to them by least squares.
void quantize_to_uint4(const float *weights, int groups, uint8_t *codes, int16_t *scales, int16_t *minimums) {
    for (int g = 0; g < groups; g++, weights += GRAIN, codes += GRAIN) {
        floats highs = splat(-INFINITY), lows = highs, totals = {0};
        for (int i = 0; i < GRAIN; i += LANES) {
            floats x = AT(floats, weights + i);
            highs = larger(highs, x), lows = larger(lows, -x), totals += x;
        }
        float minimum = lane_max(lows), scale = (lane_max(highs) + minimum) / 15, total = lane_sum(totals);
        for (int refit = 0; refit < REFITS && scale > 1e-30f; refit++) {
            floats levels = {0}, squares = {0}, products = {0};
            for (int i = 0; i < GRAIN; i += LANES) {
                floats x = AT(floats, weights + i),
                       level = to_floats(nearest_within((x + minimum) * (1 / scale), 15));
                levels += level, squares += level * level, products += level * x;
            }
            float sum = lane_sum(levels), spread = GRAIN * lane_sum(squares) - sum * sum;
            if (spread == 0) break;
            scale = (GRAIN * lane_sum(products) - sum * total) / spread;
            minimum = (scale * sum - total) / GRAIN;
        }
        store_codes(weights, stored_as_half(scale, scales + g), stored_as_half(minimum, minimums + g), 15,
                    codes);
    }
}

void quantize_to_uint8(const float *weights, int groups, uint8_t *codes, int16_t *scales) {
    for (int g = 0; g < groups; g++, weights += GRAIN, codes += GRAIN) {
        float scale = stored_as_half(peak_of(weights, GRAIN) / INT8_MAX, scales + g);
        store_codes(weights, scale, 128 * scale, UINT8_MAX, codes);
    }
}

int int16_span(void) { return chunk_inputs(formats[INT16]); }

// The scale is a power of two, so that all but the smallest of bfloat16 weights stay exact.
void quantize_to_int16(const float *weights, int rows, int inputs, int16_t *codes, uint8_t *exponents) {
    const int span = int16_span();
    for (int row = 0; row < rows; row++, weights += inputs, codes += inputs)
        for (int first = 0; first < inputs; first += span, exponents++) {
            int count = MIN(span, inputs - first);
            ints least = (ints)splat(norm_of(weights + first, count) / WEIGHT_NORM + 1e-30f) & INT32_MAX;
            *exponents = MIN((least[0] >> 23) + 1, UINT8_MAX);
            float inverse = 1 / ((floats)(((ints){0} + *exponents) << 23))[0];
            for (int i = first; i < first + count; i++) codes[i] = rounded(weights[i] * inverse);
        }
}
