// input @ weight.T, with a bias, a gate and a residual in the same pass. Tokens lie across the lanes, so a token's
// result does not depend on its neighbours or on the number of threads.
//
// One call of `multiply_block` computes a block of matmul_tokens by matmul_outputs. Its tokens are cut into panels
// (see panel.h), and the micro-kernel multiplies one panel by `outputs_together` rows of the weight.
#pragma once

#include "panel.h"

namespace {

// 4 vectors by 6 outputs are 24 sums for AVX-512's 32 registers; 2 by 6 fit in 16.
constexpr int panel_vectors = LANES == 16 ? 4 : 2, panel_tokens = panel_vectors * LANES, outputs_together = 6;

// A tile of the weight is multiplied by every panel of the block before the next tile is read. It has all the block's
// outputs, except with AVX2, whose processors have small L2 caches: 96 rows that lie a power of two apart do not stay
// in one. There a tile has six rows, and is shallow enough that the panels fit in 512 KiB.
constexpr int tile_outputs = LANES == 8 ? outputs_together : matmul_outputs;
constexpr int tile_depth = LANES == 8 ? 640 : matmul_depth;
static_assert(matmul_tokens % panel_tokens == 0 && tile_depth <= matmul_depth);
static_assert(matmul_outputs % tile_outputs == 0 && tile_outputs % outputs_together == 0);

constexpr int panel_sums = matmul_outputs * panel_vectors, block_sums = matmul_outputs * matmul_tokens / LANES;

inline bool in_pairs(const Matmul& m) { return has_bfloat16_dot && m.dtype == Dtype::bfloat16 && m.inputs % 2 == 0; }
inline int64_t matmul_words(const Matmul& m) { return in_pairs(m) ? m.inputs / 2 : m.inputs; }

// The last panel has only as many vectors as its tokens need.
inline int vectors_from(const Matmul& m, int64_t token) { return least(ceil_div(m.tokens - token, LANES), panel_vectors); }

inline int64_t row_of(const int64_t* rows, int64_t token) { return rows ? rows[token] : token; }

// A column-major input has its tokens side by side already.
inline void copy_panels(const Matmul& m, int64_t first, float* panels) {
    const int64_t last = least(first + matmul_tokens, m.tokens);
    for (int64_t start = first; start < last; start += panel_tokens) {
        float* panel = panels + (start - first) * m.inputs;
        const float* column = static_cast<const float*>(m.input) + start;
        const int64_t tokens = least(panel_tokens, last - start), pitch = vectors_from(m, start) * LANES;
        for (int64_t k = 0; k < m.inputs; ++k, column += m.input_step, panel += pitch)
            by_vectors(tokens, [&](int64_t i, int64_t count) {
                prefetch(column + 8 * m.input_step + i);
                store(panel + i, load(column + i, count));
            });
    }
}

inline void make_panels(const Matmul& m, int64_t first, float* panels) {
    if (m.input_step != 1) return copy_panels(m, first, panels);
    with_type(m.dtype, [&](auto stored) {
        using T = decltype(stored);
        for (int64_t token = first; token < least(first + matmul_tokens, m.tokens); token += LANES) {
            const T* rows[LANES];
            for (int i = 0; i < LANES; ++i)
                rows[i] = static_cast<const T*>(m.input) + row_of(m.from_rows, least(token + i, m.tokens - 1)) * m.input_stride;
            const int64_t start = token / panel_tokens * panel_tokens;
            Floats* panel = reinterpret_cast<Floats*>(panels + (start - first) * matmul_words(m)) + (token - start) / LANES;
            in_pairs(m) ? to_panel<has_bfloat16_dot && sizeof(T) == 2>(rows, m.inputs, panel, vectors_from(m, start))
                        : to_panel<false>(rows, m.inputs, panel, vectors_from(m, start));
        }
    });
}

struct WeightTile {
    const char* data;
    int64_t row_bytes, outputs;
    int64_t depth;  // in words
};

constexpr int64_t line_words = 16;  // in a cache line

// sums[output][vector] += tile @ panel, for a panel of `used` vectors.
// prefetch_line(rows, start) is called once for each cache line of depth, with the weight's rows at the word `start`.
template <bool pairs, int vectors = panel_vectors, typename PrefetchLine>
NEVER_INLINE void multiply_tile(const WeightTile& tile, const Floats* panel, int used, Floats* sums, PrefetchLine prefetch_line) {
    if constexpr (vectors > 1)
        if (used < vectors) return multiply_tile<pairs, vectors - 1>(tile, panel, used, sums, prefetch_line);
    for (int64_t first = 0; first < tile.outputs; first += outputs_together, sums += outputs_together * panel_vectors) {
        const char* rows[outputs_together];
        Floats partial[outputs_together][vectors];
        UNROLLED for (int r = 0; r < outputs_together; ++r) {
            rows[r] = tile.data + least(first + r, tile.outputs - 1) * tile.row_bytes;
            UNROLLED for (int v = 0; v < vectors; ++v) partial[r][v] = Floats{};
        }
        const auto word_at = [&](int r, int64_t k) { return rows[r] + 4 * k; };
        int64_t start = 0;
        for (; start + line_words <= tile.depth; start += line_words) {
            prefetch_line(rows, start);
            multiply<pairs>(partial, panel + start * vectors, line_words, word_at);
            UNROLLED for (const char*& row : rows) row += 4 * line_words;
        }
        multiply<pairs>(partial, panel + start * vectors, tile.depth - start, word_at);
        UNROLLED for (int r = 0; r < outputs_together; ++r) {
            UNROLLED for (int v = 0; v < vectors; ++v) sums[r * panel_vectors + v] += partial[r][v];
        }
    }
}

// Multiplies a tile by each panel of the block that starts at `token`, from the word `word` on.
// `next` is where the tile after it starts, in a weight whose rows are `stride` apart.
template <bool pairs, typename T>
inline void multiply_panels(const Matmul& m, const WeightTile& tile, int64_t token, int64_t word, const float* panels,
                            Floats* sums, const T* next, int64_t stride) {
    const int64_t count = ceil_div(least(matmul_tokens, m.tokens - token), panel_tokens);
    for (int64_t i = 0; i < count; ++i, sums += panel_sums) {
        const int used = vectors_from(m, token + i * panel_tokens);
        const Floats* panel = reinterpret_cast<const Floats*>(panels + i * panel_tokens * matmul_words(m)) + word * used;
        if (tile_outputs == outputs_together && count >= outputs_together) {
            // Each panel fetches one row of the next tile, so that memory is read at an even pace.
            const T* row = next + least(i, outputs_together - 1) * stride;
            multiply_tile<pairs>(tile, panel, used, sums, [row](auto&, int64_t start) { prefetch(row + start); });
        } else {
            multiply_tile<pairs>(tile, panel, used, sums, [ahead = outputs_together * tile.row_bytes](auto& rows, int64_t) {
                UNROLLED for (const char* row : rows) prefetch(row + ahead);
            });
        }
    }
}

// sums[panel][output][vector] = projection(input), for one block.
// `then` is the weight that is read after this block's, and `upcast` is scratch for a tile in float32.
template <typename T>
inline void project(const Matmul& m, const Projection& projection, int64_t token, int64_t output, const float* panels,
                    Floats* sums, const T* then, float* upcast) {
    const int64_t tokens = least(matmul_tokens, m.tokens - token), outputs = least(matmul_outputs, m.outputs - output);
    const T* bias = static_cast<const T*>(projection.bias);
    for (int64_t panel = 0; panel < ceil_div(tokens, panel_tokens); ++panel)
        for (int c = 0; c < matmul_outputs; ++c)
            for (int v = 0; v < panel_vectors; ++v)
                sums[panel * panel_sums + c * panel_vectors + v] = splat(bias && c < outputs ? as_float(bias[output + c]) : 0);

    // A deep matmul is split into even slices of depth. Each is summed by itself, so rounding grows slowly with the depth.
    const int64_t words = matmul_words(m), depth = ceil_div(words, ceil_div(words, tile_depth)), stride = projection.stride;
    const auto weight_at = [&](int64_t row, int64_t word) {
        return static_cast<const T*>(projection.weight) + (output + row) * stride + (in_pairs(m) ? 2 * word : word);
    };
    for (int64_t word = 0; word < words; word += depth)
        for (int64_t row = 0; row < outputs; row += tile_outputs) {
            const T* weight = weight_at(row, word);
            const T* next = then;
            if (row + tile_outputs < outputs) next = weight_at(row + tile_outputs, word);
            else if (word + depth < words) next = weight_at(0, word + depth);

            WeightTile tile{reinterpret_cast<const char*>(weight), stride * int64_t{sizeof(T)},
                            least(tile_outputs, outputs - row), least(depth, words - word)};
            if (sizeof(T) < sizeof(float) && !in_pairs(m)) {
                for (int64_t r = 0; r < tile.outputs; ++r) to_float32(upcast + r * tile.depth, weight + r * stride, tile.depth);
                tile.data = reinterpret_cast<const char*>(upcast);
                tile.row_bytes = 4 * tile.depth;
            }
            Floats* tile_sums = sums + row * panel_vectors;
            in_pairs(m) ? multiply_panels<has_bfloat16_dot>(m, tile, token, word, panels, tile_sums, next, stride)
                        : multiply_panels<false>(m, tile, token, word, panels, tile_sums, next, stride);
        }
}

// Turns a block's sums back into rows, and writes or adds them to the output.
template <typename T>
inline void write_block(const Matmul& m, int64_t token, int64_t output, const Floats* sums) {
    const int64_t tokens = least(matmul_tokens, m.tokens - token), outputs = least(matmul_outputs, m.outputs - output);
    const bool accumulate = m.accumulate;
    for (int64_t first = 0; first < tokens; first += LANES) {
        const Floats* columns = sums + first / panel_tokens * panel_sums + first % panel_tokens / LANES;
        const int64_t count = least(LANES, tokens - first);
        T* rows[LANES];
        for (int i = 0; i < count; ++i) rows[i] = static_cast<T*>(m.output) + row_of(m.to_rows, token + first + i) * m.outputs + output;
        const Floats scales = m.scales ? load(m.scales + token + first, count) : splat(1);
        from_panel(
            count, outputs, [=](int64_t c) { return columns[c * panel_vectors] * scales; },
            [&](int row, int64_t c, int64_t values, Floats x) {
                T* to = rows[row] + c;
                store(to, accumulate ? x + load(to, values) : x, values);
            });
    }
}

inline void multiply_block(const Matmul& m, int64_t token, int64_t output, const float* panels, float* scratch) {
    Floats *sums = reinterpret_cast<Floats*>(scratch), *gates = sums + block_sums;
    float* upcast = scratch + 2 * block_sums * LANES;
    const int64_t tokens = least(matmul_tokens, m.tokens - token), outputs = least(matmul_outputs, m.outputs - output);
    if (m.to_rows)  // scattered, so the processor cannot foresee them
        with_type(m.output_dtype, [&](auto stored) {
            for (int64_t i = token; i < token + tokens; ++i)
                for (int64_t c = output; c < output + outputs; c += 64 / sizeof stored)
                    prefetch(static_cast<decltype(stored)*>(m.output) + m.to_rows[i] * m.outputs + c);
        });
    with_type(m.dtype, [&](auto stored) {
        using T = decltype(stored);
        const int64_t next_output = output + outputs < m.outputs ? output + outputs : 0;
        const T* next_block = static_cast<const T*>(m.projection.weight) + next_output * m.projection.stride;
        const T* gate = m.gate.weight ? static_cast<const T*>(m.gate.weight) + output * m.gate.stride : nullptr;
        project<T>(m, m.projection, token, output, panels, sums, gate ? gate : next_block, upcast);
        if (gate) project<T>(m, m.gate, token, output, panels, gates, next_block, upcast);
    });
    if (m.gate.weight) {
        const bool gelu = m.gelu;
        for (int64_t i = 0; i < ceil_div(tokens, panel_tokens) * panel_sums; ++i) sums[i] *= activated(gates[i], gelu);
    }
    with_type(m.output_dtype, [&](auto stored) { write_block<decltype(stored)>(m, token, output, sums); });
}

inline void transpose_rows(const Transpose& t, int64_t first, int64_t last) {
    with_type(t.dtype, [&](auto stored) {
        const auto* input = static_cast<const decltype(stored)*>(t.input) + first * t.input_stride;
        by_vectors(t.columns, [&](int64_t column, int64_t columns) {
            float* output = t.output + column * t.rows + first;
            from_panel(
                columns, last - first, [&](int64_t row) { return load(input + row * t.input_stride + column, columns); },
                [&](int lane, int64_t row, int64_t rows, Floats x) { store(output + lane * t.rows + row, x, rows); });
        });
    });
}

}  // namespace
