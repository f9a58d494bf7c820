// A whole pass of a decoder, and its output head. Every thread runs every step.

#include "attention.h"
#include "feed_forward.h"
#include "recurrence.h"
// Last, since it needs the types.
#include "decoder_api.h"

int32_t lanes = LANES, max_threads = MAX_THREADS;

// The head's weights are the embeddings, where a row has a token.
static void embed(Pass *pass) {
    const Model *model = pass->model;
    EACH_ROW(pass, place) {
        const Row *row = row_at(pass, place);
        float *embedding = line(pass->work->residual, place, model->width);
        if (row->token >= 0) {
            decode_row(&model->head->matrix, row->token, embedding);
            scale_by(embedding, model->width, model->embedding_scale);
        }
        find_rotations(pass, row, line(pass->work->rotations, place, model->rotation_size));
    }
}

// `work->layer_inputs` starts with each token's own.
static void mix_layer_inputs(Pass *pass, const LayerInputs *inputs) {
    const Workspace *work = pass->work;
    int stride = stride_of(inputs->projection), size = inputs->size;
    project(pass, &(Product){inputs->projection, work->value}, 1, work->residual, NULL);
    EACH_ROW(pass, place) {
        float *projected = line(work->value, place, stride), *own = line(work->layer_inputs, place, stride);
        scale_by(projected, stride, inputs->projection_scale);
        for (int i = 0; i < stride; i += size)
            normalize(pass, projected + i, inputs->norm, size, projected + i);
        add_scaled(own, projected, stride, 1.0f);
        scale_by(own, stride, inputs->scale);
    }
}

static void run_sublayer(Pass *pass, const Sublayer *sublayer, int is_last_stateful) {
    const float *norm = sublayer->input_norm;
    switch (sublayer->kind) {
        case ATTENTION: run_attention(pass, sublayer->part, norm, is_last_stateful); break;
        case SHORT_CONVOLUTION: run_short_convolution(pass, sublayer->part, norm); break;
        case RECURRENCE: run_recurrence(pass, sublayer->part, norm); break;
        case MLP: run_mlp(pass, sublayer->part, norm); break;
        case MOE: run_moe(pass, sublayer->part, norm); break;
    }
    const Batch *batch = pass->batch;
    int width = pass->model->width;
    EACH_ROW(pass, place) {
        float *update = line(pass->work->update, place, width);
        float *residual = line(pass->work->residual, place, width);
        normalize(pass, update, sublayer->output_norm, width, update);
        add_scaled(residual, update, width, sublayer->update_scale);
        if (sublayer->residual_scale != 1) scale_by(residual, width, sublayer->residual_scale);
        if (sublayer->ends_layer >= 0 && sublayer->ends_layer < batch->deepstack_count) {
            int index = sublayer->ends_layer * batch->all.count + pass->live.rows[place];
            add_scaled(residual, line(batch->deepstack, index, width), width, 1.0f);
        }
    }
    if (is_last_stateful) keep_logit_rows(pass);
}

typedef struct {
    const Model *model;
    const Workspace *work;
    const Batch *batch;
    float *hidden;
} ForwardCall;

static void run_forward(Member member, void *arguments) {
    const ForwardCall *call = arguments;
    const Model *model = call->model;
    const Workspace *work = call->work;
    Pass pass = {member, model, work, call->batch, call->batch->all};
    embed(&pass);
    if (model->layer_inputs) mix_layer_inputs(&pass, model->layer_inputs);
    for (int index = 0; index < model->sublayer_count && pass.live.count; index++)
        run_sublayer(&pass, model->sublayers + index, index == model->last_stateful);
    EACH_ROW(&pass, place)
        normalize(&pass, line(work->residual, place, model->width), model->final_norm, model->width,
                  line(call->hidden, place, model->width));
}

void forward(const Model *model, const Workspace *work, const Batch *batch, float *hidden) {
    run_team(work->threads, run_forward, &(ForwardCall){model, work, batch, hidden});
}

static int allows_panel(const uint32_t *mask, int panel) {
    return (mask[panel * PANEL / 32] >> (panel * PANEL % 32) & (UINT32_MAX >> (32 - PANEL))) != 0;
}

static void write_logits(const Pass *pass, const Product *head, int panel, const int32_t *rows, int count) {
    _Alignas(CACHE_LINE) Sums sums[ROW_BLOCK];
    compute_panel(pass, head, panel, rows, count, sums);
    int vocab_size = head->linear->matrix.outputs;
    float cap = pass->model->logit_cap;
    for (int r = 0; r < count; r++) {
        for (int half = 0; half < 2; half++) {
            sums[r][half] *= pass->model->logit_scale;
            if (cap) sums[r][half] = (2 * sigmoid(sums[r][half] * (2 / cap)) - 1) * cap;
        }
        memcpy(line(head->output, rows[r], vocab_size) + panel * PANEL, sums[r],
               MIN(PANEL, vocab_size - panel * PANEL) * sizeof(float));
    }
}

typedef struct {
    const Model *model;
    const Workspace *work;
    float *hidden, *logits;
    const uint32_t *masks;
    const int32_t *mask_rows;
    int count, mask_words;
} HeadCall;

static void run_head(Member member, void *arguments) {
    const HeadCall call = *(HeadCall *)arguments;
    Pass pass = {member, call.model, call.work};
    Product product = {call.model->head, call.logits};
    encode(&pass, &product, 1, call.hidden, call.count, NULL);
    EACH_TASK(&pass, panel, call.model->head->matrix.panels) {
        for (int row = 0; row < call.count;) {
            int32_t rows[ROW_BLOCK], wanted = 0;
            for (; row < call.count && wanted < ROW_BLOCK; row++)
                if (call.mask_rows[row] < 0 ||
                    allows_panel(call.masks + (size_t)call.mask_rows[row] * call.mask_words, panel))
                    rows[wanted++] = row;
            if (wanted) write_logits(&pass, &product, panel, rows, wanted);
        }
    }
}

void head(const Model *model, const Workspace *work, float *hidden, int count, const uint32_t *masks,
          int mask_words, const int32_t *mask_rows, float *logits) {
    HeadCall call = {model, work, hidden, logits, masks, mask_rows, count, mask_words};
    run_team(work->threads, run_head, &call);
}
