// Picks an instruction set and shares rows among threads. The arithmetic is in vector_loops.cpp.
#include "cpu_ops.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

extern const VectorLoops portable_loops, avx2_loops, avx512_loops, avx512_bf16_loops;

namespace {

struct InstructionSet {
    const char* name;
    const VectorLoops* loops;
};

InstructionSet detect() {
#ifdef X86_DISPATCH
    const char* variable = std::getenv("MMLU_FAST_CPU_ISA");
    const std::string ceiling = variable ? variable : "";
    if (ceiling != "portable" && __builtin_cpu_supports("fma")) {
        if (ceiling != "avx2" && __builtin_cpu_supports("avx512f")) {
#ifdef BFLOAT16_DISPATCH
            if (ceiling != "avx512" && __builtin_cpu_supports("avx512bf16")) return {"avx512_bf16", &avx512_bf16_loops};
#endif
            return {"avx512", &avx512_loops};
        }
        if (__builtin_cpu_supports("avx2")) return {"avx2", &avx2_loops};
    }
#endif
    return {"portable", &portable_loops};
}

const InstructionSet& chosen() {
    static const InstructionSet set = detect();
    return set;
}

constexpr int64_t line = 16;  // floats in 64 bytes

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

class AlignedFloats {
  public:
    explicit AlignedFloats(int64_t count) : memory_(new float[count + line]) {}
    float* data() const { return memory_.get() + (line - reinterpret_cast<uintptr_t>(memory_.get()) / sizeof(float) % line); }

  private:
    std::unique_ptr<float[]> memory_;
};

// Calls work(first, last, scratch) over [0, count) in steps. Each thread has its own copy of `work` and its own stretch
// of the rows, which so stay in one core's cache from one operation to the next. Then it helps with the others'.
template <typename Work>
void share_rows(int64_t count, int64_t step, int threads, int64_t scratch_floats, const Work& work) {
    const int64_t steps = ceil_div(count, step), pitch = ceil_div(scratch_floats, line) * line;
    threads = static_cast<int>(std::clamp<int64_t>(steps, 1, std::max(threads, 1)));
    const AlignedFloats scratch(pitch * threads);
    struct alignas(64) Counter {
        std::atomic<int64_t> taken{0};
    };
    std::vector<Counter> counters(threads);

    const auto worker = [&](int thread) {
        Work thread_work = work;
        for (int turn = 0; turn < threads; ++turn) {
            const int owner = (thread + turn) % threads;
            const int64_t start = steps * owner / threads, stop = steps * (owner + 1) / threads;
            for (int64_t i; (i = start + counters[owner].taken++) < stop;)
                thread_work(i * step, std::min((i + 1) * step, count), scratch.data() + pitch * thread);
        }
    };
    if (threads == 1) return worker(0);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
    worker(omp_get_thread_num());
#else
    std::vector<std::thread> others;
    for (int i = 1; i < threads; ++i) others.emplace_back(worker, i);
    worker(0);
    for (std::thread& other : others) other.join();
#endif
}

// Enough rows that claiming them costs nothing beside the work.
int64_t step_for(int64_t width) { return std::max<int64_t>(1, 32768 / std::max<int64_t>(width, 1)); }

template <typename Operation>
void by_rows(void (*loop)(const Operation&, int64_t, int64_t), const Operation& operation, int64_t rows,
             int64_t width, int threads) {
    share_rows(rows, step_for(width), threads, 0, [&](int64_t first, int64_t last, float*) { loop(operation, first, last); });
}

}  // namespace

const char* instruction_set() { return chosen().name; }

void choice_softmax(const ChoiceHead& head, int threads) {
    // Each step upcasts the shared weight rows again, so steps are long.
    const int64_t step = std::max(step_for(head.hidden_size), head.rows / (2 * std::max(threads, 1)) + 1);
    share_rows(head.rows, step, threads, (1 + head.choices) * head.hidden_size,
               [&](int64_t first, int64_t last, float* scratch) { chosen().loops->choose(head, first, last, scratch); });
}

void sum_logits(const LogitTile& tile, int threads) { by_rows(chosen().loops->sum_rows, tile, tile.rows, tile.columns, threads); }

void logit_gradients(const GradientTile& tile, int threads) {
    by_rows(chosen().loops->differentiate_rows, tile, tile.rows, tile.columns, threads);
}

void tree_attention(TreeAttention attention, int threads) {
    const VectorLoops& loops = *chosen().loops;
    const AlignedFloats arranged(loops.attention_words(attention));
    attention.arranged = arranged.data();
    by_rows(loops.arrange_keys, attention, ceil_div(attention.keys, 2), 4 * attention.kv_heads * attention.key_size, threads);
    const int64_t tile = loops.attention_rows, rows = attention.queries * attention.group;
    const int64_t tiles = ceil_div(rows, tile);
    const int64_t scratch_floats = (attention.key_size + attention.value_size + attention_key_block) * tile;
    // Head by head, so that a head's keys and values stay in the cache from one tile to the next.
    share_rows(tiles * attention.kv_heads, 1, threads, scratch_floats, [&](int64_t task, int64_t, float* scratch) {
        const int64_t first = task % tiles * tile;
        loops.attend(attention, task / tiles, first, std::min(first + tile, rows), scratch);
    });
}

void linear(const Matmul& matmul, int threads) {
    const VectorLoops& loops = *chosen().loops;
    const int64_t blocks = ceil_div(matmul.outputs, matmul_outputs), tasks = ceil_div(matmul.tokens, matmul_tokens) * blocks;
    const int64_t panel_floats = matmul_tokens * loops.matmul_words(matmul);
    share_rows(tasks, 1, threads, panel_floats + (2 * matmul_tokens + matmul_depth) * matmul_outputs,
               [&, token_in_panels = int64_t{-1}](int64_t task, int64_t, float* scratch) mutable {
                   const int64_t token = task / blocks * matmul_tokens;
                   if (token != token_in_panels) loops.make_panels(matmul, token, scratch);
                   token_in_panels = token;
                   loops.multiply_block(matmul, token, task % blocks * matmul_outputs, scratch, scratch + panel_floats);
               });
}

void transpose(const Transpose& matrix, int threads) {
    const int64_t step = 4 * line;  // so that two threads seldom write to one cache line
    share_rows(matrix.rows, step, threads, 0,
               [&](int64_t first, int64_t last, float*) { chosen().loops->transpose_rows(matrix, first, last); });
}

void gated_delta_rule(const DeltaRule& rule, int threads) {
    share_rows(rule.heads, 1, threads, 2 * rule.key_size + rule.value_size,
               [&](int64_t head, int64_t, float* scratch) { chosen().loops->recur(rule, head, scratch); });
}

void rms_norm(const RmsNorm& norm, int64_t rows, int threads) {
    by_rows(chosen().loops->normalise, norm, rows, norm.hidden_size, threads);
}

void rotary(const Rotary& rotation, int64_t tokens, int threads) {
    by_rows(chosen().loops->rotate, rotation, tokens, rotation.heads * rotation.rotated, threads);
}

void gated_activation(const GatedActivation& activation, int64_t rows, int threads) {
    by_rows(chosen().loops->activate, activation, rows, activation.columns, threads);
}
