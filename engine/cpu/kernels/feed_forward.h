// MLPs, alone or as a mixture of experts (MoE).
#pragma once

#include "projection.h"

// A task reads up to so many panels of the gate, then as many of the up matrix. Changing between the two
// at every panel costs a pass of one row about 5%.
#define RUN_PANELS 4

INLINE floats activate(const Mlp *mlp, floats gate, floats up) {
    floats slope = splat(1.0f);
    if (mlp->activation == SQUARED_RELU) return either(gate < 0, (floats){0}, gate * gate) * up;
    // (1 + tanh(x)) / 2 is sigmoid(2x).
    if (mlp->activation == GELU_TANH) slope = 1.59576912f + 0.07135481627f * gate * gate;
    if (mlp->activation == CLAMPED_SWIGLU) {
        floats limit = splat(mlp->swiglu_limit);
        gate = either(gate > limit, limit, gate);
        up = either(up > limit, limit, either(up < -limit, -limit, up)) + 1.0f;
        slope = splat(mlp->swiglu_alpha);
    }
    return gate * sigmoid(gate * slope) * up;
}

// Into how many runs a hidden layer's panels are split. Every thread gets the same number.
static int count_runs(const Pass *pass, const Mlp *mlp) {
    int panels = mlp->gate->matrix.panels, threads = pass->member.threads;
    int each = (panels + RUN_PANELS * threads - 1) / (RUN_PANELS * threads);
    return MIN(panels, threads * MAX(each, TASKS_A_THREAD));
}

// Turns one panel of the gate's sums into the hidden layer. `up` is the MLP's up product.
static void activate_panel(const Pass *pass, const Mlp *mlp, const Product *up, int panel,
                           const int32_t *rows, int count, Sums *gates) {
    _Alignas(CACHE_LINE) Sums ups[ROW_BLOCK];
    const Sums ones = {splat(1.0f), splat(1.0f)};
    if (mlp->up) compute_panel(pass, up, panel, rows, count, ups);
    for (int r = 0; r < count; r++) {
        const floats *factors = mlp->up ? ups[r] : ones;
        if (mlp->reads_layer_input) {
            int stride = stride_of(pass->model->layer_inputs->projection);
            float *inputs = line(pass->work->layer_inputs, pass->live.rows[rows[r]], stride);
            factors = (const floats *)(inputs + mlp->layer_input_at + panel * PANEL);
        }
        for (int half = 0; half < 2; half++) gates[r][half] = activate(mlp, gates[r][half], factors[half]);
    }
}

// Line `r` of the gate's output gets one run of the hidden layer of `rows[r]`.
// `products` are the gate and up.
static void write_hidden_run(const Pass *pass, const Mlp *mlp, const Product *products, int run,
                             const int32_t *rows, int count) {
    _Alignas(CACHE_LINE) Sums gates[ROW_BLOCK];
    int panels = mlp->gate->matrix.panels, runs = count_runs(pass, mlp), stride = stride_of(mlp->gate);
    for (int row = 0; row < count; row += ROW_BLOCK) {
        int size = MIN(ROW_BLOCK, count - row), end = (run + 1) * panels / runs;
        for (int first = run * panels / runs, held; first < end; first += held) {
            held = MIN(end - first, ROW_BLOCK / size);
            for (int i = 0; i < held; i++)
                compute_panel(pass, products, first + i, rows + row, size, gates + i * size);
            for (int i = 0; i < held; i++) {
                activate_panel(pass, mlp, products + 1, first + i, rows + row, size, gates + i * size);
                store_panel(gates + i * size, size, line(products->output, row, stride) + (first + i) * PANEL,
                            stride);
            }
        }
    }
}

static void run_mlp(Pass *pass, const Mlp *mlp, const float *norm) {
    const Workspace *work = pass->work;
    Product products[] = {{mlp->gate, work->mixed}, {mlp->up}};
    encode(pass, products, 2, work->residual, pass->live.count, norm);
    int runs = count_runs(pass, mlp);
    EACH_TASK(pass, run, runs) write_hidden_run(pass, mlp, products, run, work->counting, pass->live.count);
    project_update(pass, mlp->down);
}

// Overwrites the router's logits.
static void choose_experts(const Moe *moe, float *scores, Choice *choices) {
    int count = moe->count;
    float peak = -INFINITY, total = 0, chosen_total = 1e-20f, ranks[count];
    for (int e = 0; e < count; e++) peak = MAX(peak, scores[e]);
    EACH_VECTOR(e, count) {
        floats logits = AT(floats, scores + e);
        AT(floats, scores + e) = moe->sigmoid ? sigmoid(logits) : exp_nonpositive(logits - peak);
    }
    for (int e = 0; e < count; e++) {
        total += scores[e];
        // With a NaN among them, the choices must still be distinct experts.
        ranks[e] = isnan(scores[e]) ? 0 : scores[e] + moe->choice_bias[e];
    }
    for (int k = 0; k < moe->top_k; k++) {
        int best = 0;
        for (int e = 1; e < count; e++) best = ranks[e] > ranks[best] ? e : best;
        ranks[best] = -INFINITY;
        choices[k] = (Choice){.expert = best, .weight = scores[best] * moe->scales[best]};
        chosen_total += scores[best];
    }
    float divisor = moe->renormalize ? chosen_total : moe->sigmoid ? 1.0f : total;
    for (int k = 0; k < moe->top_k; k++) choices[k].weight /= divisor;
}

