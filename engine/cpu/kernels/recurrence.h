// The gated delta rule and Mamba2, which follow a segment's `StatePlan`.
//
// Tokens are folded in one at a time, in float32, so that the state has the same bits however they were
// chunked or replayed. That is quick because a state's columns don't depend on each other: a strip of
// PANEL columns stays in the L1 cache while all of a segment's tokens go by.
#pragma once

#include "convolution.h"

INLINE int state_size(const Recurrence *mixer) {
    return mixer->value_heads * mixer->key_dim * mixer->value_dim;
}

INLINE float *slot_at(const Recurrence *mixer, int slot) {
    return line(mixer->slots, slot, mixer->slot_size);
}

static float *ring_at(const Pass *pass, const Recurrence *mixer, const Segment *segment, int position) {
    int tokens = pass->model->ring_tokens;
    return line(mixer->rings, segment->state.ring * tokens + position % tokens, mixer->step_size);
}

// Laid out like a ring's position, but after the convolution.
static float *step_at(const Pass *pass, const Recurrence *mixer, const Segment *segment, int position) {
    return line(pass->work->steps, segment->state.first_step + position - segment->state.position,
                mixer->step_size);
}

INLINE int place_of(const Segment *segment, int position) {
    return segment->first_row + position - segment->start;
}

// Convolves a head's worth of channels for every step, and keeps their inputs in the saves and the ring.
static void convolve_steps(const Pass *pass, const Recurrence *mixer, const Segment *segment, int first) {
    const StatePlan *plan = &segment->state;
    int channels = mixer->convolution.channels, size = MIN(mixer->key_dim, channels - first);
    int earlier = mixer->convolution.taps - 1, steps = segment->end - plan->position;
    size_t bytes = size * sizeof(float);

    // A copy, because a save may overwrite the source.
    float before[earlier][size];
    const float *inputs[earlier + steps];
    memset(before, 0, sizeof before);
    for (int i = 0; i < earlier; i++) {
        if (plan->source >= 0)
            memcpy(before[i], slot_at(mixer, plan->source) + state_size(mixer) + i * channels + first, bytes);
        inputs[i] = before[i];
    }
    for (int step = 0, position = plan->position; step < steps; step++, position++) {
        inputs[earlier + step] =
            first + (position < segment->start
                         ? ring_at(pass, mixer, segment, position)
                         : line(pass->work->value, place_of(segment, position), stride_of(mixer->input)));
    }

    for (int step = 0; step < steps; step++) {
        float *output = step_at(pass, mixer, segment, plan->position + step) + first;
        const float *ahead = inputs[earlier + MIN(step + 2, steps - 1)];
        EACH_VECTOR(i, size) {
            __builtin_prefetch(ahead + i);
            floats x = convolve(&mixer->convolution, inputs + step, first, i);
            AT(floats, output + i) = x * sigmoid(x);
        }
        if (mixer->rule == DELTA_RULE && first < mixer->values_at) {
            // Keys have unit length, and queries that over the root of their size.
            float squared_length = sum_of_squares(output, size) + 1e-6f;
            scale_by(output, size, 1.0f / sqrtf(squared_length * (first < mixer->keys_at ? size : 1)));
        }
    }

    for (const Save *save = plan->saves; save < plan->saves + plan->save_count; save++)
        for (int i = 0; i < earlier; i++)
            memcpy(slot_at(mixer, save->slot) + state_size(mixer) + i * channels + first,
                   inputs[save->position - plan->position + i], bytes);
    for (int position = MAX(plan->keep_from, segment->start); position < segment->end; position++)
        memcpy(ring_at(pass, mixer, segment, position) + first,
               inputs[earlier + position - plan->position], bytes);
}

// Finds each head's decay and strength for every step, and keeps them in the ring.
static void gate_steps(const Pass *pass, const Recurrence *mixer, const Segment *segment) {
    int heads = mixer->value_heads, at = mixer->convolution.channels, stride = stride_of(mixer->time_step);
    size_t bytes = 2 * heads * sizeof(float);
    for (int position = segment->state.position; position < segment->end; position++) {
        float *gates = step_at(pass, mixer, segment, position) + at;
        float *kept = ring_at(pass, mixer, segment, position) + at;
        if (position < segment->start) {
            memcpy(gates, kept, bytes);
            continue;
        }
        for (int head = 0, i = place_of(segment, position) * stride; head < heads; head++, i++) {
            float x = pass->work->query[i] + mixer->time_step_bias[head];
            float softplus = x > 20 ? x : log1pf(expf(x));
            float time_step = MAX(mixer->min_time_step, MIN(mixer->max_time_step, softplus));
            float log_decay = -mixer->decay_rates[head] * time_step;
            // Subnormal factors are very slow on some processors.
            gates[head] = log_decay < -60 ? 0 : expf(log_decay);
            gates[heads + head] = mixer->rule == DELTA_RULE ? scalar_sigmoid(pass->work->key[i]) : time_step;
        }
        if (position >= segment->state.keep_from) memcpy(kept, gates, bytes);
    }
}

// What one token does to a strip, and what is read from the result.
typedef struct {
    const float *key, *query, *next_key;
    float decay;
    Sums written;
    Sums output, recalled;  // Under the query, and under the next key.
} Fold;

