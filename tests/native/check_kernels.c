/* Checks every tuned op against the reference backend through the C API alone, for targets that have no Python here. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "quant/half.h"
#include "quant/panel.h"

#define MUST(call) ((call) == PYLLM_OK ? (void)0 : (fprintf(stderr, "%s: %s\n", #call, pyllm_last_error()), exit(1)))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

enum { MOST_BLOCKS = 16 };

/* One run of one case. A case draws the same random data each time that it is built. */
struct run {
    pyllm_backend *backend;
    bool pack;
    int tokens, chunk;
    pyllm_graph *graph;
    uint64_t random;
    float *inputs[MOST_BLOCKS];
    int input_widths[MOST_BLOCKS], input_count, weight_count;
    pyllm_weight *weights[MOST_BLOCKS];
    void *weight_data[MOST_BLOCKS];
};

struct test {
    pyllm_tensor *(*build)(struct run *run, const struct test *test);
    pyllm_op op;
    pyllm_type type; /* of the weight or the cache */
    int tokens, sizes[4];
};

static uint32_t draw(struct run *run) { return (run->random = run->random * 6364136223846793005u + 1) >> 32; }
static float draw_float(struct run *run) { return draw(run) * 0x1p-31f - 1; }

static pyllm_tensor *input(struct run *run, int heads, int size, float spread) {
    int width = run->input_widths[run->input_count] = (heads ? heads : 1) * size;
    float *values = run->inputs[run->input_count++] = malloc(run->tokens * width * sizeof *values);
    for (int i = 0; i < run->tokens * width; i++)
        values[i] = spread * draw_float(run);
    pyllm_layout layout = {PYLLM_F32, PYLLM_ROWS_TOKENS, heads ? 2 : 1, {heads ? heads : size, size}};
    pyllm_tensor *result;
    MUST(pyllm_input(run->graph, &layout, &result));
    return result;
}

/* Random codes and scales, with 16-bit floats that are finite. */
static void fill_block(struct run *run, pyllm_type type, char *block) {
    struct format format = format_of(type);
    for (int i = 0; i < format.block_bytes; i++)
        block[i] = draw(run);
    float value = draw_float(run);
    uint16_t halves[] = {type == PYLLM_BF16 ? float_bits(value) >> 16 : half_from_float(value),
                         half_from_float(draw_float(run))};
    if (type == PYLLM_F32)
        memcpy(block, &value, sizeof value);
    else
        memcpy(block + (format.has_half ? half_offset(format) : 0), halves, format.has_half || is_float(type) ? 2 : 4);
}

static pyllm_tensor *weight(struct run *run, pyllm_type type, int rank, const int64_t *shape) {
    size_t bytes = pyllm_row_bytes(type, shape[rank - 1]);
    for (int axis = 0; axis < rank - 1; axis++)
        bytes *= shape[axis];
    char *data = run->weight_data[run->weight_count] = malloc(bytes);
    for (size_t offset = 0; offset < bytes; offset += format_of(type).block_bytes)
        fill_block(run, type, data + offset);
    pyllm_weight **created = &run->weights[run->weight_count++];
    MUST(pyllm_weight_create(type, rank, shape, created));
    MUST(run->pack && rank > 1 ? pyllm_weight_pack(*created, run->backend, data, bytes)
                               : pyllm_weight_borrow(*created, data, bytes));
    pyllm_tensor *result;
    MUST(pyllm_use_weight(run->graph, *created, &result));
    return result;
}

static pyllm_tensor *apply(pyllm_op op, pyllm_tensor *a, pyllm_tensor *b, pyllm_tensor *c, pyllm_op_options options) {
    pyllm_tensor *result;
    MUST(pyllm_apply(op, (pyllm_tensor *[]){a, b, c}, 1 + !!b + !!c, &options, &result));
    return result;
}

static const pyllm_op_options none = {0};

static pyllm_tensor *product(struct run *run, const struct test *test) {
    pyllm_tensor *matrix = weight(run, test->type, 2, (int64_t[]){test->sizes[0], test->sizes[1]});
    return apply(PYLLM_OP_MATMUL, matrix, input(run, 0, test->sizes[1], 1), NULL, none);
}

