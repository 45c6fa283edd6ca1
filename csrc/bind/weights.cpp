// pyllm._graph, part one: the machine, backends and weights.
#include <optional>

#include "objects.hpp"

using namespace py::literals;

std::shared_ptr<Weight> make_weight(int type, const Shape &shape) {
    auto weight = std::make_shared<Weight>();
    weight->type = static_cast<pyllm_type>(type);
    weight->shape = shape;
    check(pyllm_weight_create(weight->type, shape.size(), shape.data(), &weight->pointer));
    return weight;
}

namespace {

std::shared_ptr<Backend> make_backend(const std::optional<std::string> &name, int threads) {
    auto backend = std::make_shared<Backend>();
    check(name == "reference" ? pyllm_reference_backend_create(&backend->pointer)
                              : pyllm_cpu_backend_create(name ? name->c_str() : nullptr, threads, &backend->pointer));
    return backend;
}

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    while (const char *name = pyllm_instruction_set(names.size()))
        names.emplace_back(name);
    return names;
}

int64_t count_rows(const Bytes &data, int type, int64_t columns) {
    size_t row_bytes = pyllm_row_bytes(static_cast<pyllm_type>(type), columns);
    if (!row_bytes || data.size() % row_bytes)
        refuse("the data is not whole rows of its type");
    return data.size() / row_bytes;
}

Bytes convert(Backend &backend, const Bytes &data, int source_type, int target_type, int64_t columns) {
    auto source = static_cast<pyllm_type>(source_type), target = static_cast<pyllm_type>(target_type);
    int64_t rows = count_rows(data, source, columns);
    Bytes result(Shape{rows, static_cast<int64_t>(pyllm_row_bytes(target, columns))});
    check_without_gil([&] {
        return pyllm_convert_rows(backend.pointer, source, data.data(), target, result.mutable_data(), rows, columns);
    });
    return result;
}

Bytes quantize(Backend &backend, const Bytes &data, int source_type, int target_type, int64_t columns,
               const std::optional<py::array_t<float, py::array::c_style>> &importance) {
    auto source = static_cast<pyllm_type>(source_type), target = static_cast<pyllm_type>(target_type);
    int64_t rows = count_rows(data, source, columns);
    if (importance && importance->size() != columns)
        refuse("the importance is not one number for each column");
    Bytes result(Shape{rows, static_cast<int64_t>(pyllm_row_bytes(target, columns))});
    check_without_gil([&] {
        return pyllm_quantize_rows(backend.pointer, source, data.data(), target, result.mutable_data(), rows, columns,
                                   importance ? importance->data() : nullptr);
    });
    return result;
}

std::optional<int64_t> find_non_finite_row(Backend &backend, const Bytes &data, int type, int64_t columns) {
    int64_t rows = count_rows(data, type, columns), row;
    check_without_gil([&] {
        return pyllm_find_non_finite_row(backend.pointer, static_cast<pyllm_type>(type), data.data(), rows, columns,
                                         &row);
    });
    return row < 0 ? std::nullopt : std::optional(row);
}

void borrow(Weight &weight, const Bytes &data) {
    check(pyllm_weight_borrow(weight.pointer, data.data(), data.size()));
    weight.memory = data;
}

void pack(Weight &weight, const std::shared_ptr<Backend> &backend, const Bytes &data) {
    check_without_gil([&] { return pyllm_weight_pack(weight.pointer, backend->pointer, data.data(), data.size()); });
    weight.memory = py::cast(backend);
}

double multiply_ceiling(Backend &backend, int type) {
    double rate;
    check_without_gil(
        [&] { return pyllm_cpu_multiply_ceiling(backend.pointer, static_cast<pyllm_type>(type), &rate); });
    return rate;
}

double read_ceiling(Backend &backend, size_t bytes) {
    double rate;
    check_without_gil([&] { return pyllm_cpu_read_ceiling(backend.pointer, bytes, &rate); });
    return rate;
}

