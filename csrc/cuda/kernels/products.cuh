// What all the products share: which vectors a block takes, and the order of the sums.
//
// Each segment of 256 columns gives a term of its own, and a result is its terms added in order. A kernel for a few
// vectors spreads the segments over its threads, and one for many walks through them. Their bits are the same, because
// integer sums are exact, floats take one path at every size, and both kernels make their terms with the code below.
#pragma once

#include "cuda/kernels/blocks.cuh"

// The vectors that a block takes at most, in each of the two kinds of kernel.
constexpr int FEW = 8, MANY = 64;

// Independent products in one launch, with their blocks end to end.
struct Products {
    Product items[MOST_PRODUCTS];
    int count, block_rows, ends[MOST_PRODUCTS];

    int longest_columns() const {
        int columns = 0;
        for (int index = 0; index < count; index++)
            columns = larger(columns, items[index].weights.columns);
        return columns;
    }

    // Returns how many blocks that makes.
    int64_t cut_into(int rows) {
        int64_t blocks = 0;
        block_rows = rows;
        for (int index = 0; index < count; index++)
            ends[index] = blocks += items[index].batch_count * divide_up(items[index].weights.rows, rows);
        return blocks;
    }
};

void launch_quantized_few(Target target, Products &products);
void launch_quantized_many(Target target, Products &products);
void launch_floats(Target target, Products &products, bool are_few);

// A block's part: some rows of one matrix, and a batch of vectors, which may be empty.
struct Task {
    const Product &product;
    Batch batch;
    int first_row;

    DEVICE const char *matrix() const { return product.weights.data + batch.matrix * product.weights.bytes; }
    DEVICE int segments() const { return (product.weights.columns + SEGMENT - 1) / SEGMENT; }

    DEVICE unsigned vector(int member) const {
        int index = batch.first + member;
        return product.order                      ? product.order[index]
               : product.kind == Product::BY_HEAD ? index * product.vectors + batch.matrix
                                                  : index;
    }

    DEVICE const char *input(int member) const {
        unsigned index = vector(member), vectors = product.vectors;
        return product.input.at<char>(index / vectors) + index % vectors * product.input_stride;
    }

    DEVICE float *result(int member) const {
        return product.result.at(0) + int64_t(vector(member)) * product.weights.rows;
    }
};

// Or -1 for one that does not exist.
DEVICE int choice_of(const Product &product, int vector) {
    int choice = product.choices.at<int>(vector / product.vectors)[vector % product.vectors];
    if (unsigned(choice) < unsigned(product.weights.count))
        return choice;
    atomicExch(product.alarm.flag, product.alarm.number);
    return -1;
}

DEVICE Batch batch_of(const Product &product, int index) {
    if (product.batches)
        return product.batches[index];
    if (product.kind == Product::BY_CHOICE) {
        int choice = choice_of(product, index);
        return {choice, index, choice >= 0};
    }
    int matrices = product.weights.count, first = index / matrices * product.batch_size;
    return {index % matrices, first, min(product.batch_size, product.total / matrices - first)};
}

// Neighbouring blocks have the same rows, so that those come from memory once.
DEVICE Task find_task(const Products &products) {
    int block = blockIdx.x, index = 0;
    while (block >= products.ends[index])
        index++;
    block -= index ? products.ends[index - 1] : 0;
    const Product &product = products.items[index];
    return {product, batch_of(product, block % product.batch_count), block / product.batch_count * products.block_rows};
}

// The fragment of 16 rows and 8 vectors.
DEVICE void store_tile(const Task &task, int first_row, int first_member, const float (&sums)[4]) {
    UNROLLED
    for (int index = 0; index < 4; index++) {
        int row = first_row + fragment_row() + index / 2 * 8, member = first_member + 2 * fragment_pair() + index % 2;
        if (row < task.product.weights.rows && member < task.batch.count)
            task.result(member)[row] = sums[index];
    }
}

// ---- Terms ----

// Small blocks are multiplied in parts that have one factor on either side: runs of 32, or their halves.
INLINE int part_size(pyllm_type type) { return smaller(32, format_of(type).group_size); }

// Adds such a part to its segment's term.
template <pyllm_type TYPE> DEVICE float add_part(float term, float factor, float offset, float dot, float2 activation) {
    term = fmaf(factor * activation.x, dot, term);
    return has_offset(TYPE) ? fmaf(offset, activation.y, term) : term;
}

// The term of a large block.
template <pyllm_type TYPE>
DEVICE float block_term(float factor, float offset, int dot, const uint32_t (&minimums)[4], const activation_256 &x) {
    if (!has_offset(TYPE))
        return x.factor * (factor * float(dot));
    const uint4 *sums = reinterpret_cast<const uint4 *>(block_groups(TYPE) == 8 ? x.sums_of_32 : x.sums_of_16);
    int total = 0;
    UNROLLED
    for (int eight = 0; eight < block_groups(TYPE) / 8; eight++) {
        uint4 pairs = sums[eight];
        int low = minimums[2 * eight], high = minimums[2 * eight + 1];
        total = __dp2a_hi(int(pairs.y), low, __dp2a_lo(int(pairs.x), low, total));
        total = __dp2a_hi(int(pairs.w), high, __dp2a_lo(int(pairs.z), high, total));
    }
    return x.factor * fmaf(factor, float(dot), offset * float(total));
}

DEVICE void read_minimums(pyllm_type type, block_view block, uint32_t (&minimums)[4]) {
    UNROLLED
    for (int word = 0; word < 4; word++)
        minimums[word] = word < block_groups(type) / 4 ? unpack_minimums(type, block, word) : 0;
}

// ---- A few vectors ----

constexpr int ROUND_SEGMENTS = 64; // whose terms are in shared memory at once

inline int terms_bytes(const Products &products) {
    int segments = smaller(divide_up(products.longest_columns(), SEGMENT), ROUND_SEGMENTS);
    return segments * smaller(products.items[0].batch_size, products.items[0].total) * STRIP * sizeof(float);
}

// `compute(segment, terms)` writes [vectors, STRIP] terms. Teams of `team` threads take a segment each.
template <typename Compute> DEVICE void add_segments(const Task &task, int team, Compute compute) {
    float *terms = reinterpret_cast<float *>(shared_memory());
    int outputs = task.batch.count * STRIP;
    for (int first = 0; first < task.segments(); first += ROUND_SEGMENTS) {
        int count = min(ROUND_SEGMENTS, task.segments() - first);
        if (first)
            __syncthreads();
        for (int segment = thread_number() / team; segment < count; segment += thread_count() / team)
            compute(first + segment, terms + segment * outputs);
        __syncthreads();
        IN_PARALLEL(output, outputs) {
            int row = task.first_row + output % STRIP;
            if (row >= task.product.weights.rows)
                continue;
            float *result = task.result(output / STRIP) + row, sum = first ? *result : 0;
            for (int segment = 0; segment < count; segment++)
                sum += terms[segment * outputs + output];
            *result = sum;
        }
    }
}
