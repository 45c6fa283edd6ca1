// One op of a chain, on the row of this block.
#pragma once

#include "cuda/kernels/common.cuh"

// A sliceable chain gives each block this many elements, so that one token's row is not left to one multiprocessor.
constexpr int SLICE = 1024;

struct Row {
    const Step &step;
    const RowOp &op;
    int index, first, end; // the row, and the elements of the result that this block writes

    template <typename Element> DEVICE Element *find(const Operand &operand) const {
        if (operand.rows.data)
            return operand.rows.at<Element>(index);
        return reinterpret_cast<Element *>(shared_memory() + REDUCTION_BYTES + operand.scratch_offset);
    }

    template <typename Element = float> DEVICE const Element *input(int number) const {
        return find<Element>(op.inputs[number]);
    }
    template <typename Element = float> DEVICE Element *result() const { return find<Element>(op.result); }
    DEVICE int last_size() const { return op.rank ? op.shape[op.rank - 1] : 1; }

    // Where an input that may be strided or broadcast has an element of the result.
    DEVICE int offset(int number, unsigned element) const {
        if (op.inputs[number].is_plain)
            return element;
        int total = 0;
        ROLLED
        for (int axis = op.rank - 1; axis >= 0; element /= op.shape[axis--])
            total += element % op.shape[axis] * op.inputs[number].strides[axis];
        return total;
    }

    // Writes `compute(element)` for each element. A thread reads a few before it writes any, so that its loads overlap.
    template <typename Element = float, typename Compute> DEVICE void fill(Compute compute) const {
        constexpr int AT_ONCE = 4;
        Element *target = result<Element>();
        ROLLED
        for (int start = first + thread_number(); start < end; start += AT_ONCE * thread_count()) {
            Element values[AT_ONCE] = {};
            UNROLLED
            for (int turn = 0; turn < AT_ONCE; turn++)
                if (int element = start + turn * thread_count(); element < end)
                    values[turn] = compute(element);
            UNROLLED
            for (int turn = 0; turn < AT_ONCE; turn++)
                if (int element = start + turn * thread_count(); element < end)
                    target[element] = values[turn];
        }
    }
};

// The threads that work on one vector: a warp, or for a long one the block. The order of a sum follows from the
// vector's size alone, because how many threads a block has depends on its chain and on the batch.
struct Crew {
    int size, parts;

    // For `count` vectors of a row.
    DEVICE Crew(int vector_size, int count)
        : size(vector_size), parts(count < 4 ? min(int(WARP), (size + 127) / 128) : 1) {}

    template <typename Action> DEVICE void each_vector(int count, Action act) const {
        for (int vector = parts > 1 ? 0 : warp_number(); vector < count; vector += parts > 1 ? 1 : warp_count())
            act(vector * size);
    }

    template <typename Action> DEVICE void each_element(Action act) const {
        for (int index = parts > 1 ? thread_number() : lane_number(); index < size;
             index += parts > 1 ? thread_count() : int(WARP))
            act(index);
    }

    template <typename Combine, typename Term> DEVICE float reduce(Combine combine, float nothing, Term term) const {
        auto of_part = [&](int part) {
            float own = nothing;
#pragma unroll 4
            for (int index = part * WARP + lane_number(); index < size; index += parts * WARP)
                own = combine(own, term(index));
            return across_lanes(own, combine);
        };
        if (parts == 1)
            return of_part(0);
        float *results = reinterpret_cast<float *>(shared_memory());
        __syncthreads();
        for (int part = warp_number(); part < parts; part += warp_count())
            if (float result = of_part(part); lane_number() == 0)
                results[part] = result;
        __syncthreads();
        return across_lanes(lane_number() < parts ? results[lane_number()] : nothing, combine);
    }

    DEVICE void softmax(const float *x, float *result) const {
        float peak = reduce(Larger(), -INFINITY, [&](int index) { return x[index]; });
        float total = reduce(Add(), 0, [&](int index) { return expf(x[index] - peak); });
        each_element([&](int index) { result[index] = expf(x[index] - peak) / total; });
    }
};
