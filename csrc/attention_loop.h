// Tree attention with an online softmax, for one tile of (query, head) pairs that share a key head.
// The pairs lie across the vector lanes. So the softmax needs no sum across lanes, and keys and values
// are read where they lie, one visible key at a time, with no gathered copy.
#pragma once

#include "cpu_ops.h"
#include "vector.h"

namespace {

// 3 vectors by 4 keys (or value columns) is 12 sums, which with their operands fill AVX2's 16 registers.
constexpr int tile_vectors = 3, tile_rows = tile_vectors * LANES, unrolled = 4;

struct TileRow {
    Floats part[tile_vectors];
};

// scores[k] = keys[k] . queries, for `unrolled` keys
inline void score_keys(const TileRow* queries, const float* const* keys, int64_t size, TileRow* scores) {
    Floats sums[unrolled][tile_vectors] = {};
    for (int64_t d = 0; d < size; ++d)
        for (int k = 0; k < unrolled; ++k) {
            const Floats key = splat(keys[k][d]);
            for (int v = 0; v < tile_vectors; ++v) sums[k][v] += key * queries[d].part[v];
        }
    for (int k = 0; k < unrolled; ++k)
        for (int v = 0; v < tile_vectors; ++v) scores[k].part[v] = sums[k][v];
}

// totals[column + c] = totals[column + c] * decay + sum over k of weights[k] * values[k][column + c]
template <int columns>
inline void add_values(const TileRow* weights, const float* const* values, int count, int64_t column,
                       const TileRow& decay, TileRow* totals) {
    Floats sums[columns][tile_vectors];
    for (int c = 0; c < columns; ++c)
        for (int v = 0; v < tile_vectors; ++v) sums[c][v] = totals[column + c].part[v] * decay.part[v];
    for (int k = 0; k < count; ++k)
        for (int c = 0; c < columns; ++c) {
            const Floats value = splat(values[k][column + c]);
            for (int v = 0; v < tile_vectors; ++v) sums[c][v] += value * weights[k].part[v];
        }
    for (int c = 0; c < columns; ++c)
        for (int v = 0; v < tile_vectors; ++v) totals[column + c].part[v] = sums[c][v];
}

// Turns scores into weights relative to the new maximum, and returns what earlier sums must shrink by.
inline TileRow weigh(TileRow* scores, int count, TileRow& top, TileRow& mass) {
    TileRow highest = top, decay;
    for (int k = 0; k < count; ++k)
        for (int v = 0; v < tile_vectors; ++v)
            highest.part[v] = scores[k].part[v] > highest.part[v] ? scores[k].part[v] : highest.part[v];
    for (int v = 0; v < tile_vectors; ++v) {
        Floats added{};
        for (int k = 0; k < count; ++k) added += scores[k].part[v] = exp_negative(scores[k].part[v] - highest.part[v]);
        decay.part[v] = exp_negative(top.part[v] - highest.part[v]);
        mass.part[v] = mass.part[v] * decay.part[v] + added;
    }
    top = highest;
    return decay;
}

inline float* head_at(const Heads& heads, int64_t token, int64_t head) {
    return heads.data + token * heads.token_stride + head * heads.head_stride;
}

inline void attend(const TreeAttention& a, int64_t kv_head, int64_t first, int64_t last, float* scratch) {
    TileRow* queries = reinterpret_cast<TileRow*>(scratch);  // [key_size]
    TileRow* totals = queries + a.key_size;                  // [value_size]
    TileRow* scores = totals + a.value_size;                 // [attention_key_block]
    int32_t rows[tile_rows], positions[tile_rows], lowest = INT32_MAX, deepest = 0;
    float tops[tile_rows], masses[tile_rows];
    for (int lane = 0; lane < tile_rows; ++lane) {
        const int64_t pair = first + lane < last ? first + lane : last - 1;
        const int64_t query = pair / a.group, head = kv_head * a.group + pair % a.group;
        const float* from = head_at(a.query, query, head);
        for (int64_t d = 0; d < a.key_size; ++d) scratch[d * tile_rows + lane] = from[d] * a.scale;
        rows[lane] = a.query_rows[query];
        positions[lane] = a.positions[rows[lane]];
        if (positions[lane] < lowest) lowest = positions[lane];
        if (positions[lane] > deepest) deepest = positions[lane];
        const bool sink = a.sinks && a.sinks[head] != -INFINITY;
        tops[lane] = sink ? a.sinks[head] : -1e30f;
        masses[lane] = sink;
    }
    TileRow top = bit_cast<TileRow>(tops), mass = bit_cast<TileRow>(masses);
    memset(totals, 0, a.value_size * sizeof(TileRow));

    const int32_t first_row = rows[0], last_row = rows[tile_rows - 1];
    for (int32_t next = 0; next <= last_row;) {
        int32_t chosen[attention_key_block];
        const float *keys[attention_key_block + unrolled], *values[attention_key_block];
        int count = 0;
        while (next <= last_row && count < attention_key_block) {
            const int32_t key = next++, end = a.subtree_end[key];
            if (end <= first_row) {
                if (end > next) next = end;  // a finished branch, skipped whole
            } else if (lowest - a.positions[key] < a.window) {
                keys[count] = head_at(a.key, key, kv_head);
                values[count] = head_at(a.value, key, kv_head);
                chosen[count++] = key;
            }
        }
        if (count == 0) break;
        for (int k = count; k < count + unrolled; ++k) keys[k] = keys[0];
        for (int k = 0; k < count; k += unrolled) score_keys(queries, keys + k, a.key_size, scores + k);

        for (int k = 0; k < count; ++k) {
            const int32_t key = chosen[k], end = a.subtree_end[key], position = a.positions[key];
            if (a.softcap > 0)
                for (Floats& score : scores[k].part) score = tanh_of(score * (1 / a.softcap)) * a.softcap;
            if (key <= first_row && last_row < end && deepest - position < a.window) continue;
            for (int v = 0; v < tile_vectors; ++v) {
                Ints row, depth;
                memcpy(&row, rows + v * LANES, sizeof row);
                memcpy(&depth, positions + v * LANES, sizeof depth);
                const auto visible = (row >= key) & (row < end) & (depth - position < a.window);
                scores[k].part[v] = visible ? scores[k].part[v] : splat(-INFINITY);
            }
        }
        const TileRow decay = weigh(scores, count, top, mass);
        int64_t column = 0;
        for (; column + unrolled <= a.value_size; column += unrolled)
            add_values<unrolled>(scores, values, count, column, decay, totals);
        for (; column < a.value_size; ++column) add_values<1>(scores, values, count, column, decay, totals);
    }

    memcpy(masses, &mass, sizeof masses);
    const float* sums = scratch + a.key_size * tile_rows;
    for (int64_t pair = first; pair < last; ++pair) {
        float* to = head_at(a.output, pair / a.group, kv_head * a.group + pair % a.group);
        const float share = 1 / masses[pair - first];
        for (int64_t d = 0; d < a.value_size; ++d) to[d] = sums[d * tile_rows + pair - first] * share;
    }
}

}  // namespace