static pyllm_tensor *experts(struct run *run, const struct test *test) {
    int count = test->sizes[0], used = test->sizes[1];
    pyllm_op_options options = {.route = {used, test->sizes[2], !test->sizes[2]}};
    pyllm_tensor *route = apply(PYLLM_OP_MOE_ROUTE, input(run, 0, count, 3), NULL, NULL, options), *choices, *shares;
    MUST(pyllm_slice(route, 0, 0, 1, 1, &choices));
    MUST(pyllm_reshape(choices, 1, (int64_t[]){used}, &choices));
    MUST(pyllm_reinterpret(choices, PYLLM_I32, &choices));
    MUST(pyllm_slice(route, 0, 1, 2, 1, &shares));
    MUST(pyllm_transpose(shares, 0, 1, &shares));
    pyllm_tensor *matrices = weight(run, test->type, 3, (int64_t[]){count, 19, 256});
    pyllm_tensor *results = apply(PYLLM_OP_EXPERT_MATMUL, matrices, input(run, 0, 256, 1), choices, none);
    return apply(PYLLM_OP_SUM, apply(PYLLM_OP_MULTIPLY, results, shares, NULL, none), NULL, NULL, none);
}

static pyllm_tensor *attention(struct run *run, const struct test *test) {
    int heads = test->sizes[0], key_heads = test->sizes[1], size = test->sizes[2];
    pyllm_tensor *queries = input(run, heads, size, 3), *keys = input(run, key_heads, size, 3), *result;
    pyllm_attention_options options = {0.3f, test->sizes[3]};
    MUST(pyllm_attention(queries, keys, input(run, key_heads, size + 3, 1), &options, &result));
    return result;
}

static pyllm_tensor *rope(struct run *run, const struct test *test) {
    pyllm_tensor *frequencies = weight(run, PYLLM_F32, 1, (int64_t[]){test->sizes[0]});
    pyllm_tensor *table = apply(PYLLM_OP_ROPE_TABLE, frequencies, NULL, NULL, (pyllm_op_options){.magnitude = 1.1f});
    return apply(PYLLM_OP_ROPE, input(run, 3, 39, 1), table, NULL, (pyllm_op_options){.interleaved = test->sizes[1]});
}

/* Any other op, on a strided view. */
static pyllm_tensor *simple(struct run *run, const struct test *test) {
    pyllm_tensor *x = input(run, 3, 2 * test->sizes[0], 9);
    MUST(pyllm_slice(x, 1, 1, 2 * test->sizes[0], 2, &x));
    bool takes_two = test->op == PYLLM_OP_CONCAT || (test->op >= PYLLM_OP_ADD && test->op <= PYLLM_OP_DIVIDE);
    return apply(test->op, x, takes_two ? input(run, 1, test->sizes[0], 9) : NULL, NULL, none);
}

/* Returns all rows of the result, computed `chunk` tokens at a time. */
static float *compute(const struct test *test, pyllm_backend *backend, bool pack, int chunk, int *count) {
    struct run run = {backend, pack, test->tokens, chunk, .random = 1};
    MUST(pyllm_graph_create(&run.graph));
    pyllm_tensor *result = test->build(&run, test);
    int width = 1;
    for (int axis = 0; axis < pyllm_tensor_layout(result)->rank; axis++)
        width *= pyllm_tensor_layout(result)->shape[axis];
    float *values = malloc((*count = run.tokens * width) * sizeof *values);

    pyllm_plan *plan;
    pyllm_cache *cache;
    pyllm_sequence *sequence;
    MUST(pyllm_plan_create(run.graph, backend, &(pyllm_plan_options){chunk, &result, .output_count = 1}, &plan));
    MUST(pyllm_cache_create(run.graph, test->type == PYLLM_F16 ? PYLLM_F16 : PYLLM_F32, SIZE_MAX, &cache));
    MUST(pyllm_sequence_create(cache, &sequence));
    for (int32_t done = 0, tokens; (tokens = smaller(chunk, run.tokens - done)) > 0; done += tokens) {
        const void *inputs[MOST_BLOCKS];
        for (int index = 0; index < run.input_count; index++)
            inputs[index] = run.inputs[index] + done * run.input_widths[index];
        pyllm_batch batch = {1, &sequence, &tokens, .inputs = inputs, .outputs = (void *[]){values + done * width}};
        MUST(pyllm_plan_run(plan, &batch, NULL));
    }

    pyllm_sequence_free(sequence);
    pyllm_cache_free(cache);
    pyllm_plan_free(plan);
    pyllm_graph_free(run.graph);
    for (int index = 0; index < MOST_BLOCKS; index++) {
        pyllm_weight_free(run.weights[index]);
        free(run.weight_data[index]);
        free(run.inputs[index]);
    }
    return values;
}

