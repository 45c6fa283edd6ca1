#include "runtime/controls.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "runtime/call.h"
#include "runtime/stream.h"

namespace emulator {

static bool is_set_to(const char *variable, const char *value) {
    return getenv(variable) && !strcmp(getenv(variable), value);
}

static int64_t number_in(const char *variable, int64_t otherwise) {
    const char *text = getenv(variable);
    return text && *text ? atoll(text) : otherwise;
}

static Settings initial_settings() {
    Settings initial = {};
    initial.devices = std::clamp<int64_t>(number_in("PYLLM_EMULATOR_DEVICES", 2), 0, MAX_DEVICES);
    initial.driver_version = is_set_to("PYLLM_EMULATOR_DEVICES", "no-driver") ? 0 : CUDART_VERSION;
    initial.capability = 80;
    initial.multiprocessors = number_in("PYLLM_EMULATOR_MULTIPROCESSORS", 4);
    initial.descending = is_set_to("PYLLM_EMULATOR_ORDER", "descending");
    initial.corrupt = number_in("PYLLM_EMULATOR_CORRUPT", 0);
    std::fill_n(initial.memory, MAX_DEVICES, number_in("PYLLM_EMULATOR_MEMORY", int64_t(4) << 30));
    return initial;
}

Settings settings = initial_settings();
Counters counters;

#pragma GCC visibility push(default)
extern "C" {

void emulator_get_settings(Settings *copy) {
    std::lock_guard guard(runtime_lock);
    *copy = settings;
}

void emulator_set_settings(const Settings *changed) {
    std::lock_guard guard(runtime_lock);
    settings = *changed;
}

void emulator_get_counters(Counters *copy) {
    std::lock_guard guard(runtime_lock);
    *copy = counters;
    copy->pinned_bytes = pinned_bytes();
    for (int device = 0; device < MAX_DEVICES; device++)
        copy->bytes_in_use[device] = arenas[device].bytes_in_use;
}

// 1 is the next call, and 0 is none.
void emulator_fail_call(int64_t number, cudaError_t error) {
    std::lock_guard guard(runtime_lock);
    planned_failure = {number ? counters.calls + number : 0, error, ""};
}

const char *emulator_failed_call() { return planned_failure.victim; }
const char *emulator_fault() { return fault_description(); }

void emulator_reset_fault() {
    std::lock_guard guard(runtime_lock);
    if (recorded_fault())
        for (int device = 0; device < MAX_DEVICES; device++)
            finish_device(device); // which drops the work that was left
    clear_fault();
    cudaGetLastError();
}
}
#pragma GCC visibility pop

} // namespace emulator
