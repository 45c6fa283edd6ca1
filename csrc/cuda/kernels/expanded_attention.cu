// Expanding would not pay on tensor cores, so this moves each query to the latent space and its result back. Models use
// the plain ops on a GPU, which do the same with tuned products.
#include "cuda/kernels/blocks.cuh"

namespace {

// A block multiplies the start of one head by its matrix, and copies the `rest`.
__global__ void project(const __grid_constant__ Matrices weights, Rows inputs, Rows results, int rest) {
    int row = blockIdx.x / weights.count, head = blockIdx.x % weights.count;
    const float *x = inputs.at(row) + head * (weights.columns + rest);
    float *result = results.at(row) + head * (weights.rows + rest);
    for (int output = warp_number(); output < weights.rows; output += warp_count()) {
        float sum = 0;
        for (int column = lane_number(); column < weights.columns; column += WARP)
            sum = fmaf(weight_at(weights, head, output, column), x[column], sum);
        sum = across_lanes(sum, Add());
        if (lane_number() == 0)
            result[output] = sum;
    }
    IN_PARALLEL(index, rest) { result[weights.rows + index] = x[weights.columns + index]; }
}

} // namespace

void launch_expanded_attention(Target target, const Step &step, const ExpandedAttention &attention) {
    const Attention &latent = attention.latent;
    Shape shape = {int64_t(step.row_counts[PYLLM_ROWS_TOKENS]) * latent.heads, 4 * WARP};
    launch(target, shape, project, attention.to_keys, attention.queries, latent.queries,
           int(latent.layer.key_size - latent.layer.value_size));
    launch_attention(target, step, latent);
    launch(target, shape, project, attention.to_values, latent.result, attention.result, 0);
}