static int passed, failed;

static void check(struct test test) {
    pyllm_backend *backend;
    MUST(pyllm_reference_backend_create(&backend));
    int count;
    float *expected = compute(&test, backend, false, test.tokens, &count), largest = 0;
    pyllm_backend_free(backend);
    for (int i = 0; i < count; i++)
        largest = fmaxf(largest, fabsf(expected[i]));

    const char *name;
    for (int index = 0; (name = pyllm_instruction_set(index)); index++) {
        MUST(pyllm_cpu_backend_create(name, 3, &backend));
        float *together = compute(&test, backend, true, test.tokens, &count);
        float *alone = compute(&test, backend, false, 1, &count);
        bool close = isfinite(largest) && largest > 0, same = memcmp(together, alone, count * sizeof *alone) == 0;
        for (int i = 0; i < count; i++)
            close &= fabsf(together[i] - expected[i]) <= 1e-5f * largest;
        passed += close && same;
        failed += !(close && same);
        if (!close || !same)
            printf("%s: %s of %s, %d tokens, sizes %d %d: %s\n", name, pyllm_op_name(test.op),
                   pyllm_type_name(test.type), test.tokens, test.sizes[0], test.sizes[1],
                   close ? "the bits depend on the batch or the layout" : "wrong");
        free(together);
        free(alone);
        pyllm_backend_free(backend);
    }
    free(expected);
}

/* The argument is the instruction set that must be the best one here. */
int main(int argument_count, char **arguments) {
    if (argument_count != 2 || strcmp(arguments[1], pyllm_instruction_set(0)) != 0) {
        fprintf(stderr, "the best instruction set here is %s\n", pyllm_instruction_set(0));
        return 1;
    }
#define LISTED(type) type,
    const pyllm_type types[] = {PYLLM_F32, PYLLM_F16, PYLLM_BF16, QUANTIZED_TYPES(LISTED)};
    for (int index = 0; index < COUNT(types); index++) {
        pyllm_type type = types[index];
        int block = format_of(type).block_size;
        for (int tokens = 1; tokens <= 13; tokens++)
            check((struct test){product, PYLLM_OP_MATMUL, type, tokens, {3 * tokens + 20, block * (tokens % 3 + 1)}});
        check((struct test){product, PYLLM_OP_MATMUL, type, 7, {37, 4352 + block}});
        check((struct test){product, PYLLM_OP_MATMUL, type, 139, {35, 256}});
        check((struct test){experts, PYLLM_OP_EXPERT_MATMUL, type, 21, {index % 2 ? 5 : 384, 3, index % 3 == 0}});
    }
    const int attentions[][4] = {{2, 2, 16, 0}, {6, 2, 21, 0}, {7, 1, 64, 0}, {2, 1, 8, 70}};
    for (int index = 0; index < 2 * COUNT(attentions); index++) {
        const int *sizes = attentions[index / 2];
        check((struct test){attention,
                            PYLLM_OP_ATTENTION,
                            types[index % 2],
                            sizes[2] < 20 ? 330 : 75,
                            {sizes[0], sizes[1], sizes[2], sizes[3]}});
    }
    for (int index = 0; index < 4; index++)
        check((struct test){rope, PYLLM_OP_ROPE, PYLLM_F32, 9, {index < 2 ? 16 : 19, index % 2}});
    for (pyllm_op op = PYLLM_OP_COPY; op <= PYLLM_OP_SOFTMAX; op++)
        for (int size = 3; size < 70 && op != PYLLM_OP_GATHER && op != PYLLM_OP_SELECT_OUTPUTS; size += 29)
            check((struct test){simple, op, PYLLM_F32, 5, {size}});
    printf("%d passed, %d failed\n", passed, failed);
    return failed > 0;
}
