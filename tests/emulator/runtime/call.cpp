#include "runtime/call.h"

namespace emulator {

std::mutex runtime_lock;
thread_local int current_device;
PlannedFailure planned_failure = {0, cudaSuccess, ""};

static thread_local cudaError_t last_error;
// cudaGetErrorString gives this in place of the general text, until the thread's next error.
static thread_local struct {
    cudaError_t error;
    char text[2560];
} latest;

static const char *general_text(cudaError_t error) {
#define CASE(name, number, text) \
    case name: return text;
    switch (error) { EMULATOR_ERRORS(CASE) }
#undef CASE
    return "unrecognized error code";
}

static void check_driver() {
    if (settings.driver_version / 1000 < CUDART_VERSION / 1000)
        throw Refusal{cudaErrorInsufficientDriver, ""};
    if (!settings.devices)
        throw Refusal{cudaErrorNoDevice, ""};
}

static void check_health() {
    if (recorded_fault())
        throw Refusal{recorded_fault(), fault_description()};
}

static void attempt(Needs needs, const std::function<void()> &body, const char *name) {
    bool must_fail = ++counters.calls == planned_failure.call;
    if (must_fail)
        planned_failure.victim = name;
    if (needs == Needs::release)
        body();
    REFUSE_UNLESS(!must_fail, planned_failure.error, "%s was made to fail", name);

    if (needs == Needs::driver || needs == Needs::health)
        check_driver();
    if (needs == Needs::health) {
        check_device(current_device);
        check_health();
    }
    if (needs != Needs::release)
        body();
    if (needs == Needs::health || needs == Needs::release)
        check_health();
}

static cudaError_t report(cudaError_t error, const std::string &reason) {
    snprintf(latest.text, sizeof latest.text, "%s%s%s", general_text(error), reason.empty() ? "" : ": ",
             reason.c_str());
    return last_error = latest.error = error;
}

cudaError_t call(Needs needs, const std::function<void()> &body, const char *name) {
    std::lock_guard guard(runtime_lock);
    try {
        attempt(needs, body, name);
        return cudaSuccess;
    } catch (const Refusal &refusal) {
        return report(refusal.error, refusal.reason);
    } catch (const std::exception &exception) {
        return report(cudaErrorUnknown, exception.what());
    }
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaGetLastError() {
    if (recorded_fault())
        return report(recorded_fault(), fault_description());
    return std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorString(cudaError_t error) {
    return error && error == latest.error ? latest.text : general_text(error);
}

const char *cudaGetErrorName(cudaError_t error) {
#define CASE(name, number, text) \
    case name: return #name;
    switch (error) { EMULATOR_ERRORS(CASE) }
#undef CASE
    return general_text(error);
}
