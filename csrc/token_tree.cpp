#include "token_tree.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace {

struct Stretch {
    const int32_t* data;
    int64_t size;
};

struct Span {
    Stretch beginning, ending;
    int64_t size;

    // The tokens from `depth` on, as far as they lie side by side.
    Stretch from(int64_t depth) const {
        return depth < beginning.size ? Stretch{beginning.data + depth, beginning.size - depth}
                                      : Stretch{ending.data + (depth - beginning.size), size - depth};
    }
    int32_t operator[](int64_t depth) const { return *from(depth).data; }
};

Span span_of(const Sequences& sequences, int64_t s) {
    if (s < 0 || s >= sequences.count) throw std::invalid_argument("no sequence " + std::to_string(s));
    const auto stretch = [&](const int64_t* ends) {
        if (ends[0] < 0 || ends[1] < ends[0] || ends[1] > sequences.token_count)
            throw std::invalid_argument("sequence " + std::to_string(s) + " lies outside the tokens");
        return Stretch{sequences.tokens + ends[0], ends[1] - ends[0]};
    };
    const Stretch beginning = stretch(sequences.spans + 4 * s), ending = stretch(sequences.spans + 4 * s + 2);
    if (beginning.size + ending.size == 0) throw std::invalid_argument("sequence " + std::to_string(s) + " is empty");
    return {beginning, ending, beginning.size + ending.size};
}

int64_t common_length(const Span& a, const Span& b) {
    int64_t depth = 0;
    while (depth < a.size && depth < b.size) {
        const Stretch left = a.from(depth), right = b.from(depth);
        const int64_t size = std::min(left.size, right.size);
        const int64_t same =
            left.data == right.data ? size : std::mismatch(left.data, left.data + size, right.data).first - left.data;
        depth += same;
        if (same < size) break;
    }
    return depth;
}

}  // namespace

SortedSequences sort_sequences(const Sequences& sequences, std::vector<int64_t> chosen) {
    std::stable_sort(chosen.begin(), chosen.end(), [&](int64_t left, int64_t right) {
        const Span a = span_of(sequences, left), b = span_of(sequences, right);
        const int64_t i = common_length(a, b);
        return i < b.size && (i == a.size || a[i] < b[i]);
    });
    std::vector<int64_t> shared;
    Span previous{};
    for (int64_t s : chosen) {
        const Span current = span_of(sequences, s);
        shared.push_back(common_length(previous, current));
        previous = current;
    }
    return {std::move(chosen), std::move(shared)};
}

TokenTree::TokenTree(const Sequences& sequences, const std::vector<int64_t>& order, const int64_t* scored) {
    std::vector<int64_t> path;  // the rows from the root to the newest token
    const auto close_below = [&](int64_t depth) {
        for (; static_cast<int64_t>(path.size()) > depth; path.pop_back()) subtree_end_[path.back()] = size();
    };
    Span previous{};
    for (int64_t s : order) {
        const Span current = span_of(sequences, s);
        if (scored[s] < 0 || scored[s] > current.size)
            throw std::invalid_argument("sequence " + std::to_string(s) + " has more scored positions than tokens");
        const int64_t shared = common_length(previous, current);
        close_below(shared);
        for (int64_t depth = shared; depth < current.size; ++depth) {
            parent_.push_back(path.empty() ? -1 : path.back());
            path.push_back(size());
            tokens_.push_back(current[depth]);
            depth_.push_back(static_cast<int32_t>(depth));
            subtree_end_.push_back(0);
        }
        scored_rows_.insert(scored_rows_.end(), path.end() - scored[s], path.end());
        previous = current;
    }
    close_below(0);
}

std::vector<int64_t> TokenTree::keys_of(int64_t start, int64_t stop) const {
    if (start < 0 || stop <= start || stop > size()) throw std::invalid_argument("the pack lies outside the tree");
    const int64_t prefix = depth_[start];
    if (prefix + stop - start > INT32_MAX) throw std::invalid_argument("the pack has too many tokens");
    std::vector<int64_t> keys(prefix);
    for (int64_t row = parent_[start]; row >= 0; row = parent_[row]) keys[depth_[row]] = row;
    for (int64_t row = start; row < stop; ++row) keys.push_back(row);
    return keys;
}

std::vector<uint8_t> TokenTree::forks(int64_t start, int64_t stop) const {
    std::vector<uint8_t> forks;
    for (int64_t row : keys_of(start, stop))
        forks.push_back(subtree_end_[row] > row + 1 && subtree_end_[row + 1] < subtree_end_[row]);
    return forks;
}

Pack TokenTree::pack(int64_t start, int64_t stop) const {
    const std::vector<int64_t> keys = keys_of(start, stop);
    const int64_t prefix = depth_[start];
    Pack pack;
    pack.tokens.assign(tokens_.begin() + start, tokens_.begin() + stop);
    for (size_t key = 0; key < keys.size(); ++key) {
        const int64_t end = subtree_end_[keys[key]];
        pack.positions.push_back(depth_[keys[key]]);
        pack.subtree_end.push_back(static_cast<int32_t>(std::min(end, stop) - start + prefix));
        if (end > stop) pack.cached_keys.push_back(static_cast<int64_t>(key));
    }
    return pack;
}
