// pyllm._graph, part three: the ops.
#include <optional>

#include "objects.hpp"

using namespace py::literals;

namespace {

pyllm_tensor *optional_tensor(const GraphPointer &graph, py::handle operand) {
    return operand.is_none() ? nullptr : to_tensor(graph, operand).pointer;
}

void bind_arithmetic(py::module_ &module) {
    for (pyllm_op op : {PYLLM_OP_COPY, PYLLM_OP_SELECT_OUTPUTS, PYLLM_OP_TO_FLOAT, PYLLM_OP_EXP, PYLLM_OP_LOG,
                        PYLLM_OP_FLOOR, PYLLM_OP_SIGMOID, PYLLM_OP_SOFTPLUS, PYLLM_OP_TANH, PYLLM_OP_RELU,
                        PYLLM_OP_SILU, PYLLM_OP_GELU_ERF, PYLLM_OP_GELU, PYLLM_OP_SOFTMAX, PYLLM_OP_SAMPLE})
        module.def(pyllm_op_name(op), [op](const Tensor &x) { return apply(op, {x}); }, "x"_a);
    for (pyllm_op op : {PYLLM_OP_MINIMUM, PYLLM_OP_MAXIMUM})
        module.def(
            pyllm_op_name(op), [op](const Tensor &a, py::handle b) { return apply(op, {a, to_tensor(a.graph, b)}); },
            "a"_a, "b"_a);
    for (pyllm_op op : {PYLLM_OP_RMS_NORM, PYLLM_OP_LAYER_NORM, PYLLM_OP_GROUP_NORM})
        module.def(
            pyllm_op_name(op),
            [op](const Tensor &x, float epsilon) {
                return apply(op, {x}, option(&pyllm_op_options::epsilon, epsilon));
            },
            "x"_a, "epsilon"_a);
    module.def(
        "concat",
        [](const Tensor &a, const Tensor &b, int axis) {
            return apply(PYLLM_OP_CONCAT, {a, b}, option(&pyllm_op_options::axis, fixed_axis("concat", a, axis)));
        },
        "a"_a, "b"_a, "axis"_a);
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
    for (pyllm_op op : {PYLLM_OP_GATHER, PYLLM_OP_MATMUL})
        module.def(
            pyllm_op_name(op),
            [op](py::handle weight, const Tensor &x) { return apply(op, {to_tensor(x.graph, weight), x}); }, "weight"_a,
            "x"_a);
    module.def("moe_route", moe_route, "logits"_a, "used"_a, py::kw_only(), "sigmoid"_a = false, "normalize"_a = false,
               "bias"_a = py::none(), "groups"_a = 1, "groups_used"_a = 1, "group_terms"_a = 2);
    module.def(
        "expert_matmul",
        [](py::handle weight, const Tensor &x, const Tensor &choices) {
            return apply(PYLLM_OP_EXPERT_MATMUL, {to_tensor(x.graph, weight), x, choices});
        },
        "weight"_a, "x"_a, "choices"_a);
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
        "frequencies"_a, "magnitude"_a = 1.0f);
    module.def(
        "rope",
        [](const Tensor &x, const Tensor &table, bool interleaved) {
            return apply(PYLLM_OP_ROPE, {x, table}, option(&pyllm_op_options::interleaved, interleaved));
        },
        "x"_a, "table"_a, py::kw_only(), "interleaved"_a);
    module.def("remember", remember, "keys"_a, "values"_a = py::none(), py::kw_only(), "window"_a = 0, "block"_a = 1,
               "value_size"_a = 0);
    module.def("attend", attend, "queries"_a, "memory"_a, py::kw_only(), "scale"_a, "softcap"_a = 0.0f,
               "sinks"_a = py::none(), "bias"_a = py::none());
    module.def(
        "attend_expanded",
        [](const Tensor &queries, const Tensor &memory, py::handle to_keys, py::handle to_values, float scale) {
            return make_tensor(queries.graph, pyllm_attend_expanded, queries.pointer, memory.pointer,
                               to_tensor(queries.graph, to_keys).pointer, to_tensor(queries.graph, to_values).pointer,
                               scale);
        },
        "queries"_a, "memory"_a, "to_keys"_a, "to_values"_a, py::kw_only(), "scale"_a);
    module.def(
        "attention",
        [](const Tensor &queries, const Tensor &keys, const Tensor &values, float scale, int window) {
            return make_tensor(queries.graph, pyllm_attention, queries.pointer, keys.pointer, values.pointer, scale,
                               window);
        },
        "queries"_a, "keys"_a, "values"_a, py::kw_only(), "scale"_a, "window"_a = 0);
}

void bind_recurrences(py::module_ &module) {
    module.def(
        "neighbours",
        [](const Tensor &x, int before, int after) {
            return apply(PYLLM_OP_NEIGHBOURS, {x}, option(&pyllm_op_options::neighbours, {before, after}));
        },
        "x"_a, "before"_a, "after"_a = 0);
    module.def(
        "ssm_scan",
        [](const Tensor &x, const Tensor &step, py::handle rates, const Tensor &write, const Tensor &read) {
            return apply(PYLLM_OP_SSM_SCAN, {x, step, to_tensor(x.graph, rates), write, read});
        },
        "x"_a, "step"_a, "rates"_a, "write"_a, "read"_a);
    module.def(
        "linear_attention",
        [](const Tensor &queries, const Tensor &keys, const Tensor &values, const Tensor &decay, py::handle rate,
           bool read_first) {
            return apply(PYLLM_OP_LINEAR_ATTENTION,
                         {queries, keys, values, decay, {queries.graph, optional_tensor(queries.graph, rate)}},
                         option(&pyllm_op_options::read_first, read_first));
        },
        "queries"_a, "keys"_a, "values"_a, "decay"_a, py::kw_only(), "rate"_a = py::none(), "read_first"_a = false);
}

} // namespace

void bind_ops(py::module_ &module) {
    bind_arithmetic(module);
    bind_products(module);
    bind_attention(module);
    bind_recurrences(module);
}
