// Token sequences as one row in which every common beginning stands once.
// Token i may attend to token j exactly when j <= i < subtree_end[j].
#pragma once

#include <cstdint>
#include <vector>

// A sequence is two stretches of `tokens`: a beginning that others may point to as well, and an ending.
struct Sequences {
    const int32_t* tokens;
    const int64_t* spans;  // four to a sequence: where its beginning starts and stops, then its ending
    int64_t count;
    int64_t token_count;
};

struct SortedSequences {
    std::vector<int64_t> order;
    std::vector<int64_t> shared;  // tokens in common with the sequence before
};

// Orders the `chosen` sequences so that those with a common beginning are neighbours.
SortedSequences sort_sequences(const Sequences& sequences, std::vector<int64_t> chosen);

// A stretch of the row. Its keys are the path from the root to its first token, then its own tokens.
struct Pack {
    std::vector<int32_t> tokens;
    std::vector<int32_t> positions;    // by key
    std::vector<int32_t> subtree_end;  // by key, counted in keys
    std::vector<int64_t> cached_keys;  // the keys that are the next pack's prefix
};

class TokenTree {
  public:
    // The last scored[s] positions of sequence s are scored. Any order is right; a sorted one shares most.
    TokenTree(const Sequences& sequences, const std::vector<int64_t>& order, const int64_t* scored);

    int64_t size() const { return static_cast<int64_t>(tokens_.size()); }
    // The row of each scored position, sequence by sequence in the order given.
    const std::vector<int64_t>& scored_rows() const { return scored_rows_; }
    Pack pack(int64_t start, int64_t stop) const;
    // For each key of that pack: whether several tokens follow it, there or anywhere else in the tree.
    std::vector<uint8_t> forks(int64_t start, int64_t stop) const;

  private:
    std::vector<int64_t> keys_of(int64_t start, int64_t stop) const;

    std::vector<int32_t> tokens_, depth_;
    std::vector<int64_t> parent_, subtree_end_, scored_rows_;
};
