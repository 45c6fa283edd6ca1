// What tests can set and count. tests/cuda/emulator.py has the same fields, and says what they mean.
#pragma once

#include <cstdint>

#include "device/memory.h"

namespace emulator {

struct Settings {
    int64_t devices, driver_version, capability, multiprocessors, descending, corrupt;
    int64_t memory[MAX_DEVICES];
};

struct Counters {
    int64_t pinned_bytes, streams, events, graphs;
    int64_t calls, allocations, synchronisations, kernel_launches, graph_launches;
    int64_t bytes_to_device, bytes_to_host, bytes_between_devices, bytes_within_devices;
    int64_t clock;
    int64_t bytes_in_use[MAX_DEVICES], busy[MAX_DEVICES];
};

extern Settings settings;
extern Counters counters;

} // namespace emulator
