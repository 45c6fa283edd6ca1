#include "device/fault.h"

#include <signal.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <utility>

#include "device/fiber.h"
#include "device/grid.h"
#include "device/memory.h"

namespace emulator {

// A signal handler writes these, without the runtime's lock.
static std::atomic<bool> is_claimed;
static std::atomic<cudaError_t> first_error;
static char first_description[2048];

static struct sigaction previous_actions[NSIG];

std::string format(const char *pattern, ...) {
    char text[sizeof first_description];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    return text;
}

void record_fault(cudaError_t error, const char *description) {
    if (is_claimed.exchange(true))
        return;
    snprintf(first_description, sizeof first_description, "%s", description);
    first_error = error;
}

cudaError_t recorded_fault() { return first_error; }
const char *fault_description() { return first_error ? first_description : ""; }

void clear_fault() {
    if (!first_error)
        return;
    for (int device = 0; device < MAX_DEVICES; device++)
        arenas[device].seal();
    first_error = cudaSuccess;
    is_claimed = false;
}

[[noreturn]] static void abort_crashed_kernel(int number, const void *address) {
    if (number == SIGFPE)
        abort_kernel(cudaErrorLaunchFailure, "an integer division by zero, or one that overflows");
    if (number == SIGILL || number == SIGTRAP)
        abort_kernel(cudaErrorLaunchFailure, "a trap");
    if (is_on_a_stack(uintptr_t(address)))
        abort_kernel(cudaErrorLaunchFailure, "a stack overflow");
    abort_kernel(cudaErrorIllegalAddress, "an access " + describe_address(address));
}

static void on_signal(int number, siginfo_t *details, void *context) {
    if (is_running_a_kernel())
        abort_crashed_kernel(number, details->si_addr);

    if (int device = device_of(details->si_addr); device >= 0 && number == SIGSEGV) {
        char description[96];
        snprintf(description, sizeof description, "host code touched the memory of device %d at %p", device,
                 details->si_addr);
        record_fault(cudaErrorIllegalAddress, description);
        arenas[device].breach(details->si_addr);
        return;
    }

    const struct sigaction &previous = previous_actions[number];
    if (previous.sa_flags & SA_SIGINFO)
        return previous.sa_sigaction(number, details, context);
    sigaction(number, &previous, nullptr);
    raise(number);
}

void catch_signals() {
    static bool is_done;
    if (std::exchange(is_done, true))
        return;
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    // The handler may jump away, so the signal must not be left blocked.
    action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP})
        sigaction(number, &action, &previous_actions[number]);
}

} // namespace emulator
