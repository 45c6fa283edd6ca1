#include "device/grid.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <algorithm>
#include <atomic>

#include "device/access.h"
#include "device/async_copy.h"
#include "device/fault.h"
#include "device/fiber.h"
#include "device/image.h"
#include "device/memory.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

const Collective block_barrier{"__syncthreads", nullptr}, block_vote{"__syncthreads_or", nullptr};

namespace {

const Collective kernel_end{"the end of the kernel", nullptr};
Meeting finished{&kernel_end, {}};

// A lane that reaches a meeting hands over to the next, and the last one to the scheduler.
struct Thread {
    Fiber fiber;
    Meeting *meeting;
    Thread *next;
    unsigned index;
};

Thread threads[MAX_THREADS], scheduler, *current;

const Launch *running;
bool descending;
// A kernel may read this, but not the heap.
alignas(256) char closure[2 * MAX_PARAMETER_BYTES];

std::atomic<pthread_t> runner;
jmp_buf abandoned;

uint64_t in_order(uint64_t turn, uint64_t count) { return descending ? count - 1 - turn : turn; }
unsigned lane_count(unsigned warp) { return std::min<unsigned>(warpSize, blockDim.x - warp * warpSize); }

void hand_over(Thread *from, Thread *to) {
    current = to;
    threadIdx.x = to->index;
    switch_fiber(&from->fiber, &to->fiber);
}

void thread_main() {
    running->run(closure);
    meet(&finished);
}

std::string describe(const Meeting &meeting) {
    if (&meeting == &finished)
        return kernel_end.name;
    return format("%s (%s:%d)", meeting.collective->name, meeting.site.file, meeting.site.line);
}

[[noreturn]] void refuse_divergence(const Thread &one, const Thread &other) {
    threadIdx.x = one.index;
    abort_kernel(cudaErrorLaunchFailure,
                 format("threads diverge: this one is at %s, but thread %u is at %s", describe(*one.meeting).c_str(),
                        other.index, describe(*other.meeting).c_str()));
}

// Lines are compared, not addresses, because the compiler is free to copy a call into both sides of a branch.
void require_together(const Thread &one, const Thread &other) {
    if (one.meeting->collective != other.meeting->collective || one.meeting->site.line != other.meeting->site.line)
        refuse_divergence(one, other);
}

void prepare_warp(unsigned warp, size_t first_free_stack) {
    Thread *next = &scheduler;
    for (unsigned count = lane_count(warp), turn = count; turn--;) {
        unsigned lane = in_order(turn, count);
        Thread &thread = threads[warp * warpSize + lane];
        thread.index = warp * warpSize + lane;
        thread.next = std::exchange(next, &thread);
        prepare_fiber(thread.fiber, first_free_stack + lane, thread_main);
    }
}

// Up to a barrier of the block, or the end.
void run_warp(unsigned warp) {
    Thread *members = threads + warp * warpSize;
    unsigned count = lane_count(warp);
    scheduler.index = members->index;
    while (true) {
        hand_over(&scheduler, members + in_order(0, count));
        Lanes lanes;
        for (unsigned lane = 0; lane < count; lane++) {
            require_together(members[0], members[lane]);
            lanes[lane] = members[lane].meeting;
        }
        auto complete = members->meeting->collective->complete;
        if (!complete)
            return;
        if (count < warpSize)
            abort_kernel(cudaErrorLaunchFailure,
                         format("%s in a warp of only %u lanes", describe(*members->meeting).c_str(), count));
        complete(lanes);
    }
}

void complete_block_vote() {
    auto vote = [](unsigned thread) { return static_cast<Vote *>(threads[thread].meeting); };
    bool any = false;
    for (unsigned thread = 0; thread < blockDim.x; thread++)
        any |= vote(thread)->own;
    for (unsigned thread = 0; thread < blockDim.x; thread++)
        vote(thread)->result = any;
}

void run_block() {
    memset(shared_start, POISON, shared_bytes);
    forget_copies();
    unsigned warps = whole_warps(blockDim.x) / warpSize;
    size_t stacks_in_use = 0;
    for (unsigned turn = 0; turn < warps; turn++) {
        unsigned warp = in_order(turn, warps);
        prepare_warp(warp, stacks_in_use);
        run_warp(warp);
        if (threads[warp * warpSize].meeting != &finished) // or else the next warp finds its stacks in the cache
            stacks_in_use += warpSize;
    }
    while (true) {
        for (unsigned warp = 1; warp < warps; warp++)
            require_together(threads[0], threads[warp * warpSize]);
        if (threads[0].meeting == &finished)
            return;
        if (threads[0].meeting->collective == &block_vote)
            complete_block_vote();
        for (unsigned turn = 0; turn < warps; turn++)
            run_warp(in_order(turn, warps));
    }
}

void run_blocks() {
    for (unsigned z = 0; z < gridDim.z; z++)
        for (unsigned y = 0; y < gridDim.y; y++)
            for (unsigned x = 0; x < gridDim.x; x++) {
                blockIdx.x = in_order(x, gridDim.x);
                blockIdx.y = in_order(y, gridDim.y);
                blockIdx.z = in_order(z, gridDim.z);
                run_block();
            }
}

} // namespace

void meet(Meeting *meeting) {
    current->meeting = meeting;
    hand_over(current, current->next);
}

void run_grid(const Launch &launch, bool is_descending, bool is_corrupted) {
    running = &launch;
    descending = is_descending;
    gridDim = launch.blocks;
    blockDim = launch.threads;
    std::copy(launch.closure.begin(), launch.closure.end(), closure);
    begin_accesses(launch.device, launch.shared_bytes, is_corrupted);

    // A thread that has overflowed its stack has no room there for the signal's handler.
    static char spare[128 << 10];
    stack_t spare_stack = {spare, 0, sizeof spare}, previous_stack;
    catch_signals();
    sigaltstack(&spare_stack, &previous_stack);

    runner = pthread_self();
    if (!setjmp(abandoned))
        run_blocks();
    runner = pthread_t();

    sigaltstack(&previous_stack, nullptr);
    end_accesses();
}

bool is_running_a_kernel() { return pthread_equal(runner, pthread_self()); }

void abort_kernel(cudaError_t error, std::string what, const void *code) {
    if (code)
        what += format(" (code at %#zx)", image_offset(code) - 1);
    what += format(", in thread %u of block (%u, %u, %u) on device %d, in ", threadIdx.x, blockIdx.x, blockIdx.y,
                   blockIdx.z, running->device);
    what += function_name(running->entry);
    record_fault(error, what.c_str());
    std::string().swap(what); // the jump runs no destructors
    longjmp(abandoned, 1);
}

} // namespace emulator
