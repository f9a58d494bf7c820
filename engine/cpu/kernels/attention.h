// The attention mixer: projections, norms and RoPE around softmax.h.
#pragma once

#include "projection.h"
#include "softmax.h"

// Every RoPE's cosines and sines for one row.
static void find_rotations(const Pass *pass, const Row *row, float *rotations) {
    const Segment *segment = segment_of(pass, row);
    for (int index = 0; index < pass->model->rope_count; index++) {
        const Rope *rope = pass->model->ropes[index];
        for (int i = 0; i < rope->count; i++) {
            int axis = i < segment->rope_axis_count ? segment->rope_axes[i] : 0;
            float angle = row->rope_positions[axis] * rope->frequencies[i];
            rotations[rope->offset + i] = cosf(angle) * rope->scale;
            rotations[rope->offset + rope->count + i] = sinf(angle) * rope->scale;
        }
    }
}

static void normalize_and_rotate(const Pass *pass, const Attention *attention, int place, float *head,
                                 const float *norm) {
    normalize(pass, head, norm, attention->head_dim, head);
    const Rope *rope = attention->rope;
    if (!rope) return;
    const float *cosines = line(pass->work->rotations, pass->live.rows[place], pass->model->rotation_size);
    cosines += rope->offset;
    int half = rope->count;
#pragma omp simd
    for (int i = 0; i < half; i++) {
        float a = head[i], b = head[half + i], cosine = cosines[i], sine = cosines[half + i];
        head[i] = a * cosine - b * sine;
        head[half + i] = b * cosine + a * sine;
    }
}

static void store_rows(Pass *pass, const Attention *attention) {
    int dim = attention->head_dim, rows = pass->live.count, kv_heads = attention->kv_heads;
    // A task is a block's worth of rows, so that threads seldom write to one cache line.
    int runs = (rows + BLOCK - 1) / BLOCK;
    EACH_TASK(pass, task, kv_heads * runs) {
        int kv_head = task / runs, first = task % runs * BLOCK;
        int end = MIN(first + BLOCK, rows);
        for (int place = first; place < end; place++) {
            prefetch_bytes(line(pass->work->key, place * kv_heads + kv_head, dim), dim * sizeof(float), 1);
            prefetch_bytes(line(pass->work->value, place * kv_heads + kv_head, dim), dim * sizeof(float), 0);
        }
        for (int place = first; place < end; place++) {
            const Row *row = row_at(pass, place);
            float *key = line(pass->work->key, place * kv_heads + kv_head, dim);
            float *value = line(pass->work->value, place * kv_heads + kv_head, dim);
            if (!attention->value) memcpy(value, key, dim * sizeof(float));
            normalize(pass, value, attention->value_norm, dim, value);
            normalize_and_rotate(pass, attention, place, key, attention->key_norm);
            History history = history_of(attention, segment_of(pass, row), kv_head);
            store_position(&history, row->position, key, value);
        }
    }
}

// Some queries of one KV head and one segment. Query `i` of a KV head is the head `i % sharing`, among those
// that share it, of the row at `i / sharing`.
typedef struct {
    int kv_head, first, count;
    Reach reach;
} QueryGroup;

INLINE int first_seen(const Attention *attention, const Row *row) {
    return MAX(0, row->position + 1 - attention->window);
}

