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
    int tokens;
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
    pyllm_memory_options memory; /* with a value size, the keys are latent */
    bool with_options;           /* of an op that has optional inputs */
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
    else if (type == PYLLM_MXFP4)
        block[0] = 122 + draw(run) % 4;
    else if (type == PYLLM_NVFP4)
        for (int group = 0; group < 4; group++)
            block[group] = draw(run) % 32;
    else if (type == PYLLM_IQ1_M) /* the top of its factor */
        block[55] = (block[55] & 0x8f) | 0x20;
    else if (type == PYLLM_Q2_K)
        memcpy(block + 80, halves, sizeof halves);
    else if (format.lone_bytes || is_float(type))
        memcpy(block + lone_offset(format), halves, sizeof *halves);
    else
        memcpy(block, halves, sizeof halves);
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

static pyllm_tensor *apply_all(pyllm_op op, pyllm_tensor *const *inputs, int count, pyllm_op_options options) {
    pyllm_tensor *result;
    MUST(pyllm_apply(op, inputs, count, &options, &result));
    return result;
}

static pyllm_tensor *apply(pyllm_op op, pyllm_tensor *a, pyllm_tensor *b, pyllm_tensor *c, pyllm_op_options options) {
    return apply_all(op, (pyllm_tensor *[]){a, b, c}, 1 + !!b + !!c, options);
}

static const pyllm_op_options none = {0};

/* F32 weights that are read as arrays, and so cannot be packed. There are no rows for a vector. */
static pyllm_tensor *table(struct run *run, int rows, int columns) {
    pyllm_tensor *result = weight(run, PYLLM_F32, 1, (int64_t[]){(rows ? rows : 1) * columns});
    if (rows)
        MUST(pyllm_reshape(result, 2, (int64_t[]){rows, columns}, &result));
    return result;
}

static pyllm_tensor *fraction(pyllm_tensor *x) { return apply(PYLLM_OP_SIGMOID, x, NULL, NULL, none); }

/* With a third size, there is a matrix for each of that many heads. */
static pyllm_tensor *product(struct run *run, const struct test *test) {
    int heads = test->sizes[2];
    const int64_t shape[] = {heads, test->sizes[0], test->sizes[1]};
    pyllm_tensor *matrix = weight(run, test->type, heads ? 3 : 2, shape + !heads);
    return apply(PYLLM_OP_MATMUL, matrix, input(run, heads, test->sizes[1], 1), NULL, none);
}

static pyllm_tensor *experts(struct run *run, const struct test *test) {
    int count = test->sizes[0], used = test->sizes[1], groups = test->sizes[3];
    pyllm_op_options options = {.route = {used, test->sizes[2], !test->sizes[2], groups, groups / 2, 2}};
    pyllm_tensor *bias = test->with_options ? table(run, 0, count) : NULL, *choices, *shares;
    pyllm_tensor *route = apply(PYLLM_OP_MOE_ROUTE, input(run, 0, count, 3), bias, NULL, options);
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
    pyllm_tensor *values = test->memory.value_size ? NULL : input(run, key_heads, size + 3, 1), *memory;
    pyllm_tensor *sinks = test->with_options ? table(run, 0, heads) : NULL;
    pyllm_tensor *bias = test->with_options ? table(run, heads, 2 * test->sizes[3] + 1) : NULL;
    MUST(pyllm_remember(keys, values, &test->memory, &memory));
    MUST(pyllm_attend(queries, memory, sinks, bias, &(pyllm_score_options){0.3f, 4 * test->with_options}, &result));
    return result;
}

static pyllm_tensor *expanded(struct run *run, const struct test *test) {
    int size = test->sizes[0], value_size = test->sizes[1], rank = test->memory.value_size;
    pyllm_tensor *queries = input(run, 2, size + 5, 1), *memory, *result;
    MUST(pyllm_remember(input(run, 1, rank + 5, 1), NULL, &test->memory, &memory));
    pyllm_tensor *to_keys = weight(run, test->type, 3, (int64_t[]){2, rank, size});
    pyllm_tensor *to_values = weight(run, test->type, 3, (int64_t[]){2, value_size, rank});
    MUST(pyllm_attend_expanded(queries, memory, to_keys, to_values, 0.1f, &result));
    return result;
}

