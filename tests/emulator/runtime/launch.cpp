// Launching kernels, alone or as graphs.
#include <climits>
#include <map>

#include "device/access.h"
#include "device/image.h"
#include "runtime/stream.h"

using namespace emulator;

struct CUgraph_st {
    int device;
    std::shared_ptr<const Launches> launches;
};

struct CUgraphExec_st : CUgraph_st {};

static constexpr int OLDEST_CAPABILITY = 80;
// Without launch bounds nvcc may give a thread 255 registers, and a block has 65,536.
static constexpr unsigned MAX_UNBOUNDED_THREADS = 256;

static auto &graphs = *new Handles<CUgraph_st>("graph", counters.graphs);
static auto &executables = *new Handles<CUgraphExec_st>("executable graph", counters.graphs);
static auto &shared_limits = *new std::map<std::pair<int, const void *>, size_t>; // by device and kernel

static void check_kernel(const void *kernel) {
    REFUSE_UNLESS(is_in_image(uintptr_t(kernel)), cudaErrorInvalidDeviceFunction, "%p is not a kernel", kernel);
    if (settings.capability < OLDEST_CAPABILITY)
        throw Refusal{cudaErrorNoKernelImageForDevice, ""};
}

static size_t &shared_limit(const void *kernel) {
    return shared_limits.try_emplace({current_device, kernel}, DEFAULT_SHARED_BYTES).first->second;
}

static unsigned thread_limit(const void *kernel) {
    unsigned bound = launch_bound(kernel);
    return bound ? bound : MAX_UNBOUNDED_THREADS;
}

static void check_limits(const cudaLaunchConfig_t &config, const BoundKernel &kernel) {
    auto [x, y, z] = config.gridDim;
    unsigned threads = config.blockDim.x;
    REFUSE_UNLESS(x && y && z && x <= INT_MAX && y <= 65535 && z <= 65535, cudaErrorInvalidConfiguration,
                  "a grid of (%u, %u, %u) blocks", x, y, z);
    REFUSE_UNLESS(threads && threads <= MAX_THREADS, cudaErrorInvalidConfiguration, "a block of %u threads", threads);
    REFUSE_UNLESS(config.blockDim.y == 1 && config.blockDim.z == 1 && !config.numAttrs, cudaErrorNotSupported,
                  "only blocks of one dimension, without attributes, are emulated");
    REFUSE_UNLESS(threads <= thread_limit(kernel.entry), cudaErrorLaunchOutOfResources,
                  "a block of %u threads, where launch bounds allow %u", threads, thread_limit(kernel.entry));
    REFUSE_UNLESS(config.dynamicSmemBytes <= shared_limit(kernel.entry), cudaErrorInvalidValue,
                  "%zu bytes of shared memory, with a limit of %zu on device %d", config.dynamicSmemBytes,
                  shared_limit(kernel.entry), current_device);
    REFUSE_UNLESS(kernel.parameter_bytes <= MAX_PARAMETER_BYTES, cudaErrorInvalidValue, "%zu bytes of arguments",
                  kernel.parameter_bytes);
}

static void check_current(const Stream &stream) {
    REFUSE_UNLESS(stream.device == current_device, cudaErrorInvalidResourceHandle,
                  "a launch in a stream of device %d, while device %d is current", stream.device, current_device);
}

// A kernel takes a microsecond, and a nanosecond for each thread.
static void enqueue_launches(Stream &stream, std::shared_ptr<const Launches> launches) {
    int64_t duration = 0;
    for (const Launch &launch : *launches)
        duration += 1000 + uint64_t(launch.threads) * launch.blocks.x * launch.blocks.y * launch.blocks.z;
    enqueue(stream, Engine::kernels, duration, [=] {
        for (const Launch &launch : *launches)
            if (!recorded_fault())
                run_grid(launch, settings.descending, settings.corrupt);
    });
}

