// The machine's limits, for passes.py: how fast it reads memory, and how fast it multiplies.

#include <omp.h>

#include "linear_tile.h"

static volatile int32_t sink;
int32_t inputs[TILE];

void read_memory(const char *memory, size_t size, int threads) {
    size_t stream_size = size / threads / STREAMS;
#pragma omp parallel num_threads(threads)
    {
        const char *start = memory + omp_get_thread_num() * STREAMS * stream_size;
        ints sum = {0};
        for (size_t offset = 0; offset + CACHE_LINE <= stream_size; offset += CACHE_LINE)
            UNROLLED for (int stream = 0; stream < STREAMS; stream++)
                sum += AT(ints, start + stream * stream_size + offset);
        sink = sum[0];
    }
}

// Multiplies as a tile does, but with its weights kept in registers and no scales.
INLINE void multiply_tile_alone(FormatInfo format, long rounds) {
    ints sums[TILE][2] = {0}, levels[2] = {(ints){0} + sink, (ints){0} + sink};
    for (long round = 0; round < rounds; round++) {
        UNROLLED for (int r = 0; r < TILE; r++)
            add_word_products(format, sums[r], levels, inputs + r);
        __asm__ volatile("" ::: "memory");  // Else the products would be computed only once.
    }
    UNROLLED for (int r = 0; r < TILE; r++) sink = sums[r][0][0] + sums[r][1][0];
}

// Returns the count of multiply-adds, for weights of 4, 8, 16 or 32 bits.
double multiply_registers(int bits, long rounds, int threads) {
    int operand = operand_bytes(formats[bits == 4    ? UINT4
                                        : bits == 8  ? UINT8
                                        : bits == 16 ? INT16
                                                     : FLOAT32]);
#pragma omp parallel num_threads(threads)
    if (operand == 1)
        multiply_tile_alone(formats[UINT4], rounds);
    else if (operand == 2)
        multiply_tile_alone(formats[INT16], rounds);
    else
        multiply_tile_alone(formats[FLOAT32], rounds);
    return (double)rounds * threads * TILE * PANEL * 4 / operand;
}
