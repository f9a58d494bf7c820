// One pass's input and its memory. cffi reads this file, so it has no directives.

enum { MAX_POOLS = 4, MAX_PRODUCTS = 4 };

typedef struct {
    int32_t position, slot;
} Save;

// A `StatePlan`. A step is a token that the recurrence goes over: the replayed ones, then the segment's.
typedef struct {
    const Save *saves;
    int32_t save_count;
    int32_t source;  // -1 before any token.
    int32_t position, ring, keep_from;
    int32_t first_step;  // In `Workspace.steps`.
} StatePlan;

typedef struct {
    const int32_t *blocks[MAX_POOLS];
    const int32_t *rope_axes;  // Which of a row's RoPE positions each frequency reads. Past these, the first.
    int32_t rope_axis_count;
    int32_t start, end, first_row;
    int32_t adapter;            // -1 for the base model.
    int32_t all_bidirectional;  // Full attention honours `last_seen` too, as sliding attention always does.
    StatePlan state;
} Segment;

typedef struct {
    int32_t token;  // -1 where the residual already holds the row's embedding.
    int32_t segment, position;
    int32_t last_seen;  // The end of the row's bidirectional span, or its own position.
    int32_t rope_positions[3];
} Row;

// Some of a pass's rows, in order. Activations are indexed by place in this list.
typedef struct {
    const int32_t *rows;
    const int32_t *starts;  // Segment `s` has the places from `starts[s]` up to `starts[s + 1]`.
    int32_t count;
} Selection;

typedef struct {
    const Segment *segments;
    const Row *rows;
    Selection all, with_logits;
    float *deepstack;  // [layer][row]: what images add to the residual after each of the first layers.
    int32_t segment_count, deepstack_count;
} Batch;

// One of the experts that a row goes to. `place` is its index among all choices, sorted by expert.
typedef struct {
    int32_t expert, place;
    float weight;
} Choice;

// An expert's choices, by place.
typedef struct {
    int32_t expert, first, count;
} Assignment;

// Memory that passes reuse. The outputs of a projection lie whole panels apart.
typedef struct {
    float *residual, *update;
    float *query, *key, *value, *gate;  // Outputs of a sublayer's first projections.
    float *mixed;                       // The input of its last one.
    float *rotations, *layer_inputs, *steps, *expert_outputs;
    float *encoded[MAX_PRODUCTS], *low_rank[MAX_PRODUCTS];
    Choice *choices;
    int32_t *chosen_rows;  // By place.
    Assignment *assignments;
    int32_t *assignment_count;
    const int32_t *counting;  // 0, 1, 2, ...
    int32_t threads;
} Workspace;
