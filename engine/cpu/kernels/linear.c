// Matrix products. A panel is read from memory once, a chunk at a time, and each chunk is multiplied
// with all rows while it is in the L1 cache.

#include "linear_chunk.h"
#include "quant_packing.h"

INLINE void multiply(const FormatInfo format, const Matrix *matrix, int panel, Input input,
                     const int32_t *rows, int count, floats sums[][2]) {
    Chunk chunk;
    chunk.table = biased_table(format, matrix);
    chunk.codes = matrix->codes, chunk.stream_size = stream_bytes(format, matrix);
    // With a constant type and span, finding a chunk's scale takes no division.
    Factors by_chunk = {matrix->scales.coarse, .type = EXPONENT_FACTOR, .span = chunk_inputs(format)};
    int is_consecutive = 1;
    for (int r = 1; r < count; r++) is_consecutive &= rows[r] == rows[0] + r;
    memset(sums, 0, count * sizeof sums[0]);
    for (int first = 0; first < matrix->inputs; first += chunk_inputs(format)) {
        chunk.groups = MIN(chunk_inputs(format), matrix->inputs - first) / format.group;
        chunk.is_regular = is_consecutive && first + chunk_inputs(format) <= matrix->inputs;
        chunk.first_group = ((size_t)panel * matrix->inputs + first) / format.group;
        chunk.records = chunk_records(format, input, first);
        if (is_scaled_by_chunk(format))
            expand_factors(by_chunk, format.group, matrix->inputs, panel, first / format.group, 1,
                           chunk.factors);
        else
            expand_scales(matrix, panel, first / format.group, chunk.groups, chunk.factors,
                          chunk.factors + MAX_CHUNK_GROUPS);
        multiply_chunk(format, &chunk, rows, count, sums);
    }
    if (operand_bytes(format) == 1)
        for (int r = 0; r < count; r++)
            BOTH sums[r][half] *= row_scales(format, input, matrix->inputs)[rows[r]];
}

#define SPECIALIZE(name, ...)                                                                      \
    static void multiply_##name(const Matrix *matrix, int panel, Input input, const int32_t *rows, \
                                int count, floats sums[][2]) {                                     \
        multiply(formats[name], matrix, panel, input, rows, count, sums);                          \
    }
FORMATS(SPECIALIZE)

void multiply_panel(const Matrix *matrix, int panel, Input input, const int32_t *rows, int count,
                    void *sums) {
#define MULTIPLIER(name, ...) [name] = multiply_##name,
    static __typeof__(multiply_UINT4) *const multipliers[] = {FORMATS(MULTIPLIER)};
    multipliers[matrix->format](matrix, panel, input, rows, count, sums);
}

int same_encoding(const Matrix *a, const Matrix *b) {
    FormatInfo first = formats[a->format], second = formats[b->format];
    return a->inputs == b->inputs && a->order == b->order && first.group == second.group &&
           operand_bytes(first) == operand_bytes(second) && level_bias(first) == level_bias(second) &&
           is_scaled_by_chunk(first) == is_scaled_by_chunk(second);
}

void encode_row(const Matrix *matrix, const float *source, Input input, int row) {
    float reordered[matrix->order ? matrix->inputs : 1];
    if (matrix->order) {
        for (int i = 0; i < matrix->inputs; i++) reordered[i] = source[matrix->order[i]];
        source = reordered;
    }
    encode(formats[matrix->format], source, matrix->inputs, input, row);
}

// Level number `index` of one output's word.
INLINE float level_of(FormatInfo format, ints words, int half, int lane, int index) {
    if (operand_bytes(format) == 4) return ((floats)words)[lane];
    if (operand_bytes(format) == 2) return ((shorts)words)[2 * lane + index];
    if (has_raised_levels(format)) return ((bytes)words)[4 * lane + index] * level_unit(format, half);
    return (int8_t)(((bytes)words)[4 * lane + index] - level_bias(format));
}

void decode_row(const Matrix *matrix, int output, float *target) {
    FormatInfo format = formats[matrix->format];
    int panel = output / PANEL, half = output % PANEL / LANES, lane = output % LANES;
    int groups = matrix->inputs / format.group, word_inputs = 4 / operand_bytes(format);
    size_t stream_size = stream_bytes(format, matrix);
    bytes table = biased_table(format, matrix);
    for (int g = 0, column = 0; g < groups; g++) {
        floats scales[1][2], minimums[1][2] = {0};
        expand_scales(matrix, panel, g, 1, scales, minimums);
        const char *codes =
            (char *)matrix->codes + group_offset(format, stream_size, (size_t)panel * groups + g);
        for (int word = 0; word < format.group / word_inputs; word++) {
            ints words = unpack(format, codes, word, half, table);
            for (int index = 0; index < word_inputs; index++, column++)
                target[matrix->order ? matrix->order[column] : column] =
                    scales[0][half][lane] * level_of(format, words, half, lane, index) -
                    minimums[0][half][lane];
        }
    }
}