static pyllm_tensor *neighbours(struct run *run, const struct test *test) {
    pyllm_op_options options = {.neighbours = {test->sizes[0], test->sizes[1]}};
    return apply(PYLLM_OP_NEIGHBOURS, input(run, 3, 7, 1), NULL, NULL, options);
}

static pyllm_tensor *ssm_scan(struct run *run, const struct test *test) {
    int size = test->sizes[0], channels = test->sizes[1];
    pyllm_tensor *inputs[5] = {input(run, 0, channels, 1)}, *rates = table(run, size, channels);
    inputs[1] = fraction(input(run, 0, channels, 3));
    inputs[2] = apply(PYLLM_OP_LOG, fraction(rates), NULL, NULL, none);
    inputs[3] = input(run, 0, size, 1);
    inputs[4] = input(run, 0, size, 1);
    return apply_all(PYLLM_OP_SSM_SCAN, inputs, 5, none);
}

static pyllm_tensor *linear_attention(struct run *run, const struct test *test) {
    int key_size = test->sizes[0], value_size = test->sizes[1], decays = test->sizes[2] ? key_size : 1;
    pyllm_tensor *inputs[5] = {input(run, 2, key_size, 1)};
    inputs[1] = input(run, 2, key_size, 0.3f);
    inputs[2] = input(run, 4, value_size, 1);
    inputs[3] = fraction(input(run, 4, decays, 3));
    inputs[4] = fraction(input(run, 0, 4, 3));
    pyllm_op_options options = {.read_first = test->sizes[3]};
    return apply_all(PYLLM_OP_LINEAR_ATTENTION, inputs, 4 + test->with_options, options);
}

static pyllm_tensor *positions(struct run *run, UNUSED const struct test *test) {
    pyllm_tensor *result;
    MUST(pyllm_positions(run->graph, &result));
    return apply(PYLLM_OP_TO_FLOAT, result, NULL, NULL, none);
}

static pyllm_tensor *rope(struct run *run, const struct test *test) {
    pyllm_tensor *frequencies = table(run, 0, test->sizes[0]);
    pyllm_tensor *turns = apply(PYLLM_OP_ROPE_TABLE, frequencies, NULL, NULL, (pyllm_op_options){.magnitude = 1.1f});
    return apply(PYLLM_OP_ROPE, input(run, 3, 39, 1), turns, NULL, (pyllm_op_options){.interleaved = test->sizes[1]});
}

/* Any other op, on a strided view. */
static pyllm_tensor *simple(struct run *run, const struct test *test) {
    pyllm_tensor *x = input(run, 3, 2 * test->sizes[0], 9);
    MUST(pyllm_slice(x, 1, 1, 2 * test->sizes[0], 2, &x));
    if (test->op == PYLLM_OP_LOG)
        x = apply(PYLLM_OP_MULTIPLY, x, x, NULL, none);
    bool takes_two = test->op == PYLLM_OP_CONCAT || (test->op >= PYLLM_OP_ADD && test->op <= PYLLM_OP_MAXIMUM);
    return apply(test->op, x, takes_two ? input(run, 1, test->sizes[0], 9) : NULL, NULL, none);
}

