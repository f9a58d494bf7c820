// The machine's limits, for passes.py: how fast it reads memory, and how fast it multiplies.

#include "linear_tile.h"
#include "team.h"

static volatile int32_t sink;
int32_t inputs[TILE];

typedef struct {
    const char *memory;
    size_t size;
} ReadCall;

static void run_read(Member member, void *arguments) {
    const ReadCall *call = arguments;
    // Streams that lie a power of two apart would share one set of the caches.
    size_t stream_size = ((call->size / member.threads / STREAMS / CACHE_LINE - 18) | 17) * CACHE_LINE;
    const char *start = call->memory + member.thread * STREAMS * stream_size;
    ints sum = {0};
    for (size_t offset = 0; offset + CACHE_LINE <= stream_size; offset += CACHE_LINE)
        UNROLLED for (int stream = 0; stream < STREAMS; stream++)
            sum += AT(ints, start + stream * stream_size + offset);
    sink = sum[0];
}

void read_memory(const char *memory, size_t size, int threads) {
    run_team(threads, run_read, &(ReadCall){memory, size});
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

typedef struct {
    int operand;
    long rounds;
} MultiplyCall;

static void run_multiply(Member member, void *arguments) {
    const MultiplyCall *call = arguments;
    if (call->operand == 1)
        multiply_tile_alone(formats[UINT4], call->rounds);
    else if (call->operand == 2)
        multiply_tile_alone(formats[INT16], call->rounds);
    else
        multiply_tile_alone(formats[FLOAT32], call->rounds);
}

// Returns the count of multiply-adds, for weights of 4, 8, 16 or 32 bits.
double multiply_registers(int bits, long rounds, int threads) {
    int operand = operand_bytes(formats[bits == 4    ? UINT4
                                        : bits == 8  ? UINT8
                                        : bits == 16 ? INT16
                                                     : FLOAT32]);
    run_team(threads, run_multiply, &(MultiplyCall){operand, rounds});
    return (double)rounds * threads * TILE * PANEL * 4 / operand;
}
