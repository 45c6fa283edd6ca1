// Finds out what a GPU can do.
#include "cuda/kernels/common.cuh"

namespace {

constexpr int WARPS = 8, CHAINS = 8, TURNS = 2048;

__global__ __launch_bounds__(WARPS *WARP) void multiply(float *sink) {
    const uint32_t pair = to_halves(1 + lane_number() / 37.0f, -1 - lane_number() / 41.0f),
                   left[] = {pair, pair, pair, pair};
    float sums[CHAINS][4] = {}, total = 0;
    for (int turn = 0; turn < TURNS; turn++) {
        UNROLLED
        for (int chain = 0; chain < CHAINS; chain++)
            mma_f16_k16(sums[chain], left, pair, pair + chain);
    }
    UNROLLED
    for (int chain = 0; chain < CHAINS; chain++)
        total += sums[chain][0];
    if (total != total) // never, but it keeps the work
        *sink = total;
}

} // namespace

cudaError_t try_loading_kernels() {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, multiply);
}

double launch_multiplications(Target target, float *sink) {
    launch(target, {2 * target.multiprocessors, WARPS * WARP}, multiply, sink);
    return 2.0 * target.multiprocessors * WARPS * CHAINS * TURNS * (2 * 16 * 8 * 16);
}