/* Returns all rows of the result, computed `chunk` tokens, or blocks of them, at a time. */
static float *compute(const struct test *test, pyllm_backend *backend, bool pack, int chunk, int *count) {
    struct run run = {backend, pack, test->tokens, .random = 1};
    MUST(pyllm_graph_create(&run.graph));
    pyllm_tensor *result = test->build(&run, test);
    chunk = smaller(run.tokens, (int64_t)chunk * pyllm_graph_block(run.graph));
    int width = 1;
    for (int axis = 0; axis < pyllm_tensor_layout(result)->rank; axis++)
        width *= pyllm_tensor_layout(result)->shape[axis];
    float *values = malloc((*count = run.tokens * width) * sizeof *values);

    pyllm_plan *plan;
    pyllm_cache *cache;
    pyllm_sequence *sequence;
    MUST(pyllm_plan_create(run.graph, backend, &(pyllm_plan_options){chunk, &result, .output_count = 1}, &plan));
    bool attends = test->op == PYLLM_OP_ATTENTION || test->op == PYLLM_OP_EXPANDED_ATTENTION;
    pyllm_type cached = attends ? test->type : PYLLM_F32;
    MUST(pyllm_cache_create(run.graph, NULL, (pyllm_cache_type){cached, cached}, SIZE_MAX, &cache));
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

#define CHECK(build, OP, ...) check((struct test){build, PYLLM_OP_##OP, __VA_ARGS__})

static void check_products(pyllm_type type, int number) {
    int block = format_of(type).block_size;
    for (int tokens = 1; tokens <= 13; tokens++)
        CHECK(product, MATMUL, type, tokens, .sizes = {3 * tokens + 20, block * (tokens % 3 + 1)});
    CHECK(product, MATMUL, type, 7, .sizes = {37, 4352 + block});
    CHECK(product, MATMUL, type, 139, .sizes = {35, 256});
    CHECK(product, MATMUL, type, 7, .sizes = {19, 256, 3});
    CHECK(experts, EXPERT_MATMUL, type, 21, .sizes = {number % 2 ? 5 : 384, 3, number % 3 == 0});
}

static void check_attention(pyllm_type type) {
    CHECK(attention, ATTENTION, type, 330, .sizes = {2, 2, 16});
    if (type == PYLLM_F32) /* in F16 the expansion rounds, which the reference does not */
        CHECK(expanded, EXPANDED_ATTENTION, type, 270, .sizes = {19, 35}, .memory = {.window = 99, .value_size = 21});
    CHECK(attention, ATTENTION, type, 75, .sizes = {6, 2, 21});
    CHECK(attention, ATTENTION, type, 75, .sizes = {7, 1, 64});
    CHECK(attention, ATTENTION, type, 330, .sizes = {2, 1, 8}, .memory.window = 70);
    CHECK(attention, ATTENTION, type, 270, .sizes = {2, 1, 5}, .memory.block = 24);
    CHECK(attention, ATTENTION, type, 270, .sizes = {2, 1, 5, 1}, .memory.window = 20, .with_options = true);
    CHECK(attention, ATTENTION, type, 270, .sizes = {2, 1, 5, 19}, .memory = {30, PYLLM_WHOLE_SEQUENCE, 0}, true);
    CHECK(attention, ATTENTION, type, 270, .sizes = {1, 1, 17}, .memory.value_size = 17);
    CHECK(attention, ATTENTION, type, 70, .sizes = {17, 1, 35, 70}, .memory = {9, 1, 19}, true);
    CHECK(attention, ATTENTION, type, 9, .sizes = {128, 1, 40}, .memory.value_size = 32);
}

static void check_recurrences(void) {
    for (int index = 0; index < 4; index++) {
        CHECK(neighbours, NEIGHBOURS, PYLLM_F32, 9, .sizes = {index % 2 ? 11 : 3, index / 2});
        CHECK(ssm_scan, SSM_SCAN, PYLLM_F32, 19, .sizes = {1 + 5 * index, 3 + 29 * index});
    }
    for (int flags = 0; flags < 8; flags++)
        CHECK(linear_attention, LINEAR_ATTENTION, PYLLM_F32, 19,
              .sizes = {1 + 3 * flags, 2 + 10 * flags, flags & 1, flags & 2}, .with_options = flags & 4);
}

/* Returns a digest of everything that a chain gives. */
static uint64_t sample(const pyllm_backend *backend, int size, pyllm_sampler filter, pyllm_sampler_kind chooser) {
    struct run run = {.random = size};
    float *logits = malloc(size * sizeof *logits), scores[4];
    int32_t history[50], scored[COUNT(scores)] = {-1};
    for (int token = 0; token < size; token++)
        logits[token] = token % 7 == 3 ? -INFINITY : roundf(400 * draw_float(&run)) / 32;
    for (int at = 0; at < COUNT(history); at++)
        history[at] = draw(&run) % 3;
    pyllm_sampler chain[] = {filter, {chooser, .seed = size, .feedback = {0.7, 0.1, 100}}};
    pyllm_sampling sampling = {size,
                               chain,
                               COUNT(chain),
                               history,
                               COUNT(history),
                               .state = 6,
                               .score_count = COUNT(scores),
                               .scored_tokens = scored,
                               .scores = scores};
    MUST(pyllm_sample(backend, &sampling, logits, NULL, size));
    free(logits);
    uint64_t digest = sampling.token + (int64_t)(sampling.next_state * 0x1p40);
    for (int rank = 0; rank < smaller(COUNT(scores), size); rank++)
        digest = (digest * 31 + scored[rank]) * 31 + (int64_t)(scores[rank] * 0x1p30f);
    return digest;
}

static void check_sampler(pyllm_sampler filter) {
    pyllm_backend *reference, *tuned;
    MUST(pyllm_reference_backend_create(&reference));
    for (int index = 0; pyllm_instruction_set(index); index++) {
        MUST(pyllm_cpu_backend_create(pyllm_instruction_set(index), 1, &tuned));
        for (pyllm_sampler_kind chooser = PYLLM_SAMPLER_GREEDY; chooser < PYLLM_SAMPLER_KIND_COUNT; chooser++) {
            for (int size = 1; size < 10000; size = 8 * size + 1) {
                bool same = sample(tuned, size, filter, chooser) == sample(reference, size, filter, chooser);
                passed += same;
                failed += !same;
                if (!same)
                    printf("%s: samplers %d and %d on %d tokens: wrong\n", pyllm_instruction_set(index), filter.kind,
                           chooser, size);
            }
        }
        pyllm_backend_free(tuned);
    }
    pyllm_backend_free(reference);
}

static void check_samplers(void) {
    const pyllm_sampler filters[] = {
        {PYLLM_SAMPLER_PENALTIES, .penalties = {20, 1.5, 0.1, 0.2}},
        {PYLLM_SAMPLER_DRY, .dry = {64, 1, 0.8, 1.5, 1, 3, (const int32_t[]){0, 0, 2}}},
        {PYLLM_SAMPLER_TOP_N_SIGMA, .sigmas = 0.5},
        {PYLLM_SAMPLER_TOP_K, .k = 40},
        {PYLLM_SAMPLER_TYPICAL, .p = 0.5},
        {PYLLM_SAMPLER_TOP_P, .p = 0.9},
        {PYLLM_SAMPLER_MIN_P, .min_keep = 3, .p = 0.3},
        {PYLLM_SAMPLER_XTC, .xtc = {1, 0.004}},
        {PYLLM_SAMPLER_TEMPERATURE, .temperature = {1, 0.5, 2}},
    };
    for (int index = 0; index < COUNT(filters); index++)
        check_sampler(filters[index]);
}

/* The argument is the instruction set that must be the best one here. */
int main(int argument_count, char **arguments) {
    if (argument_count != 2 || strcmp(arguments[1], pyllm_instruction_set(0)) != 0) {
        fprintf(stderr, "the best instruction set here is %s\n", pyllm_instruction_set(0));
        return 1;
    }
#define LISTED(type) type,
    const pyllm_type types[] = {PYLLM_F32, PYLLM_F16, PYLLM_BF16, QUANTIZED_TYPES(LISTED)};
    for (int index = 0; index < COUNT(types); index++)
        check_products(types[index], index);
    check_attention(PYLLM_F32);
    check_attention(PYLLM_F16);
    check_attention(PYLLM_Q8_0);
    check_attention(PYLLM_Q4_0);
    check_recurrences();
    check_samplers();
    for (int flags = 0; flags < 4; flags++) {
        CHECK(rope, ROPE, PYLLM_F32, 9, .sizes = {flags & 2 ? 16 : 19, flags & 1});
        CHECK(experts, EXPERT_MATMUL, PYLLM_Q8_0, 21, .sizes = {36, 3, flags & 1, 4}, .with_options = flags & 2);
    }
    CHECK(positions, TO_FLOAT, PYLLM_F32, .tokens = 9);
    for (pyllm_op op = PYLLM_OP_COPY; op <= PYLLM_OP_GROUP_NORM; op++)
        for (int size = 3; size < 70 && (op < PYLLM_OP_GATHER || op > PYLLM_OP_TO_FLOAT); size += 29)
            check((struct test){simple, op, PYLLM_F32, 5, .sizes = {size}});
    printf("%d passed, %d failed\n", passed, failed);
    return failed > 0;
}
