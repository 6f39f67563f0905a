// states @ weight.T, with a bias, a gate and a residual in the same pass. Tokens lie across the lanes, so a token's
// result does not depend on its neighbours or on the number of threads.
#pragma once

#include "panel.h"

namespace {

// 4 vectors by 6 outputs are 24 sums for AVX-512's 32 registers; 2 by 6 fit in 16.
constexpr int panel_vectors = LANES == 16 ? 4 : 2, panel_tokens = panel_vectors * LANES, outputs_together = 6;
static_assert(product_tokens % panel_tokens == 0 && product_outputs % outputs_together == 0);

inline bool in_pairs(const Product& p) { return has_pair_products && p.dtype == Dtype::bfloat16 && p.width % 2 == 0; }
inline int64_t product_words(const Product& p) { return in_pairs(p) ? p.width / 2 : p.width; }

// The last panel has only as many vectors as its tokens need.
inline int vectors_from(const Product& p, int64_t token) { return least(ceil_div(p.tokens - token, LANES), panel_vectors); }

inline int64_t row_of(const int64_t* rows, int64_t token) { return rows ? rows[token] : token; }

inline void make_panels(const Product& p, int64_t first, float* panels) {
    with_type(p.dtype, [&](auto stored) {
        using T = decltype(stored);
        for (int64_t token = first; token < least(first + product_tokens, p.tokens); token += LANES) {
            const T* rows[LANES];
            for (int i = 0; i < LANES; ++i)
                rows[i] = static_cast<const T*>(p.states) + row_of(p.from_rows, least(token + i, p.tokens - 1)) * p.states_stride;
            const int64_t start = token / panel_tokens * panel_tokens;
            Floats* panel = reinterpret_cast<Floats*>(panels + (start - first) * product_words(p)) + (token - start) / LANES;
            in_pairs(p) ? to_panel<has_pair_products && sizeof(T) == 2>(rows, p.width, panel, vectors_from(p, start))
                        : to_panel<false>(rows, p.width, panel, vectors_from(p, start));
        }
    });
}

struct WeightBlock {
    const char* data;
    int64_t row_bytes, outputs, depth;
};

// sums[output][vector] += the block's products with one panel
template <bool pairs, int vectors = panel_vectors>
void add_products(const WeightBlock& block, const Floats* panel, int used, Floats* sums) {
    if constexpr (vectors > 1)
        if (used < vectors) return add_products<pairs, vectors - 1>(block, panel, used, sums);
    for (int64_t first = 0; first < block.outputs; first += outputs_together, sums += outputs_together * panel_vectors) {
        const char* rows[outputs_together];
        Floats own[outputs_together][vectors];
        UNROLLED for (int r = 0; r < outputs_together; ++r) {
            rows[r] = block.data + least(first + r, block.outputs - 1) * block.row_bytes;
            UNROLLED for (int v = 0; v < vectors; ++v) own[r][v] = Floats{};
        }
        constexpr int64_t line = 16;  // words
        for (int64_t start = 0; start < block.depth; start += line) {
            UNROLLED for (const char* row : rows) prefetch(row + outputs_together * block.row_bytes + 4 * start);
            multiply<pairs>(own, panel + start * vectors, least(line, block.depth - start),
                            [&](int r, int64_t k) { return rows[r] + 4 * (start + k); });
        }
        UNROLLED for (int r = 0; r < outputs_together; ++r) {
            UNROLLED for (int v = 0; v < vectors; ++v) sums[r * panel_vectors + v] += own[r][v];
        }
    }
}

constexpr int panel_sums = product_outputs * panel_vectors, block_sums = product_outputs * product_tokens / LANES;

// sums[panel][output][vector], for one block of tokens and of outputs
template <typename T>
inline void project(const Product& p, const Projection& projection, int64_t token, int64_t output, const float* panels,
                    Floats* sums, float* widened) {
    const int64_t end = least(token + product_tokens, p.tokens), outputs = least(product_outputs, p.outputs - output);
    const T* bias = static_cast<const T*>(projection.bias);
    for (int64_t panel = 0; panel < ceil_div(end - token, panel_tokens); ++panel)
        for (int c = 0; c < product_outputs; ++c)
            for (int v = 0; v < panel_vectors; ++v)
                sums[panel * panel_sums + c * panel_vectors + v] = splat(bias && c < outputs ? as_float(bias[output + c]) : 0);

    // Deep products go in even stretches, so that a panel and the weights stay in the L2 cache. Each is summed
    // by itself, so that rounding does not grow with the width.
    const int64_t words = product_words(p), stretch = ceil_div(words, ceil_div(words, product_depth));
    for (int64_t word = 0; word < words; word += stretch) {
        const T* from = static_cast<const T*>(projection.weight) + output * projection.stride + (in_pairs(p) ? 2 * word : word);
        WeightBlock block{reinterpret_cast<const char*>(from), projection.stride * int64_t{sizeof(T)}, outputs, least(stretch, words - word)};
        if (sizeof(T) < sizeof(float) && !in_pairs(p)) {
            for (int64_t c = 0; c < outputs; ++c)
                by_vectors(block.depth, [&](int64_t i, int64_t count) {
                    store(widened + c * block.depth + i, load(from + c * projection.stride + i, count), count);
                });
            block.data = reinterpret_cast<const char*>(widened), block.row_bytes = 4 * block.depth;
        }
        for (int64_t start = token; start < end; start += panel_tokens) {
            const int used = vectors_from(p, start);
            const Floats* panel = reinterpret_cast<const Floats*>(panels + (start - token) * words) + word * used;
            Floats* own = sums + (start - token) / panel_tokens * panel_sums;
            in_pairs(p) ? add_products<has_pair_products>(block, panel, used, own) : add_products<false>(block, panel, used, own);
        }
    }
}

inline void multiply_block(const Product& p, int64_t token, int64_t output, const float* panels, float* scratch) {
    Floats *sums = reinterpret_cast<Floats*>(scratch), *gates = sums + block_sums;
    float* widened = scratch + 2 * block_sums * LANES;
    const int64_t tokens = least(product_tokens, p.tokens - token), outputs = least(product_outputs, p.outputs - output);
    if (p.to_rows)  // scattered, so the processor cannot foresee them
        with_type(p.output_dtype, [&](auto stored) {
            for (int64_t i = token; i < token + tokens; ++i)
                for (int64_t c = output; c < output + outputs; c += 64 / sizeof stored)
                    prefetch(static_cast<decltype(stored)*>(p.output) + p.to_rows[i] * p.outputs + c);
        });
    with_type(p.dtype, [&](auto stored) {
        project<decltype(stored)>(p, p.projection, token, output, panels, sums, widened);
        if (p.gate.weight) project<decltype(stored)>(p, p.gate, token, output, panels, gates, widened);
    });
    if (p.gate.weight)
        for (int64_t i = 0; i < ceil_div(tokens, panel_tokens) * panel_sums; ++i) sums[i] *= activated(gates[i], p.gelu);
    with_type(p.output_dtype, [&](auto stored) {
        const bool adds = p.adds;
        for (int64_t first = 0; first < tokens; first += LANES) {
            const Floats* columns = sums + first / panel_tokens * panel_sums + first % panel_tokens / LANES;
            decltype(stored)* rows[LANES];
            Floats scales = splat(1);
            for (int i = 0; i < least(LANES, tokens - first); ++i)
                rows[i] = static_cast<decltype(stored)*>(p.output) + row_of(p.to_rows, token + first + i) * p.outputs + output;
            if (p.scales) scales = load(p.scales + token + first, least(LANES, tokens - first));
            from_panel(
                tokens - first, outputs, [=](int64_t c) { return columns[c * panel_vectors] * scales; },
                [&](int row, int64_t c, int64_t count, Floats x) {
                    auto* to = rows[row] + c;
                    store(to, adds ? x + load(to, count) : x, count);
                });
        }
    });
}

}  // namespace
