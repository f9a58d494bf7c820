// What every sublayer shares: one thread's view of a pass, and arithmetic on a row.
#pragma once

#include <math.h>
#include <stdint.h>

#include "simd.h"
#include "team.h"

// In the order in which they need each other.
#include "linear_api.h"
#include "model.h"
#include "batch.h"

#define BLOCK LANES  // The positions in a block of any cache.

// Outside a task, a thread may read nothing that the pass writes: it may be several loops behind.
typedef struct {
    Member member;
    const Model *model;
    const Workspace *work;
    const Batch *batch;
    Selection live;  // The rows that the residual holds.
} Pass;

#define EACH_TASK(pass, task, tasks) SHARED_FOR(&(pass)->member, task, tasks)
#define EACH_ROW(pass, place) EACH_TASK(pass, place, (pass)->live.count)
#define EACH_VECTOR(i, size) for (int i = 0; i < (size); i += LANES)

INLINE const Row *row_at(const Pass *pass, int place) { return pass->batch->rows + pass->live.rows[place]; }

INLINE const Segment *segment_of(const Pass *pass, const Row *row) {
    return pass->batch->segments + row->segment;
}

INLINE float *line(float *lines, int index, int size) { return lines + (size_t)index * size; }

#define prefetch_bytes(address, size, to_write)                          \
    for (size_t offset = 0; offset < (size); offset += CACHE_LINE) \
    __builtin_prefetch((const char *)(address) + offset, to_write)

INLINE float sum_of_squares(const float *values, int size) {
    floats squares = {0};
    EACH_VECTOR(i, size) squares = multiply_add(AT(floats, values + i), AT(floats, values + i), squares);
    return lane_sum(squares);
}

static void scale_by(float *values, int size, float factor) {
    EACH_VECTOR(i, size) AT(floats, values + i) *= factor;
}

static void add_scaled(float *target, const float *source, int size, float factor) {
    EACH_VECTOR(i, size)
        AT(floats, target + i) = multiply_add(AT(floats, source + i), splat(factor), AT(floats, target + i));
}

// RMSNorm. Returns `target`, or `source` as it is if there are no weights.
static float *normalize(const Pass *pass, float *source, const float *weights, int size, float *target) {
    if (!weights) return source;
    float inverse = 1.0f / sqrtf(sum_of_squares(source, size) / size + pass->model->epsilon);
    EACH_VECTOR(i, size) AT(floats, target + i) = AT(floats, source + i) * inverse * AT(floats, weights + i);
    return target;
}

INLINE floats either(ints condition, floats yes, floats no) {
    return (floats)(((ints)yes & condition) | ((ints)no & ~condition));
}

INLINE floats sigmoid(floats x) {
    floats small = exp_nonpositive(-magnitude(x));
    return either(x < 0, small, splat(1.0f)) / (1.0f + small);
}

static float scalar_sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// From here on the residual holds the logit rows alone.
static void keep_logit_rows(Pass *pass) {
    Selection kept = pass->batch->with_logits;
    if (kept.count == pass->live.count) return;
    int width = pass->model->width;
    EACH_TASK(pass, task, 1) {
        for (int i = 0; i < kept.count; i++)
            memmove(line(pass->work->residual, i, width), line(pass->work->residual, kept.rows[i], width),
                    width * sizeof(float));
    }
    pass->live = kept;
}
