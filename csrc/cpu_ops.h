// The CPU back ends of the kernels. Their Python launchers check shapes, types and indices first.
#pragma once

#include <cstdint>

enum class Dtype { float32, float16, bfloat16 };

// Strides count elements.
struct Matrix {
    const void* data;
    Dtype dtype;
    int64_t row_stride, column_stride;
};

struct ChoiceHead {
    Matrix hidden, weight, bias;  // bias is one column; its data may be null
    const int64_t* ids;           // [choices] if `shared`, else [rows, choices]; -1 is an absent choice
    bool shared;
    int64_t rows, hidden_size, choices;
    float scale, softcap;  // a softcap of 0 is none
    float* probs;          // [rows, choices]
};

// One head's part in a LogitTile. Its results go by row, `parts` apart.
struct TileLogits {
    float* values;      // contiguous [rows, columns]: the matmul's output, then the logits; null for no second head
    const float* bias;  // may be null
    float scale, softcap;
    float *row_max, *sum_exp;
    int32_t* top_id;  // may be null
};

// What is summed is described in kernels/scan.py.
struct LogitTile {
    TileLogits heads[2];
    float* moment;  // may be null where there is one head
    int64_t rows, columns;
    int32_t first_token;
    int64_t parts;
};

// One head's part in a GradientTile.
struct TileGradients {
    float* values;      // contiguous [rows, columns]: the matmul's output, then its gradient; null for no second head
    const float* bias;  // may be null
    float scale, softcap;
    const float *row_max, *log_sum;  // by row
    bool needed;                     // if not, `values` are left as logits
};

// The terms go by row, and are described in kernels/logit_gradients.py.
struct GradientTile {
    TileGradients heads[2];
    const float *constant, *factor;  // factor may be null where there is one head
    const int64_t* ids;              // [rows, choices]
    const float* id_grads;           // [rows, choices]
    int64_t choices, rows, columns, first_token;
};

// The operations from here on take float32 or bfloat16.

// [tokens, heads, size] with a contiguous last dimension.
struct Heads {
    void* data;
    int64_t token_stride, head_stride;
};

struct TreeAttention {
    Dtype dtype;
    Heads query, key, value, output;
    const int32_t *query_rows, *positions, *subtree_end;
    const float* sinks;  // by query head; may be null
    int64_t queries, keys, kv_heads, group, key_size, value_size;
    int32_t window;  // INT32_MAX is none
    float scale, softcap;
    float* arranged = nullptr;  // work space, for the keys and values laid out head by head
};

struct Projection {
    const void* weight;  // [outputs, inputs], each row contiguous
    int64_t stride;
    const void* bias;  // may be null
};

// output = projection(input), times activation(gate(input)) if the gate has a weight, plus output if `accumulate`.
struct Matmul {
    Dtype dtype, output_dtype;
    const void* input;                 // [tokens, inputs]
    int64_t input_stride, input_step;  // between rows, and along one. A step other than 1 needs float32 and a stride of 1
    Projection projection, gate;
    bool gelu, accumulate;
    void* output;  // contiguous [tokens, outputs]
    int64_t tokens, inputs, outputs;
    // By token, and each may be null: its row of the input, its row of the output (no two alike), and its factor.
    const int64_t *from_rows, *to_rows;
    const float* scales;
};

// Writes a matrix's transpose in float32, which is how Matmul wants a right operand that lies by rows.
struct Transpose {
    Dtype dtype;
    const void* input;  // [rows, columns], each row contiguous
    int64_t input_stride, rows, columns;
    float* output;  // contiguous [columns, rows]
};

// All contiguous.
struct DeltaRule {
    Dtype dtype;
    const void* input;              // [tokens, channels]: queries, keys and values, before the convolution
    const float* filter;            // [taps, channels]
    const float *log_decay, *beta;  // [tokens, heads]
    const int32_t *loads, *stores;  // by token: the slot that it starts from, and the one that keeps its state; 0 is none
    float* states;                  // [slots, heads, a head's state]; slot 0 is the running one
    void* output;                   // [tokens, heads, value_size]
    int64_t tokens, key_heads, heads, key_size, value_size, taps;
};

// Contiguous rows. output = residual + norm(input) * (offset + weight); residual may be null.
struct RmsNorm {
    Dtype dtype;
    const void *input, *weight, *residual;
    void* output;
    int64_t hidden_size;
    float eps, offset;
};

// In place. cos and sin are contiguous [tokens, rotated].
struct Rotary {
    Dtype dtype;
    Heads states;
    const void *cos, *sin;
    int64_t heads, rotated;
};

// Contiguous rows, in place: gate = activation(gate) * up.
struct GatedActivation {
    Dtype dtype;
    void* gate;
    const void* up;
    int64_t columns;
    bool gelu;  // its tanh form; otherwise SiLU
};

constexpr int max_choices = 256;
constexpr int attention_key_block = 64;
constexpr int matmul_tokens = 128, matmul_outputs = 96, matmul_depth = 1024;  // the largest block; depth is in words

// One instruction set's loops. Most do the rows [first, last) of their operation. Scratch is aligned to 64 bytes.
struct VectorLoops {
    // scratch: (1 + choices) * hidden_size floats
    void (*choose)(const ChoiceHead&, int64_t first, int64_t last, float* scratch);
    void (*sum_rows)(const LogitTile&, int64_t first, int64_t last);
    void (*differentiate_rows)(const GradientTile&, int64_t first, int64_t last);

    int attention_rows;                                // the most (query, head) rows in one call of `attend`
    int64_t (*attention_words)(const TreeAttention&);  // the size of `arranged`
    // Fills `arranged`, two neighbouring keys (a couple) at a time.
    void (*arrange_keys)(const TreeAttention&, int64_t first_couple, int64_t last_couple);
    // scratch: (key_size + value_size + attention_key_block) * attention_rows floats
    void (*attend)(const TreeAttention&, int64_t kv_head, int64_t first, int64_t last, float* scratch);

    int64_t (*matmul_words)(const Matmul&);  // in a panel, for each token (see panel.h)
    // For a block of tokens. panels: matmul_tokens * matmul_words floats
    void (*make_panels)(const Matmul&, int64_t token, float* panels);
    // scratch: (2 * matmul_tokens + matmul_depth) * matmul_outputs floats
    void (*multiply_block)(const Matmul&, int64_t token, int64_t output, const float* panels, float* scratch);
    void (*transpose_rows)(const Transpose&, int64_t first, int64_t last);

    // scratch: 2 * key_size + value_size floats
    void (*recur)(const DeltaRule&, int64_t head, float* scratch);
    void (*normalise)(const RmsNorm&, int64_t first, int64_t last);
    void (*rotate)(const Rotary&, int64_t first, int64_t last);
    void (*activate)(const GatedActivation&, int64_t first, int64_t last);
};

// The best set that this processor has, or a lesser one named in MMLU_FAST_CPU_ISA.
const char* instruction_set();

void choice_softmax(const ChoiceHead& head, int threads);
void sum_logits(const LogitTile& tile, int threads);
void logit_gradients(const GradientTile& tile, int threads);
void tree_attention(TreeAttention attention, int threads);
void linear(const Matmul& matmul, int threads);
void transpose(const Transpose& matrix, int threads);
void gated_delta_rule(const DeltaRule& rule, int threads);
void rms_norm(const RmsNorm& norm, int64_t rows, int threads);
void rotary(const Rotary& rotation, int64_t tokens, int threads);
void gated_activation(const GatedActivation& activation, int64_t rows, int threads);
