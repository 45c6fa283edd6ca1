// A stack for each thread of a block, and the switch between them.
#pragma once

#include <cstddef>
#include <cstdint>

#if !defined(__x86_64__) || defined(EMULATOR_UCONTEXT)
#include <ucontext.h>
#define EMULATOR_UCONTEXT 1
#endif

#pragma GCC visibility push(hidden)
namespace emulator {

constexpr size_t STACK_COUNT = 1024, STACK_BYTES = 256 << 10;

struct Fiber {
#ifdef EMULATOR_UCONTEXT
    ucontext_t context;
#else
    void *stack_pointer;
#endif
};

// The stacks lie end to end from here, each aligned to its size.
extern const uintptr_t first_stack;

inline bool is_on_a_stack(uintptr_t address) { return address - first_stack < STACK_COUNT * STACK_BYTES; }

// `entry` must not return.
void prepare_fiber(Fiber &fiber, size_t stack, void (*entry)());
extern "C" void switch_fiber(Fiber *from, Fiber *to);

} // namespace emulator
#pragma GCC visibility pop
