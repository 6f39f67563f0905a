// Python bindings. Tensors arrive as addresses and strides, so one build serves every torch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>

#include <stdexcept>
#include <string>

#include "cpu_ops.h"
#include "token_tree.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

template <typename T>
using Array = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Spans = nb::ndarray<const int64_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;
using MatrixArgument = std::tuple<uintptr_t, int, int64_t, int64_t>;
using HeadsArgument = std::tuple<uintptr_t, int64_t, int64_t>;
using ProjectionArgument = std::tuple<uintptr_t, int64_t, uintptr_t>;
using LogitsArgument = std::tuple<uintptr_t, uintptr_t, float, float, uintptr_t, uintptr_t, uintptr_t>;
using GradientsArgument = std::tuple<uintptr_t, uintptr_t, float, float, uintptr_t, uintptr_t, bool>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <typename T>
nb::ndarray<nb::numpy, T, nb::ndim<1>> to_numpy(std::vector<T> values) {
    auto* owned = new std::vector<T>(std::move(values));
    nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
    return {owned->data(), {owned->size()}, owner};
}

std::vector<int64_t> to_vector(const Array<int64_t>& array) { return {array.data(), array.data() + array.size()}; }

Sequences to_sequences(const Array<int32_t>& tokens, const Spans& spans) {
    return {tokens.data(), spans.data(), static_cast<int64_t>(spans.shape(0)), static_cast<int64_t>(tokens.size())};
}

template <typename T>
T* at(uintptr_t address) {
    return reinterpret_cast<T*>(address);
}

Matrix to_matrix(const MatrixArgument& m) {
    return {at<void>(std::get<0>(m)), static_cast<Dtype>(std::get<1>(m)), std::get<2>(m), std::get<3>(m)};
}

Heads to_heads(const HeadsArgument& h) { return {at<void>(std::get<0>(h)), std::get<1>(h), std::get<2>(h)}; }

Projection to_projection(const ProjectionArgument& p) {
    return {at<void>(std::get<0>(p)), std::get<1>(p), at<void>(std::get<2>(p))};
}

TileLogits to_logits(const LogitsArgument& head) {
    const auto [values, bias, scale, softcap, row_max, sum_exp, top_id] = head;
    return {at<float>(values), at<float>(bias), scale, softcap, at<float>(row_max), at<float>(sum_exp), at<int32_t>(top_id)};
}

TileGradients to_gradients(const GradientsArgument& head) {
    const auto [values, bias, scale, softcap, row_max, log_sum, needed] = head;
    return {at<float>(values), at<float>(bias), scale, softcap, at<float>(row_max), at<float>(log_sum), needed};
}

void bind_token_tree(nb::module_& m) {
    m.def("sort_sequences", [](Array<int32_t> tokens, Spans spans, Array<int64_t> chosen) {
        SortedSequences sorted = sort_sequences(to_sequences(tokens, spans), to_vector(chosen));
        return std::make_tuple(to_numpy(std::move(sorted.order)), to_numpy(std::move(sorted.shared)));
    });
    nb::class_<TokenTree>(m, "TokenTree")
        .def("__init__",
             [](TokenTree* self, Array<int32_t> tokens, Spans spans, Array<int64_t> order, Array<int64_t> scored) {
                 if (scored.size() != spans.shape(0)) throw std::invalid_argument("each sequence needs a scored count");
                 new (self) TokenTree(to_sequences(tokens, spans), to_vector(order), scored.data());
             })
        .def("__len__", &TokenTree::size)
        .def("scored_rows", [](const TokenTree& tree) { return to_numpy(tree.scored_rows()); })
        .def("forks", [](const TokenTree& tree, int64_t start, int64_t stop) { return to_numpy(tree.forks(start, stop)); })
        .def("pack", [](const TokenTree& tree, int64_t start, int64_t stop) {
            Pack pack = tree.pack(start, stop);
            return std::make_tuple(to_numpy(std::move(pack.tokens)), to_numpy(std::move(pack.positions)),
                                   to_numpy(std::move(pack.subtree_end)), to_numpy(std::move(pack.cached_keys)));
        });
}

