// Runs a chain of by-row ops in one launch, a block to a row. What only the chain reads stays in shared memory.
//
// This is the fusion on a GPU: a residual with its norm and rounding, the q and k norms with RoPE and the cache write,
// a gate with its product, and routing are all chains, and so is whatever a new architecture puts between its products.
#include "cuda/kernels/row_arithmetic.cuh"
#include "cuda/kernels/row_movement.cuh"
#include "cuda/kernels/row_positions.cuh"
#include "cuda/kernels/row_route.cuh"

namespace {

constexpr int MOST_THREADS = 512;

DEVICE void run_op(const Row &row) {
    switch (row.op.op) {
    case PYLLM_OP_COPY:
    case PYLLM_OP_SELECT_OUTPUTS:
    case PYLLM_OP_TO_FLOAT: return copy(row);
    case PYLLM_OP_CONCAT: return concat(row);
    case PYLLM_OP_GATHER: return gather(row);
    case PYLLM_OP_NEIGHBOURS: return neighbours(row);
    case PYLLM_OP_ROUND: return round_activations(row);
    case PYLLM_OP_SUM: return sum(row);
    case PYLLM_OP_RMS_NORM:
    case PYLLM_OP_LAYER_NORM:
    case PYLLM_OP_SOFTMAX: return over_last_axis(row);
    case PYLLM_OP_ROPE_TABLE: return rope_table(row);
    case PYLLM_OP_ROPE: return rope(row);
    case PYLLM_OP_CACHE_WRITE: return cache_write(row);
    case PYLLM_OP_MOE_ROUTE: return route(row);
    default: return row.op.op <= PYLLM_OP_MAXIMUM ? binary(row) : unary(row);
    }
}

__global__ __launch_bounds__(MOST_THREADS, 2) void run_chain(const __grid_constant__ Step step, Chain chain) {
    // The weights have pushed the ops out of the caches since the last step.
    IN_PARALLEL(line, int(divide_up(chain.count * sizeof(RowOp), 128))) {
        prefetch(reinterpret_cast<const char *>(chain.ops) + 128 * line);
    }
    int index = blockIdx.x, first = blockIdx.y * SLICE;
    for (const RowOp *op = chain.ops; op < chain.ops + chain.count; op++) {
        if (op->waits)
            __syncthreads();
        if (index < step.row_counts[op->rows])
            run_op({step, *op, index, first, gridDim.y > 1 ? min(first + SLICE, op->elements) : op->elements});
    }
}

} // namespace

void launch_chain(Target target, const Step &step, const Chain &chain) {
    int rows = 0;
    for (int kind = 0; kind <= PYLLM_ROWS_OUTPUTS; kind++)
        rows = larger(rows, chain.row_kinds >> kind & 1 ? step.row_counts[kind] : 0);
    bool is_sliced = chain.is_sliceable && rows < target.multiprocessors && chain.widest <= SLICE * UINT16_MAX;
    int slices = is_sliced ? divide_up(chain.widest, SLICE) : 1;
    int threads = smaller(round_up(divide_up(chain.widest, 4 * slices), WARP), MOST_THREADS);
    launch(target, {rows, threads, REDUCTION_BYTES + chain.scratch_bytes, slices}, run_chain, step, chain);
}
