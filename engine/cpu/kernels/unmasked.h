// Attention in which every token sees every other, as in a vision tower. Products are of int16.
//
// Each lane of a vector holds one query, so the softmax needs no sum across lanes. softmax.h can't do that,
// since a decoding sequence has too few queries to fill a vector.
#pragma once

#include "softmax.h"

#define KEYS 128                     // In a slab. Their scores for a panel of queries stay in the L1 cache.
#define STRIP (LANES == 16 ? 8 : 4)  // Keys, or dimensions of the values, whose sums are in registers.
// A slab's largest weight is 2^WEIGHT_BITS, and each dimension of its values has a Euclidean norm of
// VALUE_NORM. By Cauchy-Schwarz, a sum over KEYS products fits an int32.
#define WEIGHT_BITS 14.0f
#define VALUE_NORM 11500.0f

typedef int16_t __attribute__((may_alias)) Short;
typedef int32_t __attribute__((may_alias)) Pair;

// KEYS tokens of one head.
typedef struct {
    float *key_scales, *value_scales;  // By token, and by dimension.
    Pair *keys;                        // [token / STRIP][dim / 2][STRIP]
    Pair *values;                      // [dim / STRIP][token / 2][STRIP]
} Slab;

INLINE size_t slab_words(int dim) { return KEYS + dim + KEYS * dim; }

INLINE Slab slab_at(float *start, int dim) {
    Pair *keys = (Pair *)(start + KEYS + dim);
    return (Slab){start, start + KEYS, keys, keys + KEYS * dim / 2};
}

// Rounds to nearest, for magnitudes under 2^15, in a way that compilers vectorize. The result has 16 bits.
INLINE uint32_t short_bits(float x) {
    float shifted = x + 0x1.8p23f;
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    return bits & 0xFFFF;
}

// One head's rows lie too far apart for the processor to foresee them.
INLINE void prefetch_row(const float *row, int dim) {
    for (int d = 0; d < dim; d += CACHE_LINE / sizeof(float)) __builtin_prefetch(row + d, 0, 2);
}

// Returns the scale.
INLINE float to_shorts(const float *restrict vector, int dim, Short *restrict target) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int d = 0; d < dim; d++) squares += vector[d] * vector[d];
    float scale = sqrtf(squares) / NORM + 1e-30f, inverse = 1.0f / scale;
    for (int d = 0; d < dim; d++) target[d] = short_bits(vector[d] * inverse);
    return scale;
}

// Past the `count` tokens, the last key repeats and the values are zero.
static void fill_slab(Slab slab, const float *keys, const float *values, size_t stride, int count, int dim) {
    float inverses[dim], zeros[dim];
    for (int d = 0; d < dim; d++) inverses[d] = zeros[d] = 0;
    for (int k = 0; k < count; k++)
        prefetch_row(keys + k * stride, dim), prefetch_row(values + k * stride, dim);
    for (int k = 0; k < KEYS; k++) {
        Pair key[dim / 2], *target = slab.keys + k / STRIP * STRIP * dim / 2 + k % STRIP;
        slab.key_scales[k] = to_shorts(keys + MIN(k, count - 1) * stride, dim, (Short *)key);
        for (int d = 0; d < dim / 2; d++) target[d * STRIP] = key[d];
    }
    for (int k = 0; k < count; k++)
        for (int d = 0; d < dim; d++) inverses[d] += values[k * stride + d] * values[k * stride + d];
    for (int d = 0; d < dim; d++)
        inverses[d] = 1.0f / (slab.value_scales[d] = sqrtf(inverses[d]) / VALUE_NORM + 1e-30f);
    for (int k = 0; k < KEYS; k += 2) {
        const float *even = k < count ? values + k * stride : zeros;
        const float *odd = k + 1 < count ? values + (k + 1) * stride : zeros;
        Pair pairs[dim];
        for (int d = 0; d < dim; d++)
            pairs[d] = short_bits(even[d] * inverses[d]) | short_bits(odd[d] * inverses[d]) << 16;
        for (int d = 0; d < dim; d += STRIP)
            memcpy(slab.values + (d * KEYS + k * STRIP) / 2, pairs + d, STRIP * sizeof(Pair));
    }
}

// A panel of queries, on its way through the slabs.
typedef struct {
    ints (*queries)[2];    // [dim / 2]
    floats (*outputs)[2];  // [dim]: the sums of the weighted values so far.
    floats scales[2];      // Of the scores, which are in bits.
    floats peaks[2], totals[2];
} Queries;

