// The samplers, from the same sources as on the CPU, with a block to a row.
#include "cuda/kernels/team.cuh"

#include "sample/candidates.c"
#include "sample/chain.c"
#include "sample/choosers.c"
#include "sample/filters.c"
#include "sample/penalties.c"

namespace {

constexpr int MOST_THREADS = 512;

__global__ __launch_bounds__(MOST_THREADS) void sample(Sampler sampler, pyllm_sampling *samplings, int count) {
    const selection passes = {};
    char *scratch = sampler.scratch + blockIdx.x * sampling_scratch_bytes(sampler.vocabulary_size);
    for (int row = blockIdx.x; row < count; row += gridDim.x) {
        pyllm_sampling own = samplings[row];
        run_chain(whole_vocabulary(&passes, sampler.vocabulary_size, sampler.logits.at(row), scratch), &own);
        __syncthreads();
        if (thread_number() == 0)
            samplings[row] = own, *sampler.tokens.at<int>(row) = own.token;
    }
}

} // namespace

void launch_sampler(Target target, const Sampler &sampler, pyllm_sampling *samplings, int count) {
    int threads = smaller(round_up(divide_up(sampler.vocabulary_size, 8), WARP), MOST_THREADS);
    launch(target, {smaller(count, MOST_SAMPLING_BLOCKS), threads, REDUCTION_BYTES}, sample, sampler, samplings, count);
}
