// pyllm._graph, part two: graphs and symbolic tensors. Here axes count as in NumPy, the symbolic one included.
#include <algorithm>

#include "objects.hpp"

using namespace py::literals;

static Tensor use_weight(const GraphPointer &graph, const std::shared_ptr<Weight> &weight) {
    graph->weights.push_back(weight);
    return make_tensor(graph, pyllm_use_weight, graph->pointer, weight->pointer);
}

Tensor to_tensor(const GraphPointer &graph, const py::handle &operand) {
    if (py::isinstance<Tensor>(operand))
        return operand.cast<Tensor>();
    if (py::isinstance<Weight>(operand))
        return use_weight(graph, operand.cast<std::shared_ptr<Weight>>());
    auto values = py::array_t<float>::ensure(operand);
    if (!values || operand.is_none())
        refuse("expected a tensor, a weight, a number or an array, not " + std::string(py::repr(operand)));
    py::array copy = values.attr("copy")();
    auto constant = make_weight(PYLLM_F32, Shape(copy.shape(), copy.shape() + copy.ndim()));
    check(pyllm_weight_borrow(constant->pointer, copy.data(), copy.nbytes()));
    constant->memory = copy;
    return use_weight(graph, constant);
}

Tensor apply(pyllm_op op, const std::vector<Tensor> &operands, const pyllm_op_options &options) {
    std::vector<pyllm_tensor *> inputs;
    for (const Tensor &operand : operands)
        inputs.push_back(operand.pointer);
    return make_tensor(operands[0].graph, pyllm_apply, op, inputs.data(), inputs.size(), &options);
}

int fixed_axis(const std::string &op, const Tensor &x, int axis) {
    int fixed = axis < 0 ? axis + x.layout().rank : axis - x.symbolic_axes();
    if (fixed < 0 || fixed >= x.layout().rank)
        refuse(op + ": axis " + std::to_string(axis) + " is symbolic or does not exist");
    return fixed;
}

