// The collectives that only move data between lanes: votes, shuffles and ldmatrix.
#include "device/access.h"
#include "device/fault.h"
#include "device/grid.h"

namespace emulator {
namespace {

void complete_vote(const Lanes &lanes) {
    uint32_t ballot = 0;
    for (int lane = 0; lane < warpSize; lane++)
        ballot |= uint32_t(static_cast<Vote *>(lanes[lane])->own) << lane;
    for (Meeting *lane : lanes)
        static_cast<Vote *>(lane)->result = ballot;
}

void complete_shuffle(const Lanes &lanes) {
    for (Meeting *lane : lanes) {
        auto *shuffle = static_cast<Shuffle *>(lane);
        shuffle->result = static_cast<Shuffle *>(lanes[shuffle->source])->own;
    }
}

// Lane `4 * row + pair` gets elements `2 * pair` and `2 * pair + 1` of that row of each matrix, or of its transpose.
template <bool IS_TRANSPOSED> void complete_matrix_load(const Lanes &lanes) {
    uint16_t matrices[4][8][8];
    for (unsigned lane = 0; lane < warpSize; lane++) {
        const void *row = static_cast<MatrixLoad *>(lanes[lane])->row;
        if (!is_shared(row, 16) || uintptr_t(row) % 16) {
            threadIdx.x += lane;
            require_shared("ldmatrix", row, 16, nullptr);
        }
        memcpy(matrices[lane / 8][lane % 8], row, 16);
    }
    for (unsigned lane = 0; lane < warpSize; lane++) {
        unsigned row = lane / 4, column = lane % 4 * 2;
        uint32_t *result = static_cast<MatrixLoad *>(lanes[lane])->result;
#pragma GCC unroll 4
        for (auto &matrix : matrices) {
            if (IS_TRANSPOSED)
                *result++ = matrix[column][row] | uint32_t(matrix[column + 1][row]) << 16;
            else
                memcpy(result++, &matrix[row][column], 4);
        }
    }
}

} // namespace

const Collective warp_barrier{"__syncwarp", [](const Lanes &) {}};
const Collective warp_vote{"a vote", complete_vote};
const Collective warp_shuffle{"a shuffle", complete_shuffle};
const Collective matrix_load{"ldmatrix", complete_matrix_load<false>};
const Collective transposed_matrix_load{"ldmatrix.trans", complete_matrix_load<true>};

void refuse_mask(unsigned mask) {
    abort_kernel(cudaErrorNotSupported, format("the mask %#x: only whole warps are emulated", mask),
                 __builtin_return_address(0));
}

} // namespace emulator
