// The first thing that goes wrong on any device. It is kept until it is cleared, and no work is done meanwhile.
#pragma once

#include <string>

#include "emulator/runtime_api.h"

#pragma GCC visibility push(hidden)
namespace emulator {

[[gnu::format(printf, 1, 2)]] std::string format(const char *pattern, ...);

void record_fault(cudaError_t error, const char *description);
cudaError_t recorded_fault();
const char *fault_description();
void clear_fault();

// Turns the crashes of kernels, and the host's accesses to a device's memory, into faults.
void catch_signals();

} // namespace emulator
#pragma GCC visibility pop