namespace {

py::tuple shape_of(const Tensor &x) {
    py::list shape = py::cast(x.row_shape());
    if (x.symbolic_axes())
        shape.insert(0, Dimension{x.layout().rows});
    return shape;
}

// Splits a shape into its symbolic axis, if it has one, and the others.
std::pair<pyllm_rows, Shape> parse_shape(const std::string &op, const py::sequence &shape) {
    bool symbolic = shape.size() > 0 && py::isinstance<Dimension>(shape[0]);
    Shape fixed;
    for (size_t axis = symbolic; axis < shape.size(); axis++)
        fixed.push_back(py::module_::import("operator").attr("index")(shape[axis]).cast<int64_t>());
    if (fixed.size() > PYLLM_MAX_RANK)
        refuse(op + ": a shape has at most " + std::to_string(PYLLM_MAX_RANK) + " fixed axes");
    return {symbolic ? shape[0].cast<Dimension>().rows : PYLLM_ROWS_NONE, fixed};
}

Shape parse_row_shape(const std::string &op, const Tensor &x, const py::sequence &shape) {
    auto [rows, fixed] = parse_shape(op, shape);
    if (rows != x.layout().rows)
        refuse(op + ": the new shape must keep the symbolic axis of " + std::string(py::repr(shape_of(x))));
    return fixed;
}

Tensor input(const GraphPointer &graph, const py::sequence &shape, bool integer) {
    auto [rows, fixed] = parse_shape("input", shape);
    pyllm_layout layout{integer ? PYLLM_I32 : PYLLM_F32, rows, static_cast<int>(fixed.size()), {}};
    std::copy(fixed.begin(), fixed.end(), layout.shape);
    Tensor result = make_tensor(graph, pyllm_input, graph->pointer, &layout);
    graph->inputs.push_back(result.pointer);
    return result;
}

Tensor reshape_row(const Tensor &x, Shape shape) {
    if (auto unknown = std::find(shape.begin(), shape.end(), -1); unknown != shape.end()) {
        int64_t left = 1;
        for (int64_t size : x.row_shape())
            left *= size;
        for (int64_t size : shape)
            left /= std::max<int64_t>(size, 1);
        *unknown = std::max<int64_t>(left, 1);
    }
    return make_tensor(x.graph, pyllm_reshape, x.pointer, shape.size(), shape.data());
}

// NumPy's basic indexing. The symbolic axis takes only ":".
Tensor index(Tensor x, const py::object &key) {
    py::list items = py::isinstance<py::tuple>(key) ? py::tuple(key) : py::make_tuple(key);
    py::slice all{py::none(), py::none(), py::none()};
    int axes = x.symbolic_axes() + x.layout().rank, named_axes = 0, ellipses = 0;
    for (py::handle item : items) {
        bool is_ellipsis = item.is(py::ellipsis()), names_axis = !is_ellipsis && !item.is_none();
        if ((ellipses += is_ellipsis) > 1 ||
            (names_axis && !py::isinstance<py::slice>(item) && !PyIndex_Check(item.ptr())))
            refuse("index: takes integers, slices, None and one ellipsis");
        named_axes += names_axis;
    }
    if (named_axes > axes)
        refuse("index: too many indices for " + std::string(py::repr(shape_of(x))));

    Shape shape;
    int axis = -x.symbolic_axes();
    auto keep_axes = [&](int end) {
        for (; axis < std::min(end, x.layout().rank); axis++)
            if (axis >= 0)
                shape.push_back(x.layout().shape[axis]);
    };
    for (py::handle item : items) {
        if (item.is(py::ellipsis())) {
            keep_axes(axis + axes - named_axes);
        } else if (item.equal(all)) {
            keep_axes(axis + 1);
        } else if (axis < 0) {
            refuse("index: the symbolic axis stays first and whole");
        } else if (item.is_none()) {
            shape.push_back(1);
        } else if (py::isinstance<py::slice>(item)) {
            py::ssize_t start, stop, step, length;
            if (!item.cast<py::slice>().compute(x.layout().shape[axis], &start, &stop, &step, &length))
                throw py::error_already_set();
            x = make_tensor(x.graph, pyllm_slice, x.pointer, axis, start, stop, step);
            keep_axes(axis + 1);
        } else {
            int64_t position = item.cast<int>();
            position += position < 0 ? x.layout().shape[axis] : 0;
            x = make_tensor(x.graph, pyllm_slice, x.pointer, axis++, position, position + 1, 1);
        }
    }
    keep_axes(x.layout().rank);
    return shape == x.row_shape() ? x : reshape_row(x, shape);
}

Tensor named(const Tensor &x, const std::string &name) {
    if (x.graph->names.count(name))
        refuse("named: two tensors are called '" + name + "'");
    Tensor result = make_tensor(x.graph, pyllm_name, x.pointer, name.c_str());
    x.graph->names.insert(name);
    return result;
}

Tensor within(const GraphPointer &graph, const pyllm_tensor *tensor) {
    return {graph, const_cast<pyllm_tensor *>(tensor)};
}

py::dict names_of(const GraphPointer &graph) {
    py::dict names;
    for (int index = 0; const pyllm_tensor *tensor = pyllm_graph_tensor(graph->pointer, index); index++) {
        pyllm_op op = pyllm_tensor_op(tensor);
        if (pyllm_tensor_name(tensor) && op != PYLLM_OP_WEIGHT && op != PYLLM_OP_CACHE_WRITE)
            names[pyllm_tensor_name(tensor)] = within(graph, tensor);
    }
    return names;
}

std::vector<Tensor> operands_of(const Tensor &x) {
    std::vector<Tensor> operands;
    for (int index = 0; index < PYLLM_MAX_INPUTS; index++)
        if (const pyllm_tensor *input = pyllm_tensor_input(x.pointer, index))
            operands.push_back(within(x.graph, input));
    return operands;
}

std::vector<Tensor> inputs_of(const GraphPointer &graph) {
    std::vector<Tensor> inputs;
    for (pyllm_tensor *tensor : graph->inputs)
        inputs.push_back({graph, tensor});
    return inputs;
}

pyllm_cache_type to_cache_type(std::pair<int, int> codes) {
    return {static_cast<pyllm_type>(codes.first), static_cast<pyllm_type>(codes.second)};
}

py::tuple cost_of(Graph &graph, int sequences, int length, int tokens, int outputs, std::pair<int, int> cache_type) {
    pyllm_step_size step{sequences, length, tokens, outputs, to_cache_type(cache_type)};
    pyllm_cost cost = pyllm_graph_cost(graph.pointer, &step);
    py::dict operations;
    for (size_t type = 0; type < std::size(cost.operations); type++)
        if (cost.operations[type])
            operations[py::int_(type)] = cost.operations[type];
    return py::make_tuple(operations, cost.bytes);
}

py::list operations_of(Graph &graph) {
    py::list operations;
    for (int index = 0; const pyllm_tensor *tensor = pyllm_graph_tensor(graph.pointer, index); index++)
        if (const char *reason = pyllm_tensor_device_reason(tensor))
            operations.append(
                py::make_tuple(pyllm_op_name(pyllm_tensor_op(tensor)), pyllm_tensor_device(tensor), reason));
    return operations;
}

std::vector<size_t> cache_bytes(Graph &graph, std::pair<int, int> type, int32_t length) {
    std::vector<size_t> bytes;
    for (int device = 0; device < PYLLM_MAX_DEVICES; device++)
        bytes.push_back(pyllm_graph_cache_bytes(graph.pointer, to_cache_type(type), length, device));
    return bytes;
}

std::vector<size_t> buffer_bytes(Graph &graph, const std::vector<Tensor> &outputs, int32_t max_tokens,
                                 int32_t max_outputs) {
    std::vector<pyllm_tensor *> tensors;
    for (const Tensor &output : outputs)
        tensors.push_back(output.pointer);
    pyllm_plan_options options{};
    options.max_tokens = max_tokens;
    options.outputs = tensors.data();
    options.output_count = tensors.size();
    options.max_outputs = max_outputs;
    std::vector<size_t> bytes(PYLLM_MAX_DEVICES);
    check(pyllm_plan_measure(graph.pointer, &options, bytes.data()));
    return bytes;
}

void bind_dimension(py::module_ &module) {
    auto name = [](Dimension self) { return std::string(self.rows == PYLLM_ROWS_TOKENS ? "tokens" : "outputs"); };
    py::class_<Dimension> dimension(module, "Dimension");
    dimension.def("__repr__", name)
        .def(
            "__eq__", [](Dimension self, Dimension other) { return self.rows == other.rows; }, py::is_operator())
        .def("__hash__", [](Dimension self) { return static_cast<int>(self.rows); });
    for (const char *method : {"__int__", "__index__", "__bool__"})
        dimension.def(method, [name](Dimension self) {
            refuse("the number of " + name(self) + " is not known while a graph is built");
        });
    module.attr("TOKENS") = Dimension{PYLLM_ROWS_TOKENS};
    module.attr("OUTPUTS") = Dimension{PYLLM_ROWS_OUTPUTS};
    module.attr("WHOLE_SEQUENCE") = PYLLM_WHOLE_SEQUENCE;
}

void bind_tensor(py::module_ &module) {
    py::class_<Tensor> tensor(module, "Tensor", "A value in a graph, with a shape but no data.");
    tensor.attr("__array_ufunc__") = py::none(); // so that `array * tensor` comes here
    tensor.def_readonly("graph", &Tensor::graph, "The graph that it belongs to.")
        .def_property_readonly("shape", shape_of, "Its sizes, of which the first may be symbolic.")
        .def_property_readonly(
            "dtype", [](const Tensor &x) { return x.layout().type == PYLLM_I32 ? "int32" : "float32"; },
            "Either float32 or int32.")
        .def_property_readonly(
            "device", [](const Tensor &x) { return pyllm_tensor_device(x.pointer); },
            "Where it is computed, as `pyllm_tensor_device` numbers the devices.")
        .def_property_readonly("_name", [](const Tensor &x) { return pyllm_tensor_name(x.pointer); })
        .def_property_readonly("_op", [](const Tensor &x) { return pyllm_op_name(pyllm_tensor_op(x.pointer)); })
        .def_property_readonly("_operands", operands_of)
        .def_property_readonly("_capsule", [](const Tensor &x) { return py::capsule(x.pointer, "pyllm_tensor"); })
        .def("__repr__",
             [](const Tensor &x) {
                 return py::str("<Tensor {} {}>").format(pyllm_type_name(x.layout().type), shape_of(x));
             })
        .def("__bool__", [](const Tensor &) { refuse("a tensor has no values while a graph is built"); })
        .def("__getitem__", index)
        .def("__neg__",
             [](const Tensor &x) { return apply(PYLLM_OP_MULTIPLY, {x, to_tensor(x.graph, py::float_(-1.0))}); })
        .def("named", named, "name"_a,
             "Offers the tensor to eval callbacks. Go on with the result, which callbacks can change.")
        .def(
            "reshape",
            [](const Tensor &x, const py::args &shape) { return reshape_row(x, parse_row_shape("reshape", x, shape)); },
            "The same values in another shape, whose first axis stays as it is.")
        .def(
            "broadcast_to",
            [](const Tensor &x, const py::args &shape) {
                Shape fixed = parse_row_shape("broadcast", x, shape);
                return make_tensor(x.graph, pyllm_broadcast, x.pointer, fixed.size(), fixed.data());
            },
            "Repeats axes of size 1, as in NumPy.")
        .def(
            "swap_axes",
            [](const Tensor &x, int first, int second) {
                return make_tensor(x.graph, pyllm_transpose, x.pointer, fixed_axis("swap_axes", x, first),
                                   fixed_axis("swap_axes", x, second));
            },
            "first"_a, "second"_a, "Exchanges two axes other than the first.")
        .def(
            "sum",
            [](const Tensor &x, int axis) {
                return apply(PYLLM_OP_SUM, {x}, option(&pyllm_op_options::axis, fixed_axis("sum", x, axis)));
            },
            "axis"_a, "Adds along an axis other than the first, in order, and drops it.");

    const std::pair<std::string, pyllm_op> operators[] = {
        {"add", PYLLM_OP_ADD}, {"sub", PYLLM_OP_SUBTRACT}, {"mul", PYLLM_OP_MULTIPLY}, {"truediv", PYLLM_OP_DIVIDE}};
    for (const auto &entry : operators) {
        pyllm_op op = entry.second;
        tensor.def(("__" + entry.first + "__").c_str(),
                   [op](const Tensor &x, py::handle other) { return apply(op, {x, to_tensor(x.graph, other)}); });
        tensor.def(("__r" + entry.first + "__").c_str(),
                   [op](const Tensor &x, py::handle other) { return apply(op, {to_tensor(x.graph, other), x}); });
    }
}

} // namespace

