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
    int64_t rows, width, choices;
    float scale, softcap;  // a softcap of 0 is none
    float* probs;          // [rows, choices]
};

// float32 [tokens, heads, size] with a contiguous last dimension.
struct Heads {
    float* data;
    int64_t token_stride, head_stride;
};

struct TreeAttention {
    Heads query, key, value, output;
    const int32_t *query_rows, *positions, *subtree_end;
    const float* sinks;  // by query head; may be null
    int64_t queries, kv_heads, group, key_size, value_size;
    int32_t window;  // INT32_MAX is none
    float scale, softcap;
};

// Contiguous float32 rows. output = residual + norm(input) * (offset + weight); residual may be null.
struct RmsNorm {
    const float *input, *weight, *residual;
    float* output;
    int64_t width;
    float eps, offset;
};

// In place. cos and sin are contiguous [tokens, rotated].
struct Rotary {
    Heads states;
    const float *cos, *sin;
    int64_t heads, rotated;
};

// Contiguous rows, in place: gate = activation(gate) * up.
struct GatedActivation {
    float* gate;
    const float* up;
    int64_t width;
    bool gelu;  // its tanh form; otherwise SiLU
};

constexpr int max_choices = 26;
constexpr int attention_key_block = 64;

// One instruction set's loops. Each does the rows [first, last) of its operation.
struct VectorLoops {
    int attention_rows;  // the most (query, head) pairs in one call of `attend`
    // scratch: (1 + choices) * width floats
    void (*choose)(const ChoiceHead&, int64_t first, int64_t last, float* scratch);
    // scratch: (key_size + value_size + attention_key_block) * attention_rows floats, aligned to 64 bytes
    void (*attend)(const TreeAttention&, int64_t kv_head, int64_t first, int64_t last, float* scratch);
    void (*normalise)(const RmsNorm&, int64_t first, int64_t last);
    void (*rotate)(const Rotary&, int64_t first, int64_t last);
    void (*activate)(const GatedActivation&, int64_t first, int64_t last);
};

// The best set that this processor has, or a lesser one named in MMLU_FAST_CPU_ISA.
const char* instruction_set();

void choice_softmax(const ChoiceHead& head, int threads);
void tree_attention(const TreeAttention& attention, int threads);
void rms_norm(const RmsNorm& norm, int64_t rows, int threads);
void rotary(const Rotary& rotation, int64_t tokens, int threads);
void gated_activation(const GatedActivation& activation, int64_t rows, int threads);
