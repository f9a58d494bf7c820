// A linear map of many rows, on the fused CPU path's packed matrices.
#include <omp.h>

#include "simd.h"

#include "linear_api.h"

#define ROWS (16 * TILE)  // A block's encoded rows stay in the core's cache while all panels go by.

typedef floats Sums[2];

// (1 + tanh(x)) / 2 is sigmoid(2x).
INLINE floats gelu_tanh(floats x) {
    floats slope = 1.59576912f + 0.07135481627f * x * x;
    return silu(x * slope) / slope;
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