// A row that has chosen other experts than the pinned ones takes those, and leaves its own in their place.
static void pin_choices(const Moe *moe, int row, Choice *choices) {
    int top_k = moe->top_k, shared = 0;
    int32_t *experts = moe->pinned_experts + row * top_k;
    for (int k = 0; k < top_k; k++)
        for (int other = 0; other < top_k; other++) shared += choices[k].expert == experts[other];
    for (int k = 0; shared < top_k && k < top_k; k++) {
        Choice pinned = {.expert = experts[k], .weight = moe->pinned_weights[row * top_k + k]};
        experts[k] = choices[k].expert;
        choices[k] = pinned;
    }
}

// A counting sort, so that each expert's weights are read once for all of its rows.
static void sort_choices(const Workspace *work, const Moe *moe, int choices) {
    int next[moe->count], assignments = 0;
    memset(next, 0, sizeof next);
    for (int i = 0; i < choices; i++) next[work->choices[i].expert]++;
    for (int e = 0, first = 0; e < moe->count; e++) {
        int count = next[e];
        if (count) work->assignments[assignments++] = (Assignment){e, first, count};
        next[e] = first, first += count;
    }
    for (int i = 0; i < choices; i++) {
        int place = work->choices[i].place = next[work->choices[i].expert]++;
        work->chosen_rows[place] = i / moe->top_k;
    }
    *work->assignment_count = assignments;
}

// A loop's task count can't depend on the routing, so there is a task for each part of the most experts
// that could be in use, and the real parts are spread evenly over them. Null for a task that has none.
static const Assignment *assignment_of(const Workspace *work, int task, int most, int parts, int *part) {
    int64_t used = *work->assignment_count, item = task * used / most;
    *part = item % parts;
    return (task + 1) * used / most > item ? work->assignments + item / parts : NULL;
}

// `work->expert_outputs` gets the result of each choice, by place.
static void run_experts(Pass *pass, const Moe *moe, const float *norm) {
    const Workspace *work = pass->work;
    const Mlp *any = moe->experts[0];
    int choices = pass->live.count * moe->top_k, most = MIN(choices, moe->count);
    int runs = count_runs(pass, any), run, panel;
    Product hidden[] = {{any->gate}, {any->up}}, down = {any->down};

    encode(pass, hidden, 2, work->residual, pass->live.count, norm);
    EACH_TASK(pass, task, most * runs) {
        const Assignment *share = assignment_of(work, task, most, runs, &run);
        if (!share) continue;
        const Mlp *expert = moe->experts[share->expert];
        hidden[0].linear = expert->gate, hidden[1].linear = expert->up;
        hidden[0].output = line(work->mixed, share->first, stride_of(any->gate));
        write_hidden_run(pass, expert, hidden, run, work->chosen_rows + share->first, share->count);
    }
    encode(pass, &down, 1, work->mixed, choices, NULL);
    EACH_TASK(pass, task, most * any->down->matrix.panels) {
        const Assignment *share = assignment_of(work, task, most, any->down->matrix.panels, &panel);
        if (!share) continue;
        down.linear = moe->experts[share->expert]->down;
        down.output = line(work->expert_outputs, share->first, pass->model->width);
        write_panel(pass, &down, panel, work->counting + share->first, share->count);
    }
}

static void run_moe(Pass *pass, const Moe *moe, const float *norm) {
    const Workspace *work = pass->work;
    int width = pass->model->width, top_k = moe->top_k;
    Product routing[] = {{moe->router, work->key}, {moe->shared_gate, work->gate}};
    project(pass, routing, 2, work->residual, moe->router_norm ? moe->router_norm : norm);
    EACH_ROW(pass, place) {
        float *logits = line(work->key, place, stride_of(moe->router));
        choose_experts(moe, logits, work->choices + place * top_k);
        if (moe->pinned_experts)
            pin_choices(moe, pass->live.rows[place], work->choices + place * top_k);
    }
    EACH_TASK(pass, task, 1) sort_choices(work, moe, pass->live.count * top_k);
    run_experts(pass, moe, moe->input_norm ? moe->input_norm : norm);
    if (moe->shared) run_mlp(pass, moe->shared, norm);

    EACH_ROW(pass, place) {
        float sum[width], *update = line(work->update, place, width);
        memset(sum, 0, sizeof sum);
        const Choice *choices = work->choices + place * top_k;
        for (int k = 0; k < top_k; k++)
            add_scaled(sum, line(work->expert_outputs, choices[k].place, width), width, choices[k].weight);
        normalize(pass, sum, moe->output_norm, width, sum);
        if (moe->shared)
            add_scaled(sum, normalize(pass, update, moe->shared_output_norm, width, update), width,
                       moe->shared_gate ? scalar_sigmoid(work->gate[place * PANEL]) : 1.0f);
        memcpy(update, sum, sizeof sum);
    }
}
