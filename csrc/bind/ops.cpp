// pyllm._graph, part three: the ops.
#include <optional>

#include "objects.hpp"

using namespace py::literals;

namespace {

struct Described {
    pyllm_op op;
    const char *about;
};

pyllm_tensor *optional_tensor(const GraphPointer &graph, py::handle operand) {
    return operand.is_none() ? nullptr : to_tensor(graph, operand).pointer;
}

void bind_arithmetic(py::module_ &module) {
    for (auto [op, about] : std::initializer_list<Described>{
             {PYLLM_OP_COPY, "The same values, in rows without gaps."},
             {PYLLM_OP_SELECT_OUTPUTS, "Keeps the rows of the tokens whose results the batch asks for."},
             {PYLLM_OP_TO_FLOAT, "Integers as floats."},
             {PYLLM_OP_EXP, "The exponential of each element."},
             {PYLLM_OP_LOG, "The natural logarithm of each element."},
             {PYLLM_OP_FLOOR, "Each element, rounded down."},
             {PYLLM_OP_SIGMOID, "`1 / (1 + exp(-x))`."},
             {PYLLM_OP_SOFTPLUS, "`log(1 + exp(x))`."},
             {PYLLM_OP_TANH, "The hyperbolic tangent of each element."},
             {PYLLM_OP_RELU, "`maximum(x, 0)`."},
             {PYLLM_OP_SILU, "`x * sigmoid(x)`."},
             {PYLLM_OP_GELU_ERF, "GELU in its exact form."},
             {PYLLM_OP_GELU, "GELU in its tanh form."},
             {PYLLM_OP_SOFTMAX, "The softmax over the last axis."},
             {PYLLM_OP_SAMPLE, "A token from each row of logits, by the samplers that the step brings for it."}})
        module.def(pyllm_op_name(op), [op = op](const Tensor &x) { return apply(op, {x}); }, "x"_a, about);
    for (auto [op, about] : {Described{PYLLM_OP_MINIMUM, "The lesser of each pair, broadcast as in NumPy."},
                             Described{PYLLM_OP_MAXIMUM, "The greater of each pair, broadcast as in NumPy."}})
        module.def(
            pyllm_op_name(op),
            [op = op](const Tensor &a, py::handle b) { return apply(op, {a, to_tensor(a.graph, b)}); }, "a"_a, "b"_a,
            about);
    for (auto [op, about] :
         {Described{PYLLM_OP_RMS_NORM, "An RMS norm over the last axis, with no weight."},
          Described{PYLLM_OP_LAYER_NORM, "A layer norm over the last axis, with no weight."},
          Described{PYLLM_OP_GROUP_NORM,
                    "Normalises each group of [tokens, groups, size] over all the tokens of its sequence."}})
        module.def(
            pyllm_op_name(op),
            [op = op](const Tensor &x, float epsilon) {
                return apply(op, {x}, option(&pyllm_op_options::epsilon, epsilon));
            },
            "x"_a, "epsilon"_a, about);
    module.def(
        "concat",
        [](const Tensor &a, const Tensor &b, int axis) {
            return apply(PYLLM_OP_CONCAT, {a, b}, option(&pyllm_op_options::axis, fixed_axis("concat", a, axis)));
        },
        "a"_a, "b"_a, "axis"_a, "Joins two tensors along an axis other than the first.");
}

py::tuple moe_route(const Tensor &logits, int used, bool sigmoid, bool normalize, py::handle bias, int groups,
                    int groups_used, int group_terms) {
    Tensor both = apply(PYLLM_OP_MOE_ROUTE, {logits, {logits.graph, optional_tensor(logits.graph, bias)}},
                        option(&pyllm_op_options::route, {used, sigmoid, normalize, groups, groups_used, group_terms}));
    auto part = [&](int number) {
        int64_t size = used;
        Tensor row = make_tensor(both.graph, pyllm_slice, both.pointer, 0, number, number + 1, 1);
        return make_tensor(both.graph, pyllm_reshape, row.pointer, 1, &size);
    };
    return py::make_tuple(make_tensor(both.graph, pyllm_reinterpret, part(0).pointer, PYLLM_I32), part(1));
}

void bind_products(py::module_ &module) {
    for (auto [op, about] :
         {Described{PYLLM_OP_GATHER, "The rows of [n, width] that the integers `x` name, as [..., width]."},
          Described{PYLLM_OP_MATMUL, "[out, in] with [rows, ..., in], or [heads, out, in] with [rows, heads, in]."}})
        module.def(
            pyllm_op_name(op),
            [op = op](py::handle weight, const Tensor &x) { return apply(op, {to_tensor(x.graph, weight), x}); },
            "weight"_a, "x"_a, about);
    module.def(
        "moe_route", moe_route, "logits"_a, "used"_a, py::kw_only(), "sigmoid"_a = false, "normalize"_a = false,
        "bias"_a = py::none(), "groups"_a = 1, "groups_used"_a = 1, "group_terms"_a = 2,
        "The chosen experts, best first, and their weights. A group's score is the sum of its best `group_terms`.");
    module.def(
        "expert_matmul",
        [](py::handle weight, const Tensor &x, const Tensor &choices) {
            return apply(PYLLM_OP_EXPERT_MATMUL, {to_tensor(x.graph, weight), x, choices});
        },
        "weight"_a, "x"_a, "choices"_a,
        "[experts, out, in] with [rows, in] or [rows, used, in], by each row's choices: [rows, used, out].");
}

Tensor remember(const Tensor &keys, const std::optional<Tensor> &values, int window, int block, int value_size) {
    pyllm_memory_options options{window, block, value_size};
    return make_tensor(keys.graph, pyllm_remember, keys.pointer, values ? values->pointer : nullptr, &options);
}

Tensor attend(const Tensor &queries, const Tensor &memory, float scale, float softcap, py::handle sinks,
              py::handle bias) {
    pyllm_score_options options{scale, softcap};
    return make_tensor(queries.graph, pyllm_attend, queries.pointer, memory.pointer,
                       optional_tensor(queries.graph, sinks), optional_tensor(queries.graph, bias), &options);
}

void bind_attention(py::module_ &module) {
    module.def(
        "rope_table",
        [](const Tensor &frequencies, float magnitude) {
            return apply(PYLLM_OP_ROPE_TABLE, {frequencies}, option(&pyllm_op_options::magnitude, magnitude));
        },
        "frequencies"_a, "magnitude"_a = 1.0f,
        "The cosines and sines at each token's position, [tokens, 2, pairs], for frequencies [pairs].");
    module.def(
        "rope",
        [](const Tensor &x, const Tensor &table, bool interleaved) {
            return apply(PYLLM_OP_ROPE, {x, table}, option(&pyllm_op_options::interleaved, interleaved));
        },
        "x"_a, "table"_a, py::kw_only(), "interleaved"_a,
        "Turns the first 2 * pairs elements of each head of [tokens, heads, size] by a `rope_table`.");
    module.def("remember", remember, "keys"_a, "values"_a = py::none(), py::kw_only(), "window"_a = 0, "block"_a = 1,
               "value_size"_a = 0,
               "Caches [tokens, heads, size] for `attend`. Without `values`, the first `value_size` of each key are "
               "its value.");
    module.def("attend", attend, "queries"_a, "memory"_a, py::kw_only(), "scale"_a, "softcap"_a = 0.0f,
               "sinks"_a = py::none(), "bias"_a = py::none(),
               "Attention over what `remember` gave. `sinks` is [heads], and `bias` is [heads, 2 * reach + 1].");
    module.def(
        "attend_expanded",
        [](const Tensor &queries, const Tensor &memory, py::handle to_keys, py::handle to_values, float scale) {
            return make_tensor(queries.graph, pyllm_attend_expanded, queries.pointer, memory.pointer,
                               to_tensor(queries.graph, to_keys).pointer, to_tensor(queries.graph, to_values).pointer,
                               scale);
        },
        "queries"_a, "memory"_a, "to_keys"_a, "to_values"_a, py::kw_only(), "scale"_a,
        "Attention over latents that [heads, rank, size] and [heads, value size, rank] expand to keys and values.");
    module.def(
        "attention",
        [](const Tensor &queries, const Tensor &keys, const Tensor &values, float scale, int window) {
            return make_tensor(queries.graph, pyllm_attention, queries.pointer, keys.pointer, values.pointer, scale,
                               window);
        },
        "queries"_a, "keys"_a, "values"_a, py::kw_only(), "scale"_a, "window"_a = 0,
        "`remember` and `attend` at once.");
}

void bind_recurrences(py::module_ &module) {
    module.def(
        "neighbours",
        [](const Tensor &x, int before, int after) {
            return apply(PYLLM_OP_NEIGHBOURS, {x}, option(&pyllm_op_options::neighbours, {before, after}));
        },
        "x"_a, "before"_a, "after"_a = 0,
        "[tokens, before + 1 + after, ...]: the rows around each token, oldest first, and zeros outside its sequence.");
    module.def(
        "ssm_scan",
        [](const Tensor &x, const Tensor &step, py::handle rates, const Tensor &write, const Tensor &read) {
            return apply(PYLLM_OP_SSM_SCAN, {x, step, to_tensor(x.graph, rates), write, read});
        },
        "x"_a, "step"_a, "rates"_a, "write"_a, "read"_a,
        "Each token makes a state `exp(step * rates) * state + outer(write, step * x)`, and reads it.");
    module.def(
        "linear_attention",
        [](const Tensor &queries, const Tensor &keys, const Tensor &values, const Tensor &decay, py::handle rate,
           bool read_first) {
            return apply(PYLLM_OP_LINEAR_ATTENTION,
                         {queries, keys, values, decay, {queries.graph, optional_tensor(queries.graph, rate)}},
                         option(&pyllm_op_options::read_first, read_first));
        },
        "queries"_a, "keys"_a, "values"_a, "decay"_a, py::kw_only(), "rate"_a = py::none(), "read_first"_a = false,
        "Each token makes a head's state `decay * state + outer(key, value)`, and reads `query @ state`. With a "
        "`rate`, it is the delta rule.");
}

} // namespace

void bind_ops(py::module_ &module) {
    bind_arithmetic(module);
    bind_products(module);
    bind_attention(module);
    bind_recurrences(module);
}
