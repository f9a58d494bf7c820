// Matrix products, as linear.c exports them. cffi reads this file, so it has no directives.

// How a matrix's codes are stored and multiplied. quant_formats.h has the details.
typedef enum {
    UINT2,
    UINT3,
    UINT4,
    UINT5,
    UINT6,
    UINT8,
    UINT8_ASYMMETRIC,
    SMALL_TABLE,
    SHORT_TABLE,
    WIDE_TABLE,
    INT16,
    FLOAT8,
    FLOAT32
} Format;

typedef enum { FLOAT32_FACTOR, FLOAT16_FACTOR, EXPONENT_FACTOR } FactorType;

// A number for each group of weights: the product of a coarse and a fine factor. Either may be null.
typedef struct {
    const void *coarse;  // [panel][span][output]
    const int8_t *fine;  // [panel][group][output]
    int32_t type, span;  // Of the coarse factors.
} Factors;

// A weight is scale * (level - zero) - minimum. Its level is its code, or its code's entry in `table`.
typedef struct {
    void *codes;
    Factors scales, minimums;
    const int32_t *order;  // The input that each column reads, or null if they are in order.
    int8_t table[16];
    int32_t format, zero;
    int32_t inputs, outputs, panels;
} Matrix;

// Rows of activations, encoded for a matrix. `data` has room for 4 * rows * inputs bytes.
typedef struct {
    void *data;
    int32_t rows;
} Input;

// Whether rows that were encoded for one matrix serve the other too.
int same_encoding(const Matrix *a, const Matrix *b);

void encode_row(const Matrix *matrix, const float *source, Input input, int row);

// Sets `sums`, as [count][PANEL], to one panel's outputs for the listed rows. Outputs past the matrix's
// last are zero. A row's result is the same, bit for bit, in any company.
void multiply_panel(const Matrix *matrix, int panel, Input input, const int32_t *rows, int count, void *sums);

// The weights of one output, such as a token's embedding.
void decode_row(const Matrix *matrix, int output, float *target);

// The rest is for the packer.

typedef struct {
    int32_t bits;    // Of a stored code.
    int32_t group;   // How many consecutive weights share a scale.
    int32_t center;  // The only zero that the format takes, unless it `has_minimums`.
    int32_t has_minimums;
    int32_t level_bits;  // Of what is multiplied: the code, or its entry in the table.
    int32_t is_table;
} FormatInfo;

FormatInfo format_info(int format);

int panel_outputs(void);

// A number that differs between instruction sets which pack codes differently.
int packing_variant(void);

// The room that a matrix's codes need.
size_t codes_size(const Matrix *matrix);

// Fills `count` panels from `codes`, which are [output][input], with at least a byte for each.
void pack_codes(const Matrix *matrix, int first_panel, int count, const void *codes);

// Each rounds `groups` groups of 32 weights. A scale or minimum is a float16, as its bits.
void quantize_to_uint4(const float *weights, int groups, uint8_t *codes, int16_t *scales, int16_t *minimums);
void quantize_to_uint8(const float *weights, int groups, uint8_t *codes, int16_t *scales);

// A row has an exponent for each `int16_span()` inputs. Its last span may be short.
int int16_span(void);
void quantize_to_int16(const float *weights, int rows, int inputs, int16_t *codes, uint8_t *exponents);
