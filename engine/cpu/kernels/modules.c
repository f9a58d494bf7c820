// Products and attention for modules.py, from the parts of the fused CPU layers.

#include "unmasked.h"

#define ROWS (16 * TILE)  // A block's encoded rows stay in the core's cache while all panels go by.

typedef floats Sums[2];

// (1 + tanh(x)) / 2 is sigmoid(2x).
INLINE floats gelu_tanh(floats x) {
    return x * sigmoid(x * (1.59576912f + 0.07135481627f * x * x));
}

typedef struct {
    const Matrix *matrix;
    const float *bias, *inputs;
    float *outputs;
    char *room;
    int gelu, rows;
} MultiplyCall;

// The rows in a block, so that every thread gets as many blocks as the others.
static int even_block(int rows, int threads) {
    int blocks = threads * MAX(1, (rows + threads * ROWS - 1) / (threads * ROWS));
    return MAX(1, (rows + 8 * blocks - 1) / (8 * blocks)) * 8;
}

static void run_multiply(Member member, void *arguments) {
    const MultiplyCall call = *(MultiplyCall *)arguments;
    const Matrix *matrix = call.matrix;
    const float *bias = call.bias, *inputs = call.inputs;
    float *outputs = call.outputs;
    int32_t all[ROWS];
    for (int row = 0; row < ROWS; row++) all[row] = row;
    SHARED_CHUNKS(&member, block, call.rows, even_block(call.rows, member.threads)) {
        int first = block.first, count = block.end - first;
        Input input = {call.room + (size_t)member.thread * 4 * ROWS * matrix->inputs, count};
        for (int row = 0; row < count; row++)
            encode_row(matrix, inputs + (size_t)(first + row) * matrix->inputs, input, row);
        for (int panel = 0; panel < matrix->panels; panel++) {
            _Alignas(CACHE_LINE) Sums sums[ROWS];
            multiply_panel(matrix, panel, input, all, count, sums);
            for (int row = 0; row < count; row++) {
                floats *target = (floats *)outputs + ((size_t)(first + row) * matrix->panels + panel) * 2;
                for (int half = 0; half < 2; half++) {
                    floats sum = sums[row][half] + AT(floats, bias + panel * PANEL + half * LANES);
                    target[half] = call.gelu ? gelu_tanh(sum) : sum;
                }
            }
        }
    }
}

// `bias` and each row of `outputs` are whole panels wide. `room` has 4 * ROWS * inputs bytes for each thread.
void multiply_rows(const Matrix *matrix, const float *bias, int gelu, const float *inputs, int rows,
                   float *outputs, char *room, int threads) {
    run_team(threads, run_multiply, &(MultiplyCall){matrix, bias, inputs, outputs, room, gelu, rows});
}

int block_rows(void) { return ROWS; }

typedef struct {
    const float *queries, *keys, *values;
    float *outputs, *room;
    int tokens, heads, dim;
    float scale;
} AttendCall;

static void run_attend(Member member, void *arguments) {
    const AttendCall call = *(AttendCall *)arguments;
    int tokens = call.tokens, dim = call.dim;
    int slabs = (tokens + KEYS - 1) / KEYS, panels = (tokens + PANEL - 1) / PANEL;
    size_t stride = (size_t)call.heads * dim;
    SHARED_FOR(&member, task, call.heads * slabs) {
        int head = task % call.heads, first = task / call.heads * KEYS;
        size_t at = first * stride + head * dim;
        Slab slab = slab_at(call.room + (head * slabs + first / KEYS) * slab_words(dim), dim);
        fill_slab(slab, call.keys + at, call.values + at, stride, MIN(KEYS, tokens - first), dim);
    }
    SHARED_FOR(&member, task, call.heads * panels) {
        int head = task / panels, first = task % panels * PANEL;
        size_t at = first * stride + head * dim;
        attend_panel(call.queries + at, call.outputs + at, stride, MIN(PANEL, tokens - first), call.scale,
                     call.room + head * slabs * slab_words(dim), tokens, dim);
    }
}

// The floats of `room` that `attend_all` needs for each head.
size_t attention_room(int tokens, int dim) { return (tokens + KEYS - 1) / KEYS * slab_words(dim); }

// Every token sees every other. All four are [token][head][dim], and `dim` is a multiple of 8.
void attend_all(const float *queries, const float *keys, const float *values, float *outputs, int tokens,
                int heads, int dim, float scale, float *room, int threads) {
    AttendCall call = {queries, keys, values, outputs, room, tokens, heads, dim, scale};
    run_team(threads, run_attend, &call);
}