static void submit(const cudaLaunchConfig_t &config, const BoundKernel &kernel) {
    Stream &stream = streams[config.stream];
    check_kernel(kernel.entry);
    try {
        check_current(stream);
        check_limits(config, kernel);
    } catch (Refusal &refusal) {
        if (stream.capture)
            stream.capture->is_invalidated = true;
        refusal.reason += ", for " + function_name(kernel.entry);
        throw;
    }

    auto *closure = static_cast<const char *>(kernel.closure);
    Launch launch{stream.device, config.gridDim, config.blockDim.x, config.dynamicSmemBytes, kernel.entry, kernel.run};
    launch.closure.assign(closure, closure + kernel.closure_bytes);
    if (!stream.capture) {
        counters.kernel_launches++;
        enqueue_launches(stream, std::make_shared<Launches>(1, launch));
    } else if (stream.capture->is_invalidated) {
        throw Refusal{cudaErrorStreamCaptureInvalidated, ""};
    } else {
        stream.capture->launches.push_back(std::move(launch));
    }
}

cudaError_t emulator::launch(const cudaLaunchConfig_t &config, const BoundKernel &kernel) {
    return call(Needs::health, [&] { submit(config, kernel); }, "cudaLaunchKernelEx");
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    return call(Needs::health, [=] {
        check_kernel(kernel);
        REFUSE_UNLESS(attribute == cudaFuncAttributeMaxDynamicSharedMemorySize, cudaErrorInvalidValue,
                      "attribute %d is not emulated", attribute);
        REFUSE_UNLESS(size_t(value) <= MAX_SHARED_BYTES, cudaErrorInvalidValue,
                      "%d bytes of shared memory, of the device's %zu", value, MAX_SHARED_BYTES);
        shared_limit(kernel) = value;
    });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *kernel) {
    return call(Needs::health, [=] {
        check_kernel(kernel);
        *attributes = {int(thread_limit(kernel)), int(shared_limit(kernel)), OLDEST_CAPABILITY,
                       int(settings.capability)};
    });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return call(Needs::health, [=] {
        REFUSE_UNLESS(mode == cudaStreamCaptureModeThreadLocal, cudaErrorNotSupported,
                      "only thread-local capture is emulated");
        REFUSE_UNLESS(!streams[stream].capture, cudaErrorIllegalState, "the stream is capturing already");
        stream->capture = Capture{std::this_thread::get_id()};
    });
}

// The capture ends even if the call fails.
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = nullptr;
    cudaError_t status = call(Needs::release, [=] {
        REFUSE_UNLESS(streams[stream].capture, cudaErrorIllegalState, "the stream is not capturing");
        if (stream->capture->owner != std::this_thread::get_id())
            throw Refusal{cudaErrorStreamCaptureWrongThread, ""};
        Capture capture = *std::exchange(stream->capture, std::nullopt);
        if (capture.is_invalidated)
            throw Refusal{cudaErrorStreamCaptureInvalidated, ""};
        *graph = graphs.add({stream->device, std::make_shared<Launches>(std::move(capture.launches))});
    });
    if (status && *graph) {
        std::lock_guard guard(runtime_lock);
        graphs.remove(std::exchange(*graph, nullptr));
    }
    return status;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return call(Needs::health, [=] {
        REFUSE_UNLESS(!flags, cudaErrorNotSupported, "flags are not emulated");
        *executable = executables.add({graphs[graph]});
    });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    return call(Needs::health, [=] {
        check_current(uncaptured(stream));
        REFUSE_UNLESS(executables[executable].device == stream->device, cudaErrorInvalidValue,
                      "a graph of device %d in a stream of device %d", executable->device, stream->device);
        counters.graph_launches++;
        enqueue_launches(*stream, executable->launches);
    });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return call(Needs::release, [=] { graphs.remove(graph); });
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return call(Needs::release, [=] { executables.remove(executable); });
}
