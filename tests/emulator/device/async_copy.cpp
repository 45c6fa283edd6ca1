#include "device/async_copy.h"

#include "device/access.h"
#include "device/grid.h"
#include "device/memory.h"

namespace emulator {
namespace {

struct Copy {
    void *target;
    const void *source;
    unsigned bytes, group;
};

struct Copies {
    std::vector<Copy> under_way;
    unsigned committed_groups = 0;
};

Copies *const of_thread = new Copies[MAX_THREADS];
bool is_any_started;

// The sizes are constants so that this is two instructions, not a call.
void move(void *target, const void *source, unsigned bytes) {
    bytes == 16 ? memcpy(target, source, 16) : memcpy(target, source, 8);
}

} // namespace

void forget_copies() {
    if (std::exchange(is_any_started, false))
        for (unsigned thread = 0; thread < MAX_THREADS; thread++)
            of_thread[thread].under_way.clear();
}

void start_copy(void *shared, const void *global, unsigned bytes, bool present) {
    static constexpr uint64_t zeros[2] = {}, poison[2] = {POISON * 0x0101010101010101u, POISON * 0x0101010101010101u};
    require_shared("cp.async's write", shared, bytes, __builtin_return_address(0));
    require_global("cp.async's read", global, bytes, present, __builtin_return_address(0));
    move(shared, poison, bytes);
    Copies &copies = of_thread[threadIdx.x];
    copies.under_way.push_back({shared, present ? global : zeros, bytes, copies.committed_groups});
    is_any_started = true;
}

void commit_copies() { of_thread[threadIdx.x].committed_groups++; }

void land_copies(unsigned pending_groups) {
    auto &[under_way, committed_groups] = of_thread[threadIdx.x];
    auto copy = under_way.begin();
    for (; copy != under_way.end() && committed_groups - copy->group > pending_groups; ++copy)
        move(copy->target, copy->source, copy->bytes);
    under_way.erase(under_way.begin(), copy);
}

} // namespace emulator