static void attend_queries(const Pass *pass, const Attention *attention, const QueryGroup *group,
                           const Reach *next, int is_fetched) {
    int dim = attention->head_dim, sharing = attention->heads / attention->kv_heads;
    int kv_head = group->kv_head, first = group->first, count = group->count;
    const Segment *segment = segment_of(pass, row_at(pass, first / sharing));
    Query queries[GROUP];
    float *vectors[GROUP];
    for (int q = 0; q < count; q++) {
        int index = (first + q) / sharing * attention->heads + kv_head * sharing + (first + q) % sharing;
        vectors[q] = line(pass->work->query, index, dim << attention->gated);
        queries[q].output = line(pass->work->mixed, index, dim);
        prefetch_bytes(vectors[q], dim * sizeof(float), 1);
        prefetch_bytes(queries[q].output, dim * sizeof(float), 1);
    }
    for (int q = 0; q < count; q++) {
        int place = (first + q) / sharing, head = kv_head * sharing + (first + q) % sharing;
        const Row *row = row_at(pass, place);
        float *vector = vectors[q];
        normalize_and_rotate(pass, attention, place, vector, attention->query_norm);
        float scale = attention->scale;
        if (attention->scale_growth)
            scale *= 1 + attention->scale_growth * log1pf(floorf(row->position / attention->scale_period));
        queries[q].first = first_seen(attention, row);
        queries[q].last = attention->sliding || segment->all_bidirectional ? row->last_seen : row->position;
        start_query(queries + q, vector, dim, scale, attention->sinks ? attention->sinks + head : NULL);
    }
    attend_group(queries, count, &group->reach, next, is_fetched);
    for (int q = 0; attention->gated && q < count; q++)
        EACH_VECTOR(d, dim) AT(floats, queries[q].output + d) *= sigmoid(AT(floats, vectors[q] + dim + d));
}

// `groups_before[s]` counts a KV head's groups in the segments before number `s`.
static QueryGroup group_of(const Pass *pass, const Attention *attention, const int *groups_before, int task) {
    int sharing = attention->heads / attention->kv_heads, all = groups_before[pass->batch->segment_count];
    int kv_head = task / all, s = 0;
    while (groups_before[s + 1] <= task % all) s++;
    int index = task % all - groups_before[s], groups = groups_before[s + 1] - groups_before[s];
    int64_t start = pass->live.starts[s] * sharing, queries = pass->live.starts[s + 1] * sharing - start;
    int first = start + index * queries / groups, end = start + (index + 1) * queries / groups;
    Reach reach = {history_of(attention, pass->batch->segments + s, kv_head),
                   first_seen(attention, row_at(pass, first / sharing)) / BLOCK,
                   row_at(pass, (end - 1) / sharing)->position / BLOCK};
    return (QueryGroup){kv_head, first, end - first, reach};
}

// Splits each segment's queries evenly into groups: large ones, as long as all threads have work.
static void attend(Pass *pass, const Attention *attention) {
    int sharing = attention->heads / attention->kv_heads, segments = pass->batch->segment_count;
    int share = pass->live.count * attention->heads / (TASKS_A_THREAD * pass->member.threads);
    int size = MAX(TILE, MIN(GROUP, share / TILE * TILE)), groups_before[segments + 1];
    const int32_t *starts = pass->live.starts;
    groups_before[0] = 0;
    for (int s = 0; s < segments; s++)
        groups_before[s + 1] = groups_before[s] + ((starts[s + 1] - starts[s]) * sharing + size - 1) / size;
    int tasks = attention->kv_heads * groups_before[segments], expected = -1;
    EACH_TASK(pass, task, tasks) {
        QueryGroup group = group_of(pass, attention, groups_before, task);
        QueryGroup next = group_of(pass, attention, groups_before, MIN(task + 1, tasks - 1));
        attend_queries(pass, attention, &group, &next.reach, task == expected);
        expected = task + 1;
    }
}

// In the last layer that keeps anything, rows without logits owe only their keys and values.
static void run_attention(Pass *pass, const Attention *attention, const float *norm, int is_last_stateful) {
    const Workspace *work = pass->work;
    int narrows = is_last_stateful && pass->batch->with_logits.count < pass->live.count;
    Product products[] = {
        {attention->key, work->key}, {attention->value, work->value}, {attention->query, work->query}};
    project(pass, products, narrows ? 2 : 3, work->residual, norm);
    if (attention->key) store_rows(pass, attention);
    if (narrows) {
        keep_logit_rows(pass);
        project(pass, &(Product){attention->query, work->query}, 1, work->residual, norm);
    }
    attend(pass, attention);
    project_update(pass, attention->output);
}
