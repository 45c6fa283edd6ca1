// Copies and fills. Both ends are checked when the work is asked for, and again when it is done.
#include <cstring>

#include "runtime/stream.h"

using namespace emulator;

namespace {

constexpr int HOST = -1;

struct Span {
    const void *start;
    size_t bytes;
    int device;

    std::string complaint() const {
        std::string place = device == HOST ? "pinned memory" : format("one allocation on device %d", device);
        return format("%zu bytes must be in %s, but start %s", bytes, place.c_str(), describe_address(start).c_str());
    }

    void check() const {
        if (device == HOST ? !is_pinned(start, bytes) : !arenas[device].holds(start, bytes))
            throw Refusal{cudaErrorInvalidValue, complaint()};
    }

    bool reach() const {
        if (device == HOST ? is_pinned(start, bytes) : arenas[device].reach(start, bytes))
            return true;
        record_fault(cudaErrorIllegalAddress, ("memory was freed before its copy: " + complaint()).c_str());
        return false;
    }
};

int64_t duration(size_t bytes, bool is_within_device) { return 1000 + bytes / (is_within_device ? 512 : 16); }

int64_t &counter(int to, int from) {
    if (to == HOST || from == HOST)
        return to == HOST ? counters.bytes_to_host : counters.bytes_to_device;
    return to == from ? counters.bytes_within_devices : counters.bytes_between_devices;
}

void enqueue_copy(Stream &stream, void *target, int to, const void *source, int from, size_t bytes) {
    if (!bytes)
        return;
    Span written{target, bytes, to}, read{source, bytes, from};
    written.check();
    read.check();
    uintptr_t distance = uintptr_t(target) - uintptr_t(source);
    REFUSE_UNLESS(distance >= bytes && -distance >= bytes, cudaErrorInvalidValue, "a copy's two ends overlap");
    counter(to, from) += bytes;
    enqueue(stream, Engine::copies, duration(bytes, to == from), [=] {
        if (written.reach() && read.reach())
            memcpy(target, source, bytes);
    });
}

} // namespace

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return call(Needs::health, [=] {
        REFUSE_UNLESS(kind >= cudaMemcpyHostToDevice && kind <= cudaMemcpyDeviceToDevice, cudaErrorInvalidValue,
                      "copies of kind %d are not emulated", kind);
        int device = uncaptured(stream).device;
        int to = kind == cudaMemcpyDeviceToHost ? HOST : device, from = kind == cudaMemcpyHostToDevice ? HOST : device;
        enqueue_copy(*stream, target, to, source, from, bytes);
    });
}

cudaError_t cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t bytes, cudaStream_t stream) {
    return call(Needs::health, [=] {
        check_device(to);
        check_device(from);
        enqueue_copy(uncaptured(stream), target, to, source, from, bytes);
    });
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t bytes, cudaStream_t stream) {
    return call(Needs::health, [=] {
        Span written{target, bytes, uncaptured(stream).device};
        if (!bytes)
            return;
        written.check();
        enqueue(*stream, Engine::copies, duration(bytes, true), [=] {
            if (written.reach())
                memset(target, value, bytes);
        });
    });
}