INLINE void fold(const int recalls, Fold *token, const Sums *from, Sums *to, const Sums *ahead, int size) {
    Sums output = {0}, recalled = {0};
    floats decay = splat(token->decay), left = token->written[0], right = token->written[1];
    const float *key = token->key, *query = token->query, *next_key = token->next_key;
    _Pragma("GCC unroll 4") for (int d = 0; d < size; d++) {
        __builtin_prefetch(ahead + d);
        floats a = multiply_add(from[d][0], decay, left * key[d]);
        floats b = multiply_add(from[d][1], decay, right * key[d]);
        to[d][0] = a, to[d][1] = b;
        add_products(output, a, b, query[d]);
        if (recalls) add_products(recalled, a, b, next_key[d]);
    }
    memcpy(token->output, output, sizeof output);
    memcpy(token->recalled, recalled, sizeof recalled);
}

static void scan_strip(const Pass *pass, const Recurrence *mixer, const Segment *segment, int head,
                       int column) {
    const StatePlan *plan = &segment->state;
    int size = mixer->key_dim, key_head = head / (mixer->value_heads / mixer->key_heads) * size;
    int value_at = head * mixer->value_dim + column, gates_at = mixer->convolution.channels + head;
    int stride = mixer->step_size, delta = mixer->rule == DELTA_RULE;
    size_t strip_at = (size_t)value_at * size;

    _Alignas(CACHE_LINE) Sums strip[size];
    const Sums *state =
        plan->source < 0 ? memset(strip, 0, sizeof strip) : slot_at(mixer, plan->source) + strip_at;
    const Sums *next_strip = state + size;
    const float *step = step_at(pass, mixer, segment, plan->position);
    const Save *save = plan->saves, *saves_end = save + plan->save_count;
    Fold token = {0};
    for (int d = 0; delta && d < size; d++)
        add_products(token.recalled, state[d][0], state[d][1], step[mixer->keys_at + key_head + d]);

    for (int position = plan->position;; position++, step += stride, state = strip) {
        for (; save < saves_end && save->position == position; save++)
            memmove(slot_at(mixer, save->slot) + strip_at, state, sizeof strip);
        if (position == segment->end) break;

        const floats *value = (const floats *)(step + mixer->values_at + value_at);
        token.key = step + mixer->keys_at + key_head, token.query = step + mixer->queries_at + key_head;
        token.next_key = position + 1 < segment->end ? token.key + stride : token.key;
        token.decay = step[gates_at];
        for (int half = 0; half < 2; half++)
            token.written[half] =
                (value[half] - token.decay * token.recalled[half]) * step[gates_at + mixer->value_heads];
        for (int d = 0; d < size; d += CACHE_LINE / sizeof(float))
            __builtin_prefetch(token.key + 2 * stride + d), __builtin_prefetch(token.query + stride + d);
        __builtin_prefetch((const float *)value + stride), __builtin_prefetch(step + stride + gates_at);
        if (delta)
            fold(1, &token, state, strip, next_strip, size);
        else
            fold(0, &token, state, strip, next_strip, size);

        if (position < segment->start) continue;
        float *mixed = line(pass->work->mixed, place_of(segment, position), mixer->output->matrix.inputs);
        for (int half = 0; half < 2; half++)
            ((floats *)(mixed + value_at))[half] = token.output[half] + value[half] * mixer->skip[head];
    }
}

// Mamba2 gates before the norm, and the delta rule after it.
static void gate_and_normalize(const Pass *pass, const Recurrence *mixer, int place) {
    int size = mixer->norm_size, width = mixer->output->matrix.inputs;
    for (int first = 0; first < width; first += size) {
        float *mixed = line(pass->work->mixed, place, width) + first;
        const float *gate = line(pass->work->gate, place, width) + first;
        if (mixer->rule == DELTA_RULE) normalize(pass, mixed, mixer->norm + first, size, mixed);
        EACH_VECTOR(i, size) AT(floats, mixed + i) *= AT(floats, gate + i) * sigmoid(AT(floats, gate + i));
        if (mixer->rule == MAMBA2) normalize(pass, mixed, mixer->norm + first, size, mixed);
    }
}

static void run_recurrence(Pass *pass, const Recurrence *mixer, const float *norm) {
    const Workspace *work = pass->work;
    const Segment *segments = pass->batch->segments;
    int count = pass->batch->segment_count;
    Product products[] = {{mixer->input, work->value},
                          {mixer->gate, work->gate},
                          {mixer->time_step, work->query},
                          {mixer->strength, work->key}};
    project(pass, products, 4, work->residual, norm);

    int parts = 1 + (mixer->convolution.channels + mixer->key_dim - 1) / mixer->key_dim;
    EACH_TASK(pass, task, count * parts) {
        // Segments follow each other, so that a part's weights are fetched once.
        int part = task / count;
        if (part)
            convolve_steps(pass, mixer, segments + task % count, (part - 1) * mixer->key_dim);
        else
            gate_steps(pass, mixer, segments + task % count);
    }
    EACH_TASK(pass, task, count * mixer->value_heads) {
        for (int column = 0; column < mixer->value_dim; column += PANEL)
            scan_strip(pass, mixer, segments + task / mixer->value_heads, task % mixer->value_heads, column);
    }
    EACH_ROW(pass, place) gate_and_normalize(pass, mixer, place);
    project_update(pass, mixer->output);
}
