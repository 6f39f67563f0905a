// Tree attention with an online softmax, for one tile of (query, head) rows that share a key head.
// The rows lie across the vector lanes. So the softmax needs no sum across lanes, and keys and values
// are read one visible key at a time. Scores are kept in base 2.
#pragma once

#include "panel.h"

namespace {

// 3 vectors by 4 keys (or value columns) are 12 sums, which with their operands fill AVX2's 16 registers.
constexpr int tile_vectors = 3, tile_rows = tile_vectors * LANES, unrolled = LANES == 16 ? 8 : 4;

using TileRow = Floats[tile_vectors];

// In pairs, a key's word holds two of its values, and a value's word holds one column of two neighbouring keys.
inline bool in_pairs(const TreeAttention& a) { return has_bfloat16_dot && a.dtype == Dtype::bfloat16; }
inline int64_t key_words(const TreeAttention& a) { return in_pairs(a) ? ceil_div(a.key_size, 2) : a.key_size; }
inline int64_t couple_words(const TreeAttention& a) { return 2 * key_words(a) + (in_pairs(a) ? 1 : 2) * a.value_size; }
inline int64_t attention_words(const TreeAttention& a) { return a.kv_heads * ceil_div(a.keys, 2) * couple_words(a); }

struct Arranged {
    float *keys, *values;
};

inline Arranged arranged(const TreeAttention& a, int64_t kv_head) {
    float* keys = a.arranged + kv_head * ceil_div(a.keys, 2) * couple_words(a);
    return {keys, keys + ceil_div(a.keys, 2) * 2 * key_words(a)};
}

template <typename T>
inline T* head_at(const Heads& heads, int64_t token, int64_t head) {
    return static_cast<T*>(heads.data) + token * heads.token_stride + head * heads.head_stride;
}

// Words of two bfloat16 values, from the upper halves of two float32 ones.
inline Floats paired(Bits first, Bits second) { return bit_cast<Floats>(first >> 16 | (second & 0xffff0000u)); }

// Each head's keys and values are read many times over, so they are first put side by side, as words.
inline void arrange_keys(const TreeAttention& a, int64_t first_couple, int64_t last_couple) {
    with_type(a.dtype, [&](auto stored) {
        using T = decltype(stored);
        for (int64_t key = 2 * first_couple; key < 2 * last_couple; ++key)
            for (int64_t head = 0; head < a.kv_heads; ++head) {
                const Arranged to = arranged(a, head);
                const int64_t source = least(key, a.keys - 1);
                float* words = to.keys + key * key_words(a);
                const T* value = head_at<T>(a.value, source, head);
                if (!in_pairs(a)) {
                    to_float32(words, head_at<T>(a.key, source, head), a.key_size);
                    to_float32(to.values + key * a.value_size, value, a.value_size);
                    continue;
                }
                words[key_words(a) - 1] = 0;
                memcpy(words, head_at<T>(a.key, source, head), a.key_size * sizeof(T));
                if (key % 2 == 0) continue;
                const T* before = head_at<T>(a.value, key - 1, head);
                by_vectors(a.value_size, [&](int64_t i, int64_t count) {
                    const Floats both = paired(bit_cast<Bits>(load(before + i, count)), bit_cast<Bits>(load(value + i, count)));
                    store(to.values + key / 2 * a.value_size + i, both, count);
                });
            }
    });
}

// scores[k] = keys[k] . queries * scale, for `unrolled` keys. Queries in float32 have been scaled already.
template <bool pairs>
inline void score_keys(const TileRow* queries, const float* const* keys, int64_t words, float scale, TileRow* scores) {
    Floats sums[unrolled][tile_vectors] = {};
    multiply<pairs>(sums, *queries, words, [&](int k, int64_t d) { return keys[k] + d; });
    UNROLLED for (int k = 0; k < unrolled; ++k) {
        UNROLLED for (int v = 0; v < tile_vectors; ++v) scores[k][v] = pairs ? sums[k][v] * scale : sums[k][v];
    }
}

// totals[column + c] = totals[column + c] * decay + sum over k of weights[k] * values[k][column + c]
template <bool pairs, int columns>
inline void add_values(const TileRow* weights, const float* const* values, int count, int64_t column,
                       const TileRow& decay, TileRow* totals) {
    Floats sums[columns][tile_vectors];
    UNROLLED for (int c = 0; c < columns; ++c) {
        UNROLLED for (int v = 0; v < tile_vectors; ++v) sums[c][v] = totals[column + c][v] * decay[v];
    }
    multiply<pairs>(sums, *weights, count, [&](int c, int64_t k) { return values[k] + column + c; });
    UNROLLED for (int c = 0; c < columns; ++c) {
        UNROLLED for (int v = 0; v < tile_vectors; ++v) totals[column + c][v] = sums[c][v];
    }
}

// Turns scores into words of weights relative to the new maximum. `decay` gets what earlier sums must shrink by.
template <bool pairs>
inline void weigh(TileRow* scores, int count, TileRow& row_max, TileRow& sum_exp, TileRow& decay) {
    TileRow highest, added = {};
    UNROLLED for (int v = 0; v < tile_vectors; ++v) highest[v] = row_max[v];
    for (int k = 0; k < count; ++k) {
        UNROLLED for (int v = 0; v < tile_vectors; ++v) highest[v] = scores[k][v] > highest[v] ? scores[k][v] : highest[v];
    }
    for (int k = 0; k < count; k += pairs ? 2 : 1) {
        UNROLLED for (int v = 0; v < tile_vectors; ++v) {
            const Floats weight = exp2_negative<pairs>(scores[k][v] - highest[v]);
            if constexpr (pairs) {
                const Floats next = exp2_negative<pairs>(scores[k + 1][v] - highest[v]);
                added[v] += weight + next;
                scores[k / 2][v] = paired(bit_cast<Bits>(weight) + 0x8000u, bit_cast<Bits>(next) + 0x8000u);
            } else {
                added[v] += scores[k][v] = weight;
            }
        }
    }
    UNROLLED for (int v = 0; v < tile_vectors; ++v) {
        decay[v] = exp2_negative<false>(row_max[v] - highest[v]);
        sum_exp[v] = sum_exp[v] * decay[v] + added[v];
        row_max[v] = highest[v];
    }
}

// Whether the tile's rows, which end at `last_row` and reach the position `deepest`, all see a whole block of earlier keys.
inline bool sees_whole_block(const TreeAttention& a, int64_t first_key, int32_t last_row, int32_t deepest, int32_t window) {
    int32_t slack = 0;  // negative once a condition fails
    for (int64_t key = first_key; key < first_key + attention_key_block; ++key)
        slack |= (a.subtree_end[key] - 1 - last_row) | (a.positions[key] - deepest + (window - 1));
    return slack >= 0;
}

template <bool pairs, typename T>
void attend_as(const TreeAttention& a, int64_t kv_head, int64_t first, int64_t last, float* scratch) {
    constexpr int together = pairs ? 2 : 1;  // keys that share a word of values, and so are visited together
    const int64_t words = key_words(a);
    TileRow* queries = reinterpret_cast<TileRow*>(scratch);  // [words]
    TileRow* totals = queries + words;                       // [value_size]
    TileRow* scores = totals + a.value_size;                 // [attention_key_block]
    const T* query_heads[tile_rows];
    T* outputs[tile_rows];
    int32_t rows[tile_rows], positions[tile_rows], lowest = INT32_MAX, deepest = 0;
    TileRow row_max, sum_exp, decay;
    float sinks[tile_rows];
    for (int lane = 0; lane < tile_rows; ++lane) {
        const int64_t row = least(first + lane, last - 1), query = row / a.group, head = kv_head * a.group + row % a.group;
        query_heads[lane] = head_at<T>(a.query, query, head);
        outputs[lane] = head_at<T>(a.output, query, head);
        rows[lane] = a.query_rows[query];
        positions[lane] = a.positions[rows[lane]];
        if (positions[lane] < lowest) lowest = positions[lane];
        if (positions[lane] > deepest) deepest = positions[lane];
        sinks[lane] = a.sinks ? a.sinks[head] * log2_e : -INFINITY;
    }
    for (int v = 0; v < tile_vectors; ++v) {
        to_panel<pairs>(query_heads + v * LANES, a.key_size, *queries + v, tile_vectors);
        const Floats sink = load(sinks + v * LANES);
        row_max[v] = sink == -INFINITY ? splat(-1e30f) : sink;
        sum_exp[v] = sink == -INFINITY ? Floats{} : splat(1);
    }
    memset(totals, 0, a.value_size * sizeof(TileRow));

    const Arranged head = arranged(a, kv_head);
    const int32_t first_row = rows[0], last_row = rows[tile_rows - 1];
    const int32_t window = least(a.window, 1 << 30), window_less_one = window - 1;
    const float scale = a.softcap > 0 ? a.scale / a.softcap : a.scale * log2_e;
    if constexpr (!pairs)
        for (int64_t d = 0; d < words; ++d)
            for (Floats& query : queries[d]) query *= scale;

    for (int32_t next = 0; next <= last_row;) {
        int32_t chosen[attention_key_block];
        const float *keys[attention_key_block + unrolled], *values[attention_key_block];
        int count = 0;
        // Most blocks lie in the prefix that the rows share, and need no choosing and no mask.
        const bool unmasked = next <= first_row - attention_key_block && sees_whole_block(a, next, last_row, deepest, window);
        if (unmasked) {
            count = attention_key_block;
            for (int64_t k = 0; k < count; ++k) keys[k] = head.keys + (next + k) * words;
            for (int64_t k = 0; k < count / together; ++k) values[k] = head.values + (next / together + k) * a.value_size;
            next += count;
        }
        while (next <= last_row && count < attention_key_block) {
            const int32_t key = next++, end = a.subtree_end[key];
            if (end <= first_row) {
                if (end > next) next = end;  // a finished branch, skipped whole
            } else if (lowest - a.positions[key] < window) {
                values[count / together] = head.values + key / together * a.value_size;
                next = key / together * together;
                for (int k = 0; k < together; ++k, ++next) keys[count] = head.keys + next * words, chosen[count++] = next;
            }
        }
        if (count == 0) break;
        for (int k = count; k < count + unrolled; ++k) keys[k] = keys[0];
        for (int k = 0; k < count; k += unrolled) score_keys<pairs>(queries, keys + k, words, scale, scores + k);

        if (a.softcap > 0)
            for (int k = 0; k < count; ++k)
                for (Floats& score : scores[k]) score = tanh_of(score) * (a.softcap * log2_e);
        for (int k = 0; k < count && !unmasked; ++k) {
            const int32_t key = chosen[k], known = least(key, last_row), end = a.subtree_end[known], position = a.positions[known];
            if (key <= first_row && last_row < end && deepest - position < window) continue;
            for (int v = 0; v < tile_vectors; ++v) {
                Ints row, depth;
                memcpy(&row, rows + v * LANES, sizeof row);
                memcpy(&depth, positions + v * LANES, sizeof depth);
                // Negative where any of the three conditions fails; comparisons would not all stay in vectors.
                const Ints slack = (row - key) | (end - 1 - row) | (position - depth + window_less_one);
                scores[k][v] = slack < 0 ? splat(-INFINITY) : scores[k][v];
            }
        }
        weigh<pairs>(scores, count, row_max, sum_exp, decay);
        int64_t column = 0;
        for (; column + unrolled <= a.value_size; column += unrolled)
            add_values<pairs, unrolled>(scores, values, count / together, column, decay, totals);
        for (; column < a.value_size; ++column) add_values<pairs, 1>(scores, values, count / together, column, decay, totals);
    }

    for (int v = 0; v < tile_vectors && v * LANES < last - first; ++v) {
        const Floats share = 1.0f / sum_exp[v];
        from_panel(
            last - first - v * LANES, a.value_size, [&](int64_t d) { return totals[d][v] * share; },
            [&](int lane, int64_t d, int64_t count, Floats x) { store(outputs[v * LANES + lane] + d, x, count); });
    }
}

inline void attend(const TreeAttention& a, int64_t kv_head, int64_t first, int64_t last, float* scratch) {
    a.dtype == Dtype::bfloat16 ? attend_as<has_bfloat16_dot, Bfloat16>(a, kv_head, first, last, scratch)
                               : attend_as<false, float>(a, kv_head, first, last, scratch);
}

}  // namespace
