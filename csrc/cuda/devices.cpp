#include "cuda/devices.hpp"

#include <algorithm>
#include <cstdio>

static std::string version_name(int version) {
    return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

int count_gpus() {
    int driver = 0, count = 0;
    check(cudaDriverGetVersion(&driver), "find the driver");
    if (driver == 0)
        throw Failure{PYLLM_DEVICE_ERROR, "no NVIDIA driver is installed"};
    cudaError_t error = cudaGetDeviceCount(&count);
    tolerate(error);
    if (error == cudaErrorInsufficientDriver)
        throw Failure{PYLLM_DEVICE_ERROR, "the NVIDIA driver is for CUDA " + version_name(driver) +
                                              ", and pyllm was built with " + version_name(CUDART_VERSION)};
    if (error == cudaErrorNoDevice || (error == cudaSuccess && count == 0))
        throw Failure{PYLLM_DEVICE_ERROR, "the NVIDIA driver finds no GPU, or CUDA_VISIBLE_DEVICES hides them all"};
    check(error, "count the GPUs");
    return count;
}

pyllm_gpu_description describe_gpu(int device) {
    pyllm_gpu_description description = {};
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, device - 1), "describe a GPU");
    snprintf(description.name, sizeof description.name, "%s", properties.name);
    description.major = properties.major;
    description.minor = properties.minor;
    std::string which = "cuda:" + std::to_string(device - 1) + " (" + properties.name + ") has compute capability " +
                        std::to_string(properties.major) + "." + std::to_string(properties.minor);
    if (properties.major < 8)
        throw Failure{PYLLM_DEVICE_ERROR, which + ", and pyllm needs 8.0 or later"};
    check(cudaSetDevice(device - 1), "start on a GPU");
    if (cudaError_t error = try_loading_kernels(); error != cudaSuccess) {
        tolerate(error);
        if (error == cudaErrorMemoryAllocation)
            throw Failure{PYLLM_OUT_OF_MEMORY,
                          "cuda:" + std::to_string(device - 1) +
                              " has no memory left even for pyllm's kernels; other programs hold it"};
        throw Failure{PYLLM_DEVICE_ERROR, which + ", and cannot load pyllm's kernels: " + cudaGetErrorString(error) +
                                              "; PYLLM_CUDA_ARCHITECTURES says what they are built for"};
    }
    check(cudaDriverGetVersion(&description.driver_version), "find the driver");
    check(cudaMemGetInfo(&description.free_bytes, &description.total_bytes), "measure free memory");
    return description;
}

// The best rate of a few runs of `work`, which returns its size.
template <typename Work> static double best_rate(queue &owner, Work work) {
    Event start, stop;
    for (Event *event : {&start, &stop})
        check(cudaEventCreateWithFlags(&event->handle, cudaEventDefault), "create an event");
    double best = 0;
    for (int run = 0; run < 4; run++) {
        check(cudaEventRecord(start, owner.target().stream), "record an event");
        double size = work();
        check(cudaEventRecord(stop, owner.target().stream), "record an event");
        owner.finish();
        float milliseconds;
        check(cudaEventElapsedTime(&milliseconds, start, stop), "time its work");
        best = std::max(best, size / milliseconds * 1000);
    }
    return best;
}

void measure_ceilings(int device, double &bytes_per_second, double &operations_per_second) {
    // Far more than any level 2 cache holds.
    size_t bytes = smaller(describe_gpu(device).free_bytes / 8, 1 << 30) / 256 * 256;
    queue owner(device);
    char *memory = owner.allocate(2 * bytes, "measuring it", "free some");
    check(cudaMemsetAsync(memory, 1, bytes, owner.target().stream), "clear memory");
    bytes_per_second = best_rate(owner, [&] { return owner.copy(memory + bytes, owner, memory, bytes), 2.0 * bytes; });
    operations_per_second =
        best_rate(owner, [&] { return launch_multiplications(owner.target(), reinterpret_cast<float *>(memory)); });
}
