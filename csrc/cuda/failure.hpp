// Within this library a failure is an exception. interface.cpp turns it into a status for the core.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "pyllm.h"

struct Failure {
    pyllm_status status;
    std::string message;
};

inline void check(cudaError_t error, const char *action) {
    if (error == cudaSuccess)
        return;
    cudaGetLastError(); // so that no later call is blamed
    throw Failure{error == cudaErrorMemoryAllocation ? PYLLM_OUT_OF_MEMORY : PYLLM_DEVICE_ERROR,
                  std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(error)};
}

// For letting go of things, which has nobody to report to. If the device has failed, its next use says so.
inline void tolerate(cudaError_t error) {
    if (error != cudaSuccess)
        cudaGetLastError();
}

// Owns a stream, an event or a graph.
template <typename Handle, cudaError_t (*Destroy)(Handle)> struct Owned {
    Handle handle = nullptr;

    Owned() = default;
    Owned(const Owned &) = delete;
    Owned &operator=(const Owned &) = delete;
    ~Owned() {
        if (handle)
            tolerate(Destroy(handle));
    }
    operator Handle() const { return handle; }
};

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