// Sums over `count` pairs, of which `strip` has STRIP for each and `panel` one in each lane.
INLINE void multiply_strip(ints panel[][2], int count, const Pair *strip, ints sums[STRIP][2]) {
    UNROLLED for (int row = 0; row < STRIP; row++) sums[row][0] = sums[row][1] = (ints){0};
    const Pair *end = strip + count * STRIP;
    do {
        ints left = (*panel)[0], right = (*panel)[1];
        UNROLLED for (int row = 0; row < STRIP; row++) add_pair_products(sums[row], left, right, strip[row]);
        panel++, strip += STRIP;
    } while (strip < end);
}

static void attend_slab(Queries *panel, Slab slab, int count, int dim) {
    _Alignas(CACHE_LINE) floats scores[KEYS][2];
    _Alignas(CACHE_LINE) ints weights[KEYS / 2][2];
    floats peaks[2] = {splat(-FLT_MAX), splat(-FLT_MAX)}, carried[2], added[2];
    const int pairs = (count + 1) / 2;
    for (int first = 0; first < count; first += STRIP) {
        ints sums[STRIP][2];
        multiply_strip(panel->queries, dim / 2, slab.keys + first * dim / 2, sums);
        UNROLLED for (int k = 0; k < STRIP; k++)
            UNROLLED for (int half = 0; half < 2; half++) {
                floats score = __builtin_convertvector(sums[k][half], floats) * slab.key_scales[first + k];
                peaks[half] = larger(peaks[half], scores[first + k][half] = score);
            }
    }
    for (int half = 0; half < 2; half++) {
        if (count % 2) scores[count][half] = splat(-INFINITY);
        floats scale = panel->scales[half], peak = peaks[half] * scale, offset = WEIGHT_BITS - peak;
        ints total = {0};
        _Pragma("GCC unroll 2") for (int pair = 0; pair < pairs; pair++) {
            ints even = nearest(power_of_two(multiply_add(scores[2 * pair][half], scale, offset)));
            ints odd = nearest(power_of_two(multiply_add(scores[2 * pair + 1][half], scale, offset)));
            weights[pair][half] = even | odd << 16, total += even + odd;
        }
        floats highest = larger(panel->peaks[half], peak);
        carried[half] = power_of_two(panel->peaks[half] - highest);
        added[half] = power_of_two(peak - highest);
        panel->totals[half] =
            panel->totals[half] * carried[half] + __builtin_convertvector(total, floats) * added[half];
        panel->peaks[half] = highest;
    }
    for (int first = 0; first < dim; first += STRIP) {
        ints sums[STRIP][2];
        multiply_strip(weights, pairs, slab.values + first * KEYS / 2, sums);
        UNROLLED for (int d = 0; d < STRIP; d++)
            UNROLLED for (int half = 0; half < 2; half++) {
                floats *output = &panel->outputs[first + d][half];
                floats sum = __builtin_convertvector(sums[d][half], floats) * slab.value_scales[first + d];
                *output = multiply_add(sum, added[half], *output * carried[half]);
            }
    }
}

// Up to PANEL queries, over the `tokens` of their head's `slabs`.
static void attend_panel(const float *queries, float *outputs, size_t stride, int count, float scale,
                         float *slabs, int tokens, int dim) {
    _Alignas(CACHE_LINE) ints vectors[dim / 2][2];
    _Alignas(CACHE_LINE) floats sums[dim][2];
    Queries panel = {vectors, sums, .peaks = {splat(-FLT_MAX), splat(-FLT_MAX)}};
    for (int q = 0; q < count; q++) prefetch_row(queries + q * stride, dim);
    for (int q = 0; q < count; q++) prefetch_row(outputs + q * stride, dim);
    memset(sums, 0, sizeof sums);
    for (int q = 0; q < PANEL; q++) {
        Pair vector[dim / 2];
        float own_scale = to_shorts(queries + MIN(q, count - 1) * stride, dim, (Short *)vector);
        panel.scales[q / LANES][q % LANES] = own_scale * scale * (float)M_LOG2E;
        for (int d = 0; d < dim / 2; d++) ((Pair *)vectors[d])[q] = vector[d];
    }
    for (int first = 0; first < tokens; first += KEYS, slabs += slab_words(dim))
        attend_slab(&panel, slab_at(slabs, dim), MIN(KEYS, tokens - first), dim);
    for (int q = 0; q < count; q++) {
        float inverse = 1.0f / panel.totals[q / LANES][q % LANES];
        for (int d = 0; d < dim; d++) outputs[q * stride + d] = ((float *)sums[d])[q] * inverse;
    }
}
