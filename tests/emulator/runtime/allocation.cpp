// Allocating and freeing.
#include <algorithm>

#include "runtime/stream.h"

using namespace emulator;

static size_t free_bytes(int device) {
    return std::max<int64_t>(settings.memory[device] - arenas[device].bytes_in_use, 0);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    return call(Needs::health, [=] {
        *free = free_bytes(current_device);
        *total = settings.memory[current_device];
    });
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    return call(Needs::health, [=] {
        refuse_while_capturing();
        bool fits = bytes < Arena::BYTES && Arena::cost(bytes) <= free_bytes(current_device);
        *memory = bytes && fits ? arenas[current_device].allocate(bytes) : nullptr;
        if (bytes && !*memory)
            throw Refusal{cudaErrorMemoryAllocation, ""};
        counters.allocations++;
    });
}

cudaError_t cudaFree(void *memory) {
    return call(Needs::release, [=] {
        refuse_while_capturing();
        if (!memory)
            return;
        int device = device_of(memory);
        if (device >= 0) {
            counters.synchronisations++;
            finish_device(device);
        }
        REFUSE_UNLESS(device >= 0 && arenas[device].release(memory), cudaErrorInvalidValue, "nothing to free %s",
                      describe_address(memory).c_str());
    });
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    return call(Needs::health, [=] {
        refuse_while_capturing();
        *memory = bytes ? allocate_pinned(bytes) : nullptr;
        if (bytes && !*memory)
            throw Refusal{cudaErrorMemoryAllocation, ""};
        counters.allocations++;
    });
}

cudaError_t cudaFreeHost(void *memory) {
    return call(Needs::release, [=] {
        refuse_while_capturing();
        if (!memory)
            return;
        counters.synchronisations++;
        for (int device = 0; device < MAX_DEVICES; device++)
            finish_device(device);
        REFUSE_UNLESS(release_pinned(memory), cudaErrorInvalidValue, "no pinned memory to free %s",
                      describe_address(memory).c_str());
    });
}