void bind_tensors(py::module_ &module) {
    py::class_<Graph, GraphPointer> graph(module, "Graph");
    bind_dimension(module);
    bind_tensor(module);
    graph
        .def(py::init([] {
            auto created = std::make_shared<Graph>();
            check(pyllm_graph_create(&created->pointer));
            return created;
        }))
        .def("input", input, "shape"_a, py::kw_only(), "integer"_a = false)
        .def("__contains__", [](Graph &self, const std::string &name) { return self.names.count(name) > 0; })
        .def("constant", to_tensor, "value"_a)
        .def("positions", [](const GraphPointer &self) { return make_tensor(self, pyllm_positions, self->pointer); })
        .def(
            "continue_on", [](Graph &self, int device) { check(pyllm_graph_continue_on(self.pointer, device)); },
            "device"_a)
        .def("cache_bytes", cache_bytes, "type"_a, "length"_a)
        .def("buffer_bytes", buffer_bytes, "outputs"_a, "max_tokens"_a, "max_outputs"_a = 0)
        .def("check_shift", [](Graph &self) { check(pyllm_graph_check_shift(self.pointer)); })
        .def_property_readonly("operations", operations_of)
        .def("cost", cost_of, py::kw_only(), "sequences"_a, "length"_a, "tokens"_a, "outputs"_a, "cache_type"_a)
        .def_property_readonly("block", [](Graph &self) { return pyllm_graph_block(self.pointer); })
        .def_property_readonly("inputs", inputs_of)
        .def_property_readonly("names", names_of)
        .def_property_readonly("_capsule", [](Graph &self) { return py::capsule(self.pointer, "pyllm_graph"); });
}
