// How threads do something together: each leaves its operands in a meeting on its own stack, and waits for the rest.
#pragma once

#include <cstdint>

#include "emulator/language.h"

#pragma GCC visibility push(hidden)
namespace emulator {

// As a default argument, this is the place of the call.
struct Site {
    const char *file;
    int line;
    __forceinline__ Site(const char *in = __builtin_FILE(), int at = __builtin_LINE()) : file(in), line(at) {}
};

struct Meeting;
using Lanes = Meeting *[warpSize];

struct Collective {
    const char *name;
    // Turns all the lanes' operands into their results. A block's barriers have none.
    void (*complete)(const Lanes &lanes);
};

struct Meeting {
    const Collective *collective;
    Site site;
};

struct Vote : Meeting {
    bool own;
    uint32_t result;
};

struct Shuffle : Meeting {
    unsigned source;
    uint64_t own, result;
};

struct MatrixLoad : Meeting {
    const void *row;
    uint32_t result[4];
};

template <class Sum> struct Product : Meeting {
    uint32_t a[4], b[2];
    Sum sums[4];
};

extern const Collective block_barrier, block_vote, warp_barrier, warp_vote, warp_shuffle;
extern const Collective matrix_load, transposed_matrix_load;
extern const Collective product_s8_k32, product_s8_k16, product_f16_k16, product_tf32_k8;

// Returns once the meeting is complete.
void meet(Meeting *meeting);

} // namespace emulator
#pragma GCC visibility pop
