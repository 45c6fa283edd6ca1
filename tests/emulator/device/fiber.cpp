#include "device/fiber.h"

#include <sys/mman.h>

#include "device/memory.h"

namespace emulator {

static constexpr size_t GUARD_BYTES = 64 << 10;

static uintptr_t map_stacks() {
    uintptr_t first = round_up(uintptr_t(reserve((STACK_COUNT + 1) * STACK_BYTES, PROT_NONE)), STACK_BYTES);
    for (size_t stack = 0; stack < STACK_COUNT; stack++)
        protect((char *)first + stack * STACK_BYTES + GUARD_BYTES, STACK_BYTES - GUARD_BYTES, PROT_READ | PROT_WRITE);
    return first;
}

const uintptr_t first_stack = map_stacks();

#ifdef EMULATOR_UCONTEXT

void prepare_fiber(Fiber &fiber, size_t stack, void (*entry)()) {
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = (char *)first_stack + stack * STACK_BYTES + GUARD_BYTES;
    fiber.context.uc_stack.ss_size = STACK_BYTES - GUARD_BYTES;
    makecontext(&fiber.context, entry, 0);
}

void switch_fiber(Fiber *from, Fiber *to) { swapcontext(&from->context, &to->context); }

#else

void prepare_fiber(Fiber &fiber, size_t stack, void (*entry)()) {
    constexpr int SAVED_REGISTERS = 6;
    // Staggered, or the tops of a warp's stacks would all fall in the same sets of the cache.
    void **top = (void **)(first_stack + (stack + 1) * STACK_BYTES - stack % 32 * 128);
    top[-1] = nullptr;
    top[-2] = (void *)entry;
    fiber.stack_pointer = top - 2 - SAVED_REGISTERS;
}

// It ends with a jump because a return would be mispredicted: the next lane resumes at an earlier call than this one's.
asm(R"(
    .pushsection .text
    .globl switch_fiber
    .hidden switch_fiber
    .type switch_fiber, @function
    .p2align 4
switch_fiber:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp, rax
    pop %\register
    .endr
    jmp *%rax
    .size switch_fiber, . - switch_fiber
    .popsection
)");

#endif

} // namespace emulator