int gpu_count() {
    int count;
    check_without_gil([&] { return pyllm_gpu_count(&count); });
    return count;
}

py::dict describe_gpu(int device) {
    pyllm_gpu_description gpu;
    check_without_gil([&] { return pyllm_gpu_describe(device, &gpu); });
    return py::dict("name"_a = std::string(gpu.name), "major"_a = gpu.major, "minor"_a = gpu.minor,
                    "driver_version"_a = gpu.driver_version, "free_bytes"_a = gpu.free_bytes,
                    "total_bytes"_a = gpu.total_bytes);
}

std::pair<double, double> gpu_ceilings(int device) {
    std::pair<double, double> rates;
    check_without_gil([&] { return pyllm_gpu_ceilings(device, &rates.first, &rates.second); });
    return rates;
}

} // namespace

void bind_weights(py::module_ &module) {
    module.def("default_threads", pyllm_default_threads);
    module.def("memory_bytes", pyllm_memory_bytes);
    module.def("instruction_sets", instruction_sets);
    module.attr("CPU") = PYLLM_CPU;
    module.def("gpu_count", gpu_count);
    module.def("describe_gpu", describe_gpu, "device"_a);
    module.def("gpu_ceilings", gpu_ceilings, "device"_a);
    module.def(
        "supports_type",
        [](int type) {
            return type != PYLLM_I32 && type < PYLLM_A8_32 && pyllm_type_name(static_cast<pyllm_type>(type));
        },
        "type"_a);

    module.def("can_quantize", [](int type) { return pyllm_can_quantize(static_cast<pyllm_type>(type)); }, "type"_a);

    py::class_<Backend, std::shared_ptr<Backend>>(module, "Backend")
        .def(py::init(&make_backend), "name"_a = py::none(), "threads"_a = 0)
        .def_property_readonly("name", [](Backend &self) { return pyllm_backend_name(self.pointer); })
        .def_property_readonly("threads", [](Backend &self) { return pyllm_backend_threads(self.pointer); })
        .def_property_readonly("_capsule", [](Backend &self) { return py::capsule(self.pointer, "pyllm_backend"); })
        .def("multiply_ceiling", multiply_ceiling, "type"_a)
        .def("read_ceiling", read_ceiling, "bytes"_a)
        .def("convert", convert, "data"_a, "source_type"_a, "target_type"_a, "columns"_a)
        .def("quantize", quantize, "data"_a, "source_type"_a, "target_type"_a, "columns"_a, "importance"_a = py::none())
        .def("find_non_finite_row", find_non_finite_row, "data"_a, "type"_a, "columns"_a);

    py::class_<Weight, std::shared_ptr<Weight>>(module, "Weight")
        .def(py::init(&make_weight), "type"_a, "shape"_a)
        .def_property_readonly("type", [](Weight &self) { return static_cast<int>(self.type); })
        .def_property_readonly("shape", [](Weight &self) { return py::tuple(py::cast(self.shape)); })
        .def_property_readonly("device", [](Weight &self) { return pyllm_weight_device(self.pointer); })
        .def_property_readonly("gpu_bytes", [](Weight &self) { return pyllm_weight_gpu_bytes(self.pointer); })
        .def(
            "name", [](Weight &self, const std::string &name) { check(pyllm_weight_name(self.pointer, name.c_str())); },
            "name"_a)
        .def(
            "place", [](Weight &self, int device) { check(pyllm_weight_place(self.pointer, device)); }, "device"_a)
        .def("borrow", borrow, "data"_a)
        .def("pack", pack, "backend"_a.none(false), "data"_a);
}

PYBIND11_MODULE(_graph, module) {
    module.doc() =
        "The ops that graphs are made of. Shapes are in NumPy order, and only the first axis can be symbolic.";
    bind_weights(module);
    bind_tensors(module);
    bind_ops(module);
}
