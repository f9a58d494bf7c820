// A vision tower's linear maps and attention, from the parts of the fused CPU layers.

#include "softmax.h"

#define ROWS (16 * TILE)  // A block's encoded rows stay in the core's cache while all panels go by.

typedef floats Sums[2];

// (1 + tanh(x)) / 2 is sigmoid(2x).
INLINE floats gelu_tanh(floats x) {
    return x * sigmoid(x * (1.59576912f + 0.07135481627f * x * x));
}

// `bias` and each row of `outputs` are whole panels wide. `room` has 4 * ROWS * inputs bytes for each thread.
void multiply_rows(const Matrix *matrix, const float *bias, int gelu, const float *inputs, int rows,
                   float *outputs, char *room, int threads) {
    int32_t all[ROWS];
    for (int row = 0; row < ROWS; row++) all[row] = row;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int first = 0; first < rows; first += ROWS) {
        int count = MIN(ROWS, rows - first);
        Input input = {room + (size_t)omp_get_thread_num() * 4 * ROWS * matrix->inputs, count};
        for (int row = 0; row < count; row++)
            encode_row(matrix, inputs + (size_t)(first + row) * matrix->inputs, input, row);
        for (int panel = 0; panel < matrix->panels; panel++) {
            _Alignas(CACHE_LINE) Sums sums[ROWS];
            multiply_panel(matrix, panel, input, all, count, sums);
            for (int row = 0; row < count; row++) {
                floats *target = (floats *)(outputs + ((size_t)(first + row) * matrix->panels + panel) * PANEL);
                for (int half = 0; half < 2; half++) {
                    floats sum = sums[row][half] + AT(floats, bias + panel * PANEL + half * LANES);
                    target[half] = gelu ? gelu_tanh(sum) : sum;
                }
            }
        }
    }
}

int block_rows(void) { return ROWS; }

// Every token sees every other. All four are [token][head][dim], and `dim` is whole panels.
// `room` has `room_bytes` for each head, at least 4 * (dim + 2) * (tokens + BLOCK).
void attend_all(const float *queries, const float *keys, const float *values, float *outputs, int tokens,
                int heads, int dim, float scale, char *room, size_t room_bytes, int threads) {
    int32_t blocks[tokens / BLOCK + 1];
    for (int block = 0; block <= tokens / BLOCK; block++) blocks[block] = block;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int head = 0; head < heads; head++) {
        History history = {.start = room + head * room_bytes, .blocks = blocks, .dim = dim, .heads = 1,
                           .block_bytes = sizeof(Block) + 2 * dim * BLOCK * sizeof(number)};
        size_t start = (size_t)head * dim, stride = (size_t)heads * dim;
        for (int token = 0; token < tokens; token++)
            store_position(&history, token, keys + start + token * stride, values + start + token * stride);
        for (int first = 0; first < tokens; first += GROUP) {
            Query group[GROUP];
            int count = MIN(GROUP, tokens - first);
            for (int q = 0; q < count; q++) {
                size_t at = start + (first + q) * stride;
                group[q].first = 0, group[q].last = tokens - 1, group[q].output = outputs + at;
                start_query(group + q, queries + at, dim, scale, NULL);
            }
            attend_group(group, count, &history);
        }
    }
}
