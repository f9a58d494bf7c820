// One KV head's paged cache. Keys and values are int16 with a scale for each position, since a
// multiply-add of int16 pairs does twice the work of a float one. With FLOAT32_CACHE they are floats.
//
// A block is the scales of its keys, and of its values; then the keys, as [dim][position], so that a vector
// of scores needs no sum across lanes; then the values, as [dim / PANEL][position][dim % PANEL]. The
// numbers of a word are neighbours along the axis that is summed: dim for keys, and position for values.
#pragma once

#include "pass.h"

// A word is what one lane multiplies at a time.
#ifdef FLOAT32_CACHE
typedef float number, word;
typedef floats numbers, words;
#define to_numbers(x) (x)
#define accumulate add_products
#else
typedef int16_t __attribute__((may_alias)) number;
typedef int32_t __attribute__((may_alias)) word;
typedef halves numbers;
typedef ints words;
#define to_numbers(x) __builtin_convertvector(nearest(x), halves)
#define accumulate add_pair_products
#endif
#define WORD_NUMBERS ((int)(sizeof(word) / sizeof(number)))

// A vector's Euclidean norm is scaled to this, so by Cauchy-Schwarz a score fits an int32.
#define NORM 32700.0f
// A head's blocks lie in runs of so many, and the heads take turns. Long runs are quick to read, and
// the turns let the cache commit its memory from the front.
#define RUN_BLOCKS 32

int32_t cache_number_bytes = sizeof(number), cache_run_blocks = RUN_BLOCKS;

typedef struct {
    floats key_scales, value_scales;
    word words[];
} Block;

// One sequence's view of one KV head.
typedef struct {
    char *start;
    const int32_t *blocks;
    int dim, heads, block_bytes;
} History;

static History history_of(const Attention *attention, const Segment *segment, int kv_head) {
    const Cache *cache = attention->cache;
    int block_bytes = cache->block_bytes / attention->kv_heads;
    return (History){cache->blocks + (size_t)kv_head * RUN_BLOCKS * block_bytes, segment->blocks[cache->pool],
                     attention->head_dim, attention->kv_heads, block_bytes};
}

INLINE Block *block_at(const History *history, int index) {
    size_t block = history->blocks[index];
    size_t place = block / RUN_BLOCKS * RUN_BLOCKS * history->heads + block % RUN_BLOCKS;
    return (Block *)(history->start + place * history->block_bytes);
}

// The blocks of a history that a group of queries reads.
typedef struct {
    History history;
    int first, last;
} Reach;

// Prefetches some blocks side by side, a line of each in turn, which is how a core reads memory fastest.
typedef struct {
    const char *const *blocks;
    size_t count, index;  // `count` is even, and zero if there is nothing to fetch.
    size_t offset, pace;  // A pace under a line repeats lines, and so takes longer.
} Sweep;

INLINE void prefetch_two_lines(Sweep *sweep) {
    if (!sweep->count) return;
    for (int i = 0; i < 2; i++) __builtin_prefetch(sweep->blocks[sweep->index + i] + sweep->offset);
    if ((sweep->index += 2) == sweep->count) sweep->index = 0, sweep->offset += sweep->pace;
}

// A sweep over `count` blocks from number `first` on, which goes on in `next` where `reach` ends.
static Sweep plan_sweep(const Reach *reach, const Reach *next, int first, int count, const char **blocks) {
    count += count % 2;
    for (int i = 0; i < count; i++) {
        int beyond = first + i - reach->last - 1;
        blocks[i] = (char *)(beyond < 0 ? block_at(&reach->history, first + i)
                                        : block_at(&next->history, MIN(next->first + beyond, next->last)));
    }
    return (Sweep){blocks, count, .pace = CACHE_LINE};
}

// Returns the scale, which is NaN if the vector has one.
static float quantize(const float *vector, int dim, number *target) {
    float scale = sqrtf(sum_of_squares(vector, dim)) / NORM + 1e-30f, inverse = 1.0f / scale;
    EACH_VECTOR(d, dim) AT(numbers, target + d) = to_numbers(AT(floats, vector + d) * inverse);
    return scale;
}

static void store_position(const History *history, int position, const float *key, const float *value) {
    Block *block = block_at(history, position / BLOCK);
    int place = position % BLOCK, dim = history->dim;
    _Alignas(CACHE_LINE) number vector[dim];
    ((float *)&block->key_scales)[place] = quantize(key, dim, vector);
    for (int w = 0; w < dim / WORD_NUMBERS; w++) block->words[w * BLOCK + place] = ((word *)vector)[w];
    ((float *)&block->value_scales)[place] = quantize(value, dim, vector);
    number *values = (number *)block->words + dim * BLOCK;
    values += place / WORD_NUMBERS * PANEL * WORD_NUMBERS + place % WORD_NUMBERS;
    for (int d = 0; d < dim; d += PANEL, values += BLOCK * PANEL)
        UNROLLED for (int i = 0; i < PANEL; i++) values[i * WORD_NUMBERS] = vector[d + i];
}
