// Chooses the kernel for some products, and sorts experts' vectors into batches.
#include "cuda/kernels/products.cuh"

namespace {

constexpr int MOST_THREADS = 1024;

int64_t most_batches(int matrices, int64_t vectors) { return vectors / MANY + smaller(matrices, vectors); }

// A counting sort in one block. The order within an expert is arbitrary, and changes no result.
__global__ __launch_bounds__(MOST_THREADS) void group_by_choice(const __grid_constant__ Product product, Batch *batches,
                                                                int *order, int *starts) {
    int matrices = product.weights.count, *places = starts + matrices;
    IN_PARALLEL(matrix, matrices) { starts[matrix] = 0; }
    IN_PARALLEL(index, product.batch_count) { batches[index] = {}; }
    __syncthreads();
    IN_PARALLEL(vector, product.total) {
        if (int choice = choice_of(product, vector); choice >= 0)
            atomicAdd(&starts[choice], 1);
    }
    __syncthreads();
    IN_PARALLEL(matrix, matrices) {
        int first = 0, batch = 0;
        for (int earlier = 0; earlier < matrix; earlier++) {
            first += starts[earlier];
            batch += (starts[earlier] + MANY - 1) / MANY;
        }
        for (int done = 0; done < starts[matrix]; done += MANY)
            batches[batch++] = {matrix, first + done, min(MANY, starts[matrix] - done)};
        places[matrix] = first;
    }
    __syncthreads();
    IN_PARALLEL(vector, product.total) {
        if (int choice = choice_of(product, vector); choice >= 0)
            order[atomicAdd(&places[choice], 1)] = vector;
    }
}

void group(Target target, Product &product) {
    product.batch_count = most_batches(product.weights.count, product.total);
    Batch *batches = reinterpret_cast<Batch *>(product.workspace);
    int *order = reinterpret_cast<int *>(batches + product.batch_count);
    launch(target, {1, int(smaller(round_up(product.total, WARP), MOST_THREADS))}, group_by_choice, product, batches,
           order, order + product.total);
    product.batches = batches;
    product.order = order;
}

} // namespace

size_t grouping_bytes(int matrices, int64_t vectors) {
    return most_batches(matrices, vectors) * sizeof(Batch) + (vectors + 2 * matrices) * sizeof(int);
}

void launch_products(Target target, const Step &step, const Product *items, int count) {
    Product shared = items[0];
    int64_t total = int64_t(step.row_counts[shared.rows]) * shared.vectors, matrices = shared.weights.count;
    if (total > INT32_MAX)
        throw Failure{PYLLM_UNSUPPORTED, "a batch has too many vectors for a GPU; lower batch_size"};
    if (total == 0)
        return;

    // While few vectors share an expert, sorting them would save nothing.
    bool is_chosen = shared.kind == Product::BY_CHOICE, are_few = total <= matrices * (is_chosen ? 1 : FEW);
    shared.total = total;
    shared.batch_size = !are_few ? MANY : is_chosen ? 1 : total / matrices;
    if (is_chosen && !are_few)
        group(target, shared);
    else
        shared.batch_count = is_chosen ? total : matrices * divide_up(total / matrices, shared.batch_size);

    Products products = {};
    for (; products.count < count; products.count++) {
        Product &product = products.items[products.count] = shared;
        product.weights = items[products.count].weights;
        product.input = items[products.count].input;
        product.input_stride = items[products.count].input_stride;
        product.result = items[products.count].result;
    }
    if (is_float(shared.weights.type))
        launch_floats(target, products, are_few);
    else
        (are_few ? launch_quantized_few : launch_quantized_many)(target, products);
}
