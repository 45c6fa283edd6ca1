// The ops that go along a whole sequence: the scans, and the group norm.
#include "cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 256;

// How many lanes share a column of the state. It follows from the size alone, and so does the order of their sums.
INLINE int lanes_for(int size) {
    int lanes = 1;
    while (lanes < WARP && 4 * lanes < size)
        lanes *= 2;
    return lanes;
}

INLINE int blocks_per_head(const Scan &scan) { return divide_up(scan.columns, THREADS / lanes_for(scan.size)); }

// A lane's part of one column of a state, which stays in registers through all of a sequence's tokens.
template <int OWN> struct Column {
    int lanes, size;
    float state[OWN];

    template <typename Action> DEVICE void each(Action act) {
        UNROLLED
        for (int own = 0; own < OWN; own++)
            if (int index = own * lanes + thread_number() % lanes; index < size)
                act(state[own], index);
    }

    DEVICE float read(const float *weights) {
        float sum = 0;
        each([&](float &value, int index) { sum = fmaf(weights[index], value, sum); });
        return across_lanes(sum, Add(), lanes);
    }

    DEVICE float ssm_step(const Scan &scan, int row, int channel) {
        const float *rates = scan.inputs[2].at(0) + channel, *write = scan.inputs[3].at(row);
        float step = scan.inputs[1].at(row)[channel], x = step * scan.inputs[0].at(row)[channel];
        each([&](float &value, int index) {
            value = fmaf(expf(step * rates[index * scan.columns]), value, write[index] * x);
        });
        return read(scan.inputs[4].at(row));
    }

    DEVICE float attention_step(const Scan &scan, int row, int head, int column) {
        int key_start = head / scan.heads_per_key * size;
        const float *query = scan.inputs[0].at(row) + key_start, *key = scan.inputs[1].at(row) + key_start;
        const float *decay = scan.inputs[3].at(row) + head * scan.decays;
        float written = scan.inputs[2].at(row)[head * scan.columns + column],
              earlier = scan.read_first ? read(query) : 0;
        each([&](float &value, int index) { value *= decay[scan.decays > 1 ? index : 0]; });
        if (scan.inputs[4].data)
            written = scan.inputs[4].at(row)[head] * (written - read(key));
        each([&](float &value, int index) { value = fmaf(key[index], written, value); });
        return scan.read_first ? earlier : read(query);
    }
};

template <int OWN>
__global__ __launch_bounds__(THREADS) void run_scan(const __grid_constant__ Step step,
                                                    const __grid_constant__ Scan scan) {
    int lanes = lanes_for(scan.size), blocks = blocks_per_head(scan), head = blockIdx.x / blocks % scan.heads;
    const Sequence sequence = step.sequences[blockIdx.x / blocks / scan.heads];
    // Spare lanes repeat the last column, to keep their warp whole, and write nothing.
    int wanted = (blockIdx.x % blocks * THREADS + thread_number()) / lanes, column = min(wanted, scan.columns - 1);
    if (!__any_sync(ALL_LANES, wanted == column))
        return;
    int64_t group = head * divide_up(scan.columns, STATE_GROUP) + column / STATE_GROUP;
    int64_t offset = scan.state_offset + group * scan.size * STATE_GROUP + column % STATE_GROUP;

    Column<OWN> own = {lanes, scan.size, {}};
    if (sequence.old_state)
        own.each([&](float &value, int index) { value = sequence.old_state[offset + index * STATE_GROUP]; });
    for (int row = sequence.first_row, end = row + sequence.token_count; row < end; row++) {
        float result = scan.op == PYLLM_OP_SSM_SCAN ? own.ssm_step(scan, row, column)
                                                    : own.attention_step(scan, row, head, column);
        if (wanted == column && thread_number() % lanes == 0)
            scan.result.at(row)[head * scan.columns + column] = result;
        if (wanted == column && ends_state(step, row))
            own.each([&](float &value, int index) { step.states[row][offset + index * STATE_GROUP] = value; });
    }
}

// A block takes one group of one sequence.
__global__ void group_norm(const __grid_constant__ Step step, GroupNorm norm) {
    const Sequence &sequence = step.sequences[blockIdx.x / norm.groups];
    int64_t start = blockIdx.x % norm.groups * norm.size, count = int64_t(sequence.token_count) * norm.size;
    auto each = [&](auto act) {
        for (int64_t index = thread_number(); index < count; index += THREADS) {
            int64_t row = sequence.first_row + index / norm.size, column = start + index % norm.size;
            act(norm.input.at(row)[column], norm.result.at(row)[column]);
        }
    };
    double sum = 0, squares = 0;
    each([&](float x, float &) { sum += x; });
    double mean = across_block(sum, Add()) / count;
    each([&](float x, float &) { squares += (x - mean) * (x - mean); });
    double factor = 1 / sqrt(across_block(squares, Add()) / count + norm.epsilon);
    each([&](float x, float &result) { result = (x - mean) * factor; });
}

} // namespace

void launch_scan(Target target, const Step &step, const Scan &scan) {
    launch(target, {int64_t(step.sequence_count) * scan.heads * blocks_per_head(scan), THREADS},
           scan.size <= 4 * WARP ? run_scan<4> : run_scan<LONGEST_GPU_STATE / WARP>, step, scan);
}

void launch_group_norm(Target target, const Step &step, const GroupNorm &norm) {
    launch(target, {int64_t(step.sequence_count) * norm.groups, THREADS, REDUCTION_BYTES}, group_norm, step, norm);
}
