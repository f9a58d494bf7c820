// What decoder.c exports. cffi reads this file, so it has no directives.

// Constants, which cffi can only read as variables.
extern int32_t lanes, max_threads, max_head_dim, cache_number_bytes, cache_run_blocks;

// `hidden` gets the final states of the logit rows.
void forward(const Model *model, const Workspace *work, const Batch *batch, float *hidden);

// A row gets only the panels in which its mask allows a token. `mask_rows` is -1 for a free row.
void head(const Model *model, const Workspace *work, float *hidden, int count, const uint32_t *masks,
          int mask_words, const int32_t *mask_rows, float *logits);