void bind_cpu_ops(nb::module_& m) {
    m.def("instruction_set", instruction_set);
    m.def("choice_softmax",
          [](MatrixArgument hidden, MatrixArgument weight, MatrixArgument bias, uintptr_t ids, bool shared, int64_t rows,
             int64_t hidden_size, int64_t choices, float scale, float softcap, uintptr_t probs, int threads) {
              if (choices > max_choices) throw std::invalid_argument("at most " + std::to_string(max_choices) + " choices");
              choice_softmax({to_matrix(hidden), to_matrix(weight), to_matrix(bias), at<int64_t>(ids), shared, rows,
                              hidden_size, choices, scale, softcap, at<float>(probs)},
                             threads);
          },
          "hidden"_a, "weight"_a, "bias"_a, "ids"_a, "shared"_a, "rows"_a, "hidden_size"_a, "choices"_a, "scale"_a,
          "softcap"_a, "probs"_a, "threads"_a, Unlocked());
    m.def("sum_logits",
          [](LogitsArgument p, LogitsArgument q, uintptr_t moment, int64_t rows, int64_t columns, int32_t first_token,
             int64_t parts, int threads) {
              sum_logits({{to_logits(p), to_logits(q)}, at<float>(moment), rows, columns, first_token, parts}, threads);
          },
          "p"_a, "q"_a, "moment"_a, "rows"_a, "columns"_a, "first_token"_a, "parts"_a, "threads"_a, Unlocked());
    m.def("logit_gradients",
          [](GradientsArgument p, GradientsArgument q, uintptr_t constant, uintptr_t factor, uintptr_t ids, uintptr_t id_grads,
             int64_t choices, int64_t rows, int64_t columns, int64_t first_token, int threads) {
              logit_gradients({{to_gradients(p), to_gradients(q)}, at<float>(constant), at<float>(factor), at<int64_t>(ids),
                               at<float>(id_grads), choices, rows, columns, first_token},
                              threads);
          },
          "p"_a, "q"_a, "constant"_a, "factor"_a, "ids"_a, "id_grads"_a, "choices"_a, "rows"_a, "columns"_a,
          "first_token"_a, "threads"_a, Unlocked());
    m.def("tree_attention",
          [](int dtype, HeadsArgument query, HeadsArgument key, HeadsArgument value, HeadsArgument output,
             uintptr_t query_rows, uintptr_t positions, uintptr_t subtree_end, uintptr_t sinks, int64_t queries, int64_t keys,
             int64_t kv_heads, int64_t group, int64_t key_size, int64_t value_size, int32_t window, float scale, float softcap,
             int threads) {
              tree_attention({Dtype(dtype), to_heads(query), to_heads(key), to_heads(value), to_heads(output),
                              at<int32_t>(query_rows), at<int32_t>(positions), at<int32_t>(subtree_end), at<float>(sinks),
                              queries, keys, kv_heads, group, key_size, value_size, window, scale, softcap},
                             threads);
          },
          "dtype"_a, "query"_a, "key"_a, "value"_a, "output"_a, "query_rows"_a, "positions"_a, "subtree_end"_a,
          "sinks"_a, "queries"_a, "keys"_a, "kv_heads"_a, "group"_a, "key_size"_a, "value_size"_a, "window"_a,
          "scale"_a, "softcap"_a, "threads"_a, Unlocked());
    m.def("linear",
          [](int dtype, int output_dtype, uintptr_t input, int64_t input_stride, int64_t input_step,
             ProjectionArgument projection, ProjectionArgument gate, bool gelu, bool accumulate, uintptr_t output,
             int64_t tokens, int64_t inputs, int64_t outputs, uintptr_t from_rows, uintptr_t to_rows, uintptr_t scales,
             int threads) {
              linear({Dtype(dtype), Dtype(output_dtype), at<void>(input), input_stride, input_step, to_projection(projection),
                      to_projection(gate), gelu, accumulate, at<void>(output), tokens, inputs, outputs, at<int64_t>(from_rows),
                      at<int64_t>(to_rows), at<float>(scales)},
                     threads);
          },
          "dtype"_a, "output_dtype"_a, "input"_a, "input_stride"_a, "input_step"_a, "projection"_a, "gate"_a, "gelu"_a,
          "accumulate"_a, "output"_a, "tokens"_a, "inputs"_a, "outputs"_a, "from_rows"_a, "to_rows"_a, "scales"_a,
          "threads"_a, Unlocked());
    m.def("transpose",
          [](int dtype, uintptr_t input, int64_t input_stride, int64_t rows, int64_t columns, uintptr_t output, int threads) {
              transpose({Dtype(dtype), at<void>(input), input_stride, rows, columns, at<float>(output)}, threads);
          },
          "dtype"_a, "input"_a, "input_stride"_a, "rows"_a, "columns"_a, "output"_a, "threads"_a, Unlocked());
    m.def("gated_delta_rule",
          [](int dtype, uintptr_t input, uintptr_t filter, uintptr_t log_decay, uintptr_t beta, uintptr_t loads, uintptr_t stores,
             uintptr_t states, uintptr_t output, int64_t tokens, int64_t key_heads, int64_t heads, int64_t key_size,
             int64_t value_size, int64_t taps, int threads) {
              gated_delta_rule({Dtype(dtype), at<void>(input), at<float>(filter), at<float>(log_decay), at<float>(beta),
                                at<int32_t>(loads), at<int32_t>(stores), at<float>(states), at<void>(output), tokens, key_heads,
                                heads, key_size, value_size, taps},
                               threads);
          },
          "dtype"_a, "input"_a, "filter"_a, "log_decay"_a, "beta"_a, "loads"_a, "stores"_a, "states"_a, "output"_a,
          "tokens"_a, "key_heads"_a, "heads"_a, "key_size"_a, "value_size"_a, "taps"_a, "threads"_a, Unlocked());
    m.def("rms_norm",
          [](int dtype, uintptr_t input, uintptr_t weight, uintptr_t residual, uintptr_t output, int64_t rows,
             int64_t hidden_size, float eps, float offset, int threads) {
              rms_norm({Dtype(dtype), at<void>(input), at<void>(weight), at<void>(residual), at<void>(output), hidden_size,
                        eps, offset},
                       rows, threads);
          },
          "dtype"_a, "input"_a, "weight"_a, "residual"_a, "output"_a, "rows"_a, "hidden_size"_a, "eps"_a, "offset"_a,
          "threads"_a, Unlocked());
    m.def("rotary",
          [](int dtype, HeadsArgument states, uintptr_t cos, uintptr_t sin, int64_t tokens, int64_t heads, int64_t rotated,
             int threads) {
              rotary({Dtype(dtype), to_heads(states), at<void>(cos), at<void>(sin), heads, rotated}, tokens, threads);
          },
          "dtype"_a, "states"_a, "cos"_a, "sin"_a, "tokens"_a, "heads"_a, "rotated"_a, "threads"_a, Unlocked());
    m.def("gated_activation",
          [](int dtype, uintptr_t gate, uintptr_t up, int64_t rows, int64_t columns, bool gelu, int threads) {
              gated_activation({Dtype(dtype), at<void>(gate), at<void>(up), columns, gelu}, rows, threads);
          },
          "dtype"_a, "gate"_a, "up"_a, "rows"_a, "columns"_a, "gelu"_a, "threads"_a, Unlocked());
}

}  // namespace

NB_MODULE(_native, m) {
    bind_token_tree(m);
    bind_cpu_ops(m);
}
