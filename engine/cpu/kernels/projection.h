// Projections over a pass's rows, with their biases and each row's LoRA adapter.
#pragma once

#include "pass.h"

#define ROW_BLOCK 256  // The most rows that go through a panel at once.
#define WRITE_AHEAD 8

typedef floats Sums[2];

// A projection, and the rows made ready for it.
typedef struct {
    const Linear *linear;
    float *output;
    Input input;
    float *low_rank;  // [row][max_rank]: each row through its adapter's first matrix.
} Product;

INLINE int stride_of(const Linear *linear) { return linear->matrix.panels * PANEL; }

static const Lora *adapter_of(const Pass *pass, const Linear *linear, int place) {
    int adapter = segment_of(pass, row_at(pass, place))->adapter;
    return adapter >= 0 && linear->adapters[adapter].rank ? linear->adapters + adapter : NULL;
}

static void reduce_rank(const Lora *lora, const float *source, int inputs, float *target) {
    for (int rank = 0; rank < lora->rank; rank++) {
        const float *weights = lora->down + (size_t)rank * inputs;
        floats left = {0}, right = {0};
        for (int i = 0; i < inputs; i += PANEL) {
            left = multiply_add(AT(floats, weights + i), AT(floats, source + i), left);
            right = multiply_add(AT(floats, weights + i + LANES), AT(floats, source + i + LANES), right);
        }
        target[rank] = lane_sum(left + right);
    }
}

// Makes `rows` lines of `source` ready for the products, after `norm` if there is one. Drops the products
// that have no projection, and returns how many are left.
static int encode(Pass *pass, Product *products, int count, float *source, int rows, const float *norm) {
    int kept = 0, encodes[MAX_PRODUCTS];
    for (int i = 0; i < count; i++) {
        if (!products[i].linear) continue;
        products[kept] = products[i];
        int first = 0;
        while (first < kept && !same_encoding(&products[first].linear->matrix, &products[i].linear->matrix))
            first++;
        encodes[kept] = first == kept;
        products[kept].input = (Input){pass->work->encoded[first], rows};
        products[kept].low_rank = pass->work->low_rank[kept];
        kept++;
    }
    int inputs = products->linear->matrix.inputs;
    EACH_TASK(pass, row, rows) {
        float normalized[pass->model->width];
        const float *values = normalize(pass, line(source, row, inputs), norm, inputs, normalized);
        for (int i = 0; i < kept; i++) {
            const Linear *linear = products[i].linear;
            if (encodes[i]) encode_row(&linear->matrix, values, products[i].input, row);
            const Lora *lora = linear->adapters ? adapter_of(pass, linear, row) : NULL;
            if (lora)
                reduce_rank(lora, values, inputs, line(products[i].low_rank, row, pass->model->max_rank));
        }
    }
    return kept;
}

// One panel's outputs for up to ROW_BLOCK listed rows.
static void compute_panel(const Pass *pass, const Product *product, int panel, const int32_t *rows, int count,
                          Sums *sums) {
    const Linear *linear = product->linear;
    multiply_panel(&linear->matrix, panel, product->input, rows, count, sums);
    for (int r = 0; linear->bias && r < count; r++) {
        sums[r][0] += AT(floats, linear->bias + panel * PANEL);
        sums[r][1] += AT(floats, linear->bias + panel * PANEL + LANES);
    }
    for (int r = 0; linear->adapters && r < count; r++) {
        const Lora *lora = adapter_of(pass, linear, rows[r]);
        if (!lora) continue;
        const float *reduced = line(product->low_rank, rows[r], pass->model->max_rank);
        const float *up = lora->up + (size_t)panel * lora->rank * PANEL;
        Sums change = {0};
        for (int rank = 0; rank < lora->rank; rank++, up += PANEL)
            add_products(change, AT(floats, up), AT(floats, up + LANES), reduced[rank]);
        sums[r][0] += change[0], sums[r][1] += change[1];
    }
}

// Copies one panel's sums to lines that are `stride` apart. The hardware would fetch those one at a time.
static void store_panel(const Sums *sums, int count, float *lines, int stride) {
    for (int r = -WRITE_AHEAD; r < count; r++) {
        if (r + WRITE_AHEAD < count) prefetch_bytes(line(lines, r + WRITE_AHEAD, stride), sizeof(Sums), 1);
        if (r >= 0) memcpy(line(lines, r, stride), sums[r], sizeof(Sums));
    }
}

// Line `r` of the product's output gets one panel of the outputs of `rows[r]`.
static void write_panel(const Pass *pass, const Product *product, int panel, const int32_t *rows, int count) {
    _Alignas(CACHE_LINE) Sums sums[ROW_BLOCK];
    for (int first = 0; first < count; first += ROW_BLOCK) {
        int size = MIN(ROW_BLOCK, count - first);
        compute_panel(pass, product, panel, rows + first, size, sums);
        int stride = stride_of(product->linear);
        store_panel(sums, size, line(product->output, first, stride) + panel * PANEL, stride);
    }
}

// Runs the live rows of `source` through several projections in one loop.
static void project(Pass *pass, Product *products, int count, float *source, const float *norm) {
    count = encode(pass, products, count, source, pass->live.count, norm);
    int panels = 0;
    for (int i = 0; i < count; i++) panels += products[i].linear->matrix.panels;
    EACH_TASK(pass, panel, panels) {
        const Product *product = products;
        while (panel >= product->linear->matrix.panels) panel -= product++->linear->matrix.panels;
        write_panel(pass, product, panel, pass->work->counting, pass->live.count);
    }
}

// A sublayer's last step.
static void project_update(Pass *pass, const Linear *output) {
    project(pass, &(Product){output, pass->work->update}, 1, pass->work->mixed, NULL);
}
