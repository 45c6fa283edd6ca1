// Runs a kernel: one block at a time, and each of its warps alone as far as it can go.
#pragma once

#include <string>
#include <vector>

#include "emulator/runtime_api.h"

#pragma GCC visibility push(hidden)
namespace emulator {

constexpr unsigned MAX_THREADS = 1024;
constexpr size_t MAX_PARAMETER_BYTES = 4096;

struct Launch {
    int device;
    dim3 blocks;
    unsigned threads;
    size_t shared_bytes;
    const void *entry;
    void (*run)(const void *closure);
    std::vector<char> closure;
};

// The order is that of blocks, of warps and of lanes.
void run_grid(const Launch &launch, bool is_descending, bool is_corrupted);

// Whether the calling thread of the host is.
bool is_running_a_kernel();

// Records a fault of the current thread, at `code` if that is known, and returns from `run_grid`.
[[noreturn]] void abort_kernel(cudaError_t error, std::string what, const void *code = nullptr);

} // namespace emulator
#pragma GCC visibility pop
