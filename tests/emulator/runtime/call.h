// What every call of the runtime has in common: the lock, the count, and the way that errors come out.
#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <string>

#include "device/fault.h"
#include "runtime/controls.h"

namespace emulator {

struct Refusal {
    cudaError_t error;
    std::string reason;
};

#define REFUSE_UNLESS(condition, error, ...) \
    ((condition) ? void() : throw emulator::Refusal{error, emulator::format(__VA_ARGS__)})

enum class Needs {
    nothing,
    driver,
    // After a fault the call does nothing but report it.
    health,
    // It reports a fault or a planned failure, but does its work first. What is left over is then the caller's leak.
    release,
};

// `body` throws a Refusal to fail.
cudaError_t call(Needs needs, const std::function<void()> &body, const char *name = __builtin_FUNCTION());

extern std::mutex runtime_lock;
extern thread_local int current_device;

inline void check_device(int device) {
    REFUSE_UNLESS(device >= 0 && device < settings.devices, cudaErrorInvalidDevice, "there is no device %d", device);
}

struct PlannedFailure {
    int64_t call;
    cudaError_t error;
    const char *victim;
};

extern PlannedFailure planned_failure;

// The live objects of one kind, so that a stale or null handle is an error and not a crash.
template <class T> class Handles {
  public:
    Handles(const char *what, int64_t &counter) : kind(what), count(counter) {}

    T *add(T object) {
        count++;
        return *live.insert(new T(std::move(object))).first;
    }

    T &operator[](T *handle) const {
        REFUSE_UNLESS(live.count(handle), cudaErrorInvalidResourceHandle, "%p is not a live %s", (void *)handle, kind);
        return *handle;
    }

    void remove(T *handle) {
        live.erase(&(*this)[handle]);
        delete handle;
        count--;
    }

    auto begin() const { return live.begin(); }
    auto end() const { return live.end(); }

  private:
    const char *kind;
    int64_t &count;
    std::set<T *> live;
};

} // namespace emulator
