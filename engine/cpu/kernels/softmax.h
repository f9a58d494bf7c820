// Softmax attention of a group of queries over one KV head's history, a chunk of positions at a time.
//
// Chunks start at multiples of CHUNK, sums run in order of position, and a position that a query can't
// see adds an exact zero. So a query's result doesn't depend on the others in its group.
#pragma once

#include <float.h>

#include "kv_cache.h"

#define MAX_HEAD_DIM 512
// A chunk's scores stay in the L1 cache, and its keys and values in L2 while a group's tiles go by.
#define CHUNK 256
#define GROUP (8 * TILE)
// A chunk's weights are scaled to this sum, so that their products with int16 values fit an int32.
#define WEIGHT_SUM 32700.0f

int32_t max_head_dim = MAX_HEAD_DIM;

typedef struct {
    _Alignas(CACHE_LINE) word vector[MAX_HEAD_DIM / WORD_NUMBERS];
    float scale;        // Of its scores, which are in bits.
    int first, last;    // The positions that it sees.
    float peak, total;  // The highest score so far, and the sum of the weights relative to it.
    float *output;      // The sum of the weighted values so far.
} Query;

// The part of a chunk that a tile of queries sees, from the start of a block.
typedef struct {
    const Block *blocks[CHUNK / BLOCK + 1];  // With one more, or the last one again.
    int origin, length, dim;
    Sweep ahead;  // Over as many blocks as the tile reads, a chunk further on.
    _Alignas(CACHE_LINE) float scores[TILE][CHUNK + PANEL], value_scales[CHUNK + PANEL];
    _Alignas(CACHE_LINE) word weights[TILE][CHUNK / WORD_NUMBERS];
    float carried[TILE], weight_scales[TILE];  // The factors of the output so far, and of this chunk's.
} Span;

// 2^x for x up to about 0, to one part in 10^7. It is exactly 1 at 0, and exactly 0 from -127 down.
INLINE floats power_of_two(floats x) {
    // Adding this rounds to a whole number, and leaves that plus the exponent's bias in the low bits.
    const float rounder = 0x1.8p23f + 127;
    const float terms[] = {0.00967151286f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f};
    x = larger(splat(-127.0f), x);
    floats rounded = x + rounder, rest = x - (rounded - rounder), series = splat(0.00132647271f);
    UNROLLED for (int term = 0; term < 5; term++) series = multiply_add(series, rest, splat(terms[term]));
    return series * (floats)((ints)rounded << 23);
}

// How many vectors fill a cache line.
#define LINE_STEPS (CACHE_LINE / (int)sizeof(words))

// The scores lack the query's scale.
INLINE void score(const int count, const Query *queries, Span *span) {
    Sweep ahead = span->ahead;
    size_t steps = span->dim / WORD_NUMBERS;
    for (int p = 0; p < span->length; p += 2 * BLOCK) {
        const Block **blocks = span->blocks + p / BLOCK;
        const words *left = (const words *)blocks[0]->words, *right = (const words *)blocks[1]->words;
        for (size_t byte = 0; byte < sizeof(Block); byte += CACHE_LINE) prefetch_two_lines(&ahead);
        words sums[TILE][2] = {0};
        for (size_t step = 0; step < steps; step += LINE_STEPS) {
            prefetch_two_lines(&ahead);
            UNROLLED for (int i = 0; i < LINE_STEPS; i++) {
                words a = left[step + i], b = right[step + i];
                UNROLLED for (int q = 0; q < count; q++)
                    accumulate(sums[q], a, b, queries[q].vector[step + i]);
            }
        }
        UNROLLED for (int half = 0; half < 2; half++) {
            floats scales = blocks[half]->key_scales;
            AT(floats, span->value_scales + p + half * BLOCK) = blocks[half]->value_scales;
            UNROLLED for (int q = 0; q < count; q++)
                AT(floats, span->scores[q] + p + half * BLOCK) =
                    __builtin_convertvector(sums[q][half], floats) * scales;
        }
    }
    span->ahead = ahead;
    // The scale of a position that is not yet written may be NaN.
    AT(floats, span->value_scales + span->length) = (floats){0};
}

