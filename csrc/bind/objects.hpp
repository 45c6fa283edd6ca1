// Owners of the core's objects, and the translation of its statuses. Each owner keeps alive what its object points to.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <memory>
#include <string>
#include <thread>
#include <unordered_set>
#include <vector>

#include "pyllm.h"

namespace py = pybind11;

using Shape = std::vector<int64_t>;
using Bytes = py::array_t<uint8_t, py::array::c_style>;

[[noreturn]] inline void raise(pyllm_status status, const std::string &message) {
    py::object error = py::module_::import("pyllm.errors").attr("_from_status")(static_cast<int>(status), message);
    PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
    throw py::error_already_set();
}

[[noreturn]] inline void refuse(const std::string &message) { raise(PYLLM_INVALID_ARGUMENT, message); }

inline void check(pyllm_status status) {
    if (status != PYLLM_OK)
        raise(status, pyllm_last_error());
}

// Before 3.14, Python unwinds a daemon thread that asks for the GIL once the interpreter is ending. That would abort in
// a destructor, and run others without the GIL, so the thread sleeps until the process ends.
template <typename Call> void sleep_if_unwound(Call call) {
    try {
        call();
    } catch (...) {
        while (true)
            std::this_thread::sleep_for(std::chrono::hours(1));
    }
}

template <typename Call> void check_without_gil(Call call) {
    auto restore = [](PyThreadState *thread) { sleep_if_unwound([&] { PyEval_RestoreThread(thread); }); };
    std::unique_ptr<PyThreadState, decltype(restore)> released(PyEval_SaveThread(), restore);
    pyllm_status status = call();
    released.reset();
    check(status);
}

template <typename Object, void (*Free)(Object *)> struct Owner {
    Object *pointer = nullptr;

    Owner() = default;
    Owner(const Owner &) = delete;
    Owner &operator=(const Owner &) = delete;
    ~Owner() { Free(pointer); }
};

struct Backend : Owner<pyllm_backend, pyllm_backend_free> {};

struct Weight : Owner<pyllm_weight, pyllm_weight_free> {
    pyllm_type type;
    Shape shape;
    py::object memory; // the array or the backend that holds the data

    ~Weight() {
        sleep_if_unwound([&] { memory.release().dec_ref(); }); // unmapping a file lets go of the GIL
    }
};

struct Graph : Owner<pyllm_graph, pyllm_graph_free> {
    std::vector<std::shared_ptr<Weight>> weights;
    std::vector<pyllm_tensor *> inputs;
    std::unordered_set<std::string> names;
};

using GraphPointer = std::shared_ptr<Graph>;

struct Tensor {
    GraphPointer graph;
    pyllm_tensor *pointer;

    const pyllm_layout &layout() const { return *pyllm_tensor_layout(pointer); }
    int symbolic_axes() const { return layout().rows != PYLLM_ROWS_NONE; }
    Shape row_shape() const { return Shape(layout().shape, layout().shape + layout().rank); }
};

// The size of a tensor's outermost axis, which only a batch decides.
struct Dimension {
    pyllm_rows rows;
};

// Calls a function of the core whose last parameter receives a tensor of `graph`.
template <typename Function, typename... Arguments>
Tensor make_tensor(const GraphPointer &graph, Function function, Arguments... arguments) {
    Tensor result{graph, nullptr};
    check(function(arguments..., &result.pointer));
    return result;
}

template <typename Value> pyllm_op_options option(Value pyllm_op_options::*member, Value value) {
    pyllm_op_options options{};
    options.*member = value;
    return options;
}

std::shared_ptr<Weight> make_weight(int type, const Shape &shape);

// A tensor, a weight, or a number or array to use as a constant.
Tensor to_tensor(const GraphPointer &graph, const py::handle &operand);
Tensor apply(pyllm_op op, const std::vector<Tensor> &operands, const pyllm_op_options &options = {});
int fixed_axis(const std::string &op, const Tensor &x, int axis);

void bind_weights(py::module_ &module);
void bind_tensors(py::module_ &module);
void bind_ops(py::module_ &module);
