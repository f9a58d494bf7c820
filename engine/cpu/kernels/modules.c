// Products and attention for modules.py, from the parts of the fused CPU layers.

#include "softmax.h"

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

static void run_multiply(Member member, void *arguments) {
    const MultiplyCall call = *(MultiplyCall *)arguments;
    const Matrix *matrix = call.matrix;
    const float *bias = call.bias, *inputs = call.inputs;
    float *outputs = call.outputs;
    int32_t all[ROWS];
    for (int row = 0; row < ROWS; row++) all[row] = row;
    SHARED_CHUNKS(&member, block, call.rows, ROWS) {
        int first = block.first, count = block.end - first;
        Input input = {call.room + (size_t)member.thread * 4 * ROWS * matrix->inputs, count};
        for (int row = 0; row < count; row++)
            encode_row(matrix, inputs + (size_t)(first + row) * matrix->inputs, input, row);
        for (int panel = 0; panel < matrix->panels; panel++) {
            _Alignas(CACHE_LINE) Sums sums[ROWS];
            multiply_panel(matrix, panel, input, all, count, sums);
            for (int row = 0; row < count; row++) {
                floats *target = (floats *)(outputs + ((size_t)(first + row) * matrix->panels + panel) * PANEL);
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
    float *outputs;
    char *room;
    size_t room_bytes;
    int tokens, heads, dim;
    float scale;
} AttendCall;

static void run_attend(Member member, void *arguments) {
    const AttendCall call = *(AttendCall *)arguments;
    int tokens = call.tokens, dim = call.dim;
    int32_t blocks[tokens / BLOCK + 1];
    for (int block = 0; block <= tokens / BLOCK; block++) blocks[block] = block;
    SHARED_FOR(&member, head, call.heads) {
        History history = {.start = call.room + head * call.room_bytes, .blocks = blocks, .dim = dim,
                           .heads = 1, .block_bytes = sizeof(Block) + 2 * dim * BLOCK * sizeof(number)};
        size_t start = (size_t)head * dim, stride = (size_t)call.heads * dim;
        for (int token = 0; token < tokens; token++) {
            size_t at = start + token * stride;
            store_position(&history, token, call.keys + at, call.values + at);
        }
        for (int first = 0; first < tokens; first += GROUP) {
            Query group[GROUP];
            int count = MIN(GROUP, tokens - first);
            for (int q = 0; q < count; q++) {
                size_t at = start + (first + q) * stride;
                group[q].first = 0, group[q].last = tokens - 1, group[q].output = call.outputs + at;
                start_query(group + q, call.queries + at, dim, call.scale, NULL);
            }
            attend_group(group, count, &history);
        }
    }
}

// Every token sees every other. All four are [token][head][dim], and `dim` is whole panels.
// `room` has `room_bytes` for each head, at least 4 * (dim + 2) * (tokens + BLOCK).
void attend_all(const float *queries, const float *keys, const float *values, float *outputs, int tokens,
                int heads, int dim, float scale, char *room, size_t room_bytes, int threads) {
    AttendCall call = {queries, keys, values, outputs, room, room_bytes, tokens, heads, dim, scale};
    run_team(threads, run_attend, &call);
}