// Turns the tile's query `q` from scores to weights, which include the values' scales.
static void weigh(Query *query, Span *span, int q) {
    float *scores = span->scores[q];
    int length = (span->length + BLOCK - 1) / BLOCK * BLOCK;
    for (int p = 0; p < MIN(query->first - span->origin, length); p++) scores[p] = -INFINITY;
    for (int p = MAX(query->last + 1 - span->origin, 0); p < length; p++) scores[p] = -INFINITY;
    floats peaks = splat(-INFINITY), total = {0}, mass = {0};
    _Pragma("GCC unroll 4") EACH_VECTOR(p, length) peaks = larger(peaks, AT(floats, scores + p));
    float scale = query->scale, peak = MAX(query->peak, lane_max(peaks) * scale);
    EACH_VECTOR(p, length) {
        floats weights = power_of_two(AT(floats, scores + p) * scale - peak);
        total += weights;
        mass += AT(floats, scores + p) = weights * AT(floats, span->value_scales + p);
    }
    span->carried[q] = power_of_two(splat(query->peak - peak))[0];
    query->total = query->total * span->carried[q] + lane_sum(total), query->peak = peak;
    float inverse = 1.0f / (span->weight_scales[q] = lane_sum(mass) / WEIGHT_SUM + 1e-30f);
    number *weights = (number *)span->weights[q];
    EACH_VECTOR(p, length) AT(numbers, weights + p) = to_numbers(AT(floats, scores + p) * inverse);
}

INLINE void mix_values(const int count, const Query *queries, const Span *span) {
    const int block_steps = BLOCK / WORD_NUMBERS;
    Sweep ahead = span->ahead;
    int steps = (span->length + WORD_NUMBERS - 1) / WORD_NUMBERS;
    for (int d = 0; d < span->dim; d += PANEL) {
        words sums[TILE][2] = {0};
        const word *weights = span->weights[0];
        const Block *const *block = span->blocks;
        for (int left = steps; left > 0; left -= block_steps, block++) {
            const words *values = (const words *)((*block)->words + (span->dim + d) * block_steps);
            // An unwritten float may be NaN, but any integer times zero is zero.
            int filled = WORD_NUMBERS == 1 ? MIN(left, block_steps) : block_steps;
            _Pragma("GCC unroll 4") for (int i = 0; i < filled; i++, values += 2, weights++) {
                if (i % LINE_STEPS == 0) prefetch_two_lines(&ahead);
                words a = values[0], b = values[1];
                UNROLLED for (int q = 0; q < count; q++)
                    accumulate(sums[q], a, b, weights[q * (CHUNK / WORD_NUMBERS)]);
            }
        }
        UNROLLED for (int q = 0; q < count; q++) {
            floats *output = (floats *)(queries[q].output + d);
            UNROLLED for (int half = 0; half < 2; half++)
                output[half] = multiply_add(__builtin_convertvector(sums[q][half], floats),
                                            splat(span->weight_scales[q]), output[half] * span->carried[q]);
        }
    }
}

// `sink` may be null. `first` and `last` must not fall from one query of a group to the next.
static void start_query(Query *query, const float *vector, int dim, float scale, const float *sink) {
    query->scale = quantize(vector, dim, (number *)query->vector) * scale * (float)M_LOG2E;
    query->peak = sink ? *sink * (float)M_LOG2E : -FLT_MAX;
    query->total = sink ? 1.0f : 0.0f;
    memset(query->output, 0, dim * sizeof(float));
}

// `next` is what this thread will probably read afterwards, and its start is prefetched. `is_fetched` says
// that the last call did so for `reach`.
static void attend_group(Query *queries, int count, const Reach *reach, const Reach *next, int is_fetched) {
    const History *history = &reach->history;
    const char *upcoming[CHUNK / BLOCK];
    int lead = MIN(CHUNK / BLOCK, reach->last + 1 - reach->first);
    if (!is_fetched) {
        Sweep start = plan_sweep(reach, next, reach->first, lead, upcoming);
        while (start.offset < history->block_bytes) prefetch_two_lines(&start);
    }
    Span span;
    span.dim = history->dim;
    int tiles = (count + TILE - 1) / TILE, fetching = MIN(tiles, 2);
    for (int chunk = queries->first / CHUNK * CHUNK; chunk <= queries[count - 1].last; chunk += CHUNK) {
        for (int index = 0; index < tiles; index++) {
            int first = index * count / tiles, size = (index + 1) * count / tiles - first;
            Query *tile = queries + first;
            span.origin = MAX(chunk, tile->first / BLOCK * BLOCK);
            span.length = MIN(chunk + CHUNK, tile[size - 1].last + 1) - span.origin;
            if (span.length <= 0) continue;
            int block = span.origin / BLOCK, blocks = (span.length + BLOCK - 1) / BLOCK;
            for (int i = 0; i <= blocks; i++) span.blocks[i] = block_at(history, block + MIN(i, blocks - 1));
            span.ahead = plan_sweep(reach, next, block + lead, index < fetching ? blocks : 0, upcoming);
            span.ahead.pace /= fetching, span.ahead.offset = index * history->block_bytes / fetching;
            CALL_TILE(score, size, tile, &span);
            for (int q = 0; q < size; q++) weigh(tile + q, &span, q);
            CALL_TILE(mix_values, size, tile, &span);
        }
    }
    for (int q = 0; q < count; q++) scale_by(queries[q].output, history->dim, 1.0f / queries[q].total);
}
