// A model as Python hands it to the kernels. cffi reads this file, so it has no directives.

// A PEFT adapter's share of one projection. A rank of zero leaves the projection as it is.
typedef struct {
    const float *down;  // [rank][input]
    const float *up;    // [panel][rank][output]
    int32_t rank;
} Lora;

typedef struct {
    Matrix matrix;
    const float *bias;     // Null, or padded to whole panels.
    const Lora *adapters;  // Null, or one for each adapter.
} Linear;

// One layer's share of a pool of blocks. Pool 0 is the main one, and the others are windows.
typedef struct {
    char *blocks;
    int32_t pool, block_bytes;
} Cache;

typedef struct {
    const float *frequencies;
    int32_t count;   // Of frequencies. A head's first 2 * count numbers are rotated.
    int32_t offset;  // Where its cosines and sines start in a row of `Workspace.rotations`.
    float scale;
} Rope;

typedef struct {
    const Linear *query, *output;
    const Linear *key, *value;  // No key: another layer fills the cache. No value: it is the key, unrotated.
    const float *query_norm, *key_norm, *value_norm;  // Each may be null.
    const float *sinks;  // Null, or for each head a score that joins the softmax and has no value.
    const Rope *rope;    // May be null.
    const Cache *cache;
    int32_t heads, kv_heads, head_dim, window;
    int32_t sliding;  // By the model's design, though the window may span the whole context.
    int32_t gated;    // Each head's query is followed by a sigmoid gate for its output.
    float scale;
    float scale_growth, scale_period;  // The scale grows with the logarithm of the periods gone by.
} Attention;

// A causal convolution of each channel by itself.
typedef struct {
    const float *weights;  // [tap][channel], from the oldest input to the newest.
    const float *bias;
    int32_t taps, channels;
} Convolution;

// output(gate * convolution(key * value)). The convolution's inputs are paged like KV.
typedef struct {
    const Linear *key, *gate, *value, *output;
    Convolution convolution;
    const Cache *cache;
} ShortConvolution;

typedef enum { DELTA_RULE, MAMBA2 } UpdateRule;

// Linear attention: each head's state decays, gains the product of a key and a value, and is queried.
typedef struct {
    const Linear *input;  // Queries, keys and values, before their convolution.
    const Linear *gate, *time_step, *output;
    const Linear *strength;  // The delta rule's beta.
    Convolution convolution;
    const float *decay_rates, *time_step_bias;
    const float *skip;  // Mamba's D.
    const float *norm;
    float *slots;  // [slot]: [head][value / PANEL][key][value % PANEL], then the convolution's last inputs.
    float *rings;  // [ring][position]: the convolution's input, each head's decay, each head's strength.
    int32_t slot_size, step_size;  // In floats: a slot, and one position of a ring.
    int32_t rule, key_heads, value_heads, key_dim, value_dim, norm_size;
    int32_t queries_at, keys_at, values_at;  // Among the channels.
    float min_time_step, max_time_step;
} Recurrence;

typedef enum { SILU, GELU_TANH, SQUARED_RELU, CLAMPED_SWIGLU } Activation;

// down(activation(gate) * up)
typedef struct {
    const Linear *gate, *down;
    const Linear *up;            // May be null.
    int32_t activation;
    int32_t reads_layer_input;   // In place of `up`, the row's per-layer input, from `layer_input_at` on.
    int32_t layer_input_at;
    float swiglu_alpha, swiglu_limit;
} Mlp;

typedef struct {
    const Linear *router;
    const Mlp **experts;
    const Mlp *shared;          // Null, or an expert for every row.
    const Linear *shared_gate;  // Null, or the logit of the shared expert's weight.
    const float *choice_bias;   // Added to the experts' scores for the choice alone.
    const float *scales;        // Of each expert's weight.
    const float *router_norm, *input_norm;          // Null where they are the sublayer's.
    const float *output_norm, *shared_output_norm;  // May be null.
    int32_t *pinned_experts;  // Null, but for the start-up check: [row][top_k], as `Pin` in routing.py.
    const float *pinned_weights;
    int32_t count, top_k;
    int32_t sigmoid;      // Scores are sigmoids, not a softmax.
    int32_t renormalize;  // The chosen experts' weights sum to one.
} Moe;

typedef enum { ATTENTION, SHORT_CONVOLUTION, RECURRENCE, MLP, MOE } SublayerKind;

// A mixer or a feed-forward part, as the residual stream sees it:
// residual = (residual + update_scale * output_norm(part(input_norm(residual)))) * residual_scale
typedef struct {
    const void *part;
    const float *input_norm, *output_norm;  // Each may be null.
    int32_t kind;
    int32_t ends_layer;  // The index of the layer whose last sublayer this is, or -1.
    float update_scale, residual_scale;
} Sublayer;

// Per-layer inputs: (norm(projection(embedding) * projection_scale) + the token's own) * scale.
typedef struct {
    const Linear *projection;
    const float *norm;
    int32_t size;  // For each layer.
    float projection_scale, scale;
} LayerInputs;

typedef struct {
    const Sublayer *sublayers;
    const Rope **ropes;
    const LayerInputs *layer_inputs;  // May be null.
    const float *final_norm;
    const Linear *head;
    int32_t sublayer_count, rope_count, width;
    int32_t last_stateful;  // After this sublayer none keeps anything, so only the logit rows go on.
    int32_t rotation_size, max_rank, ring_tokens;
    float epsilon, embedding_scale, logit_scale;
    float logit_cap;  // Zero for none.
} Model;
