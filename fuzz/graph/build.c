/* Builds a graph. Most calls get inputs that fit, so that deep graphs come about, and any argument may be wrong. */
#include <string.h>

#include "quant/format.h"
#include "trial.h"

enum { MOST_CALLS = 10, MOST_WEIGHT_BYTES = 1 << 18 };

#define LISTED(type) type,
#define SHAPE(first, second) 2, ((int64_t[]){first, second})
#define INPUTS(...) ((pyllm_tensor *[]){__VA_ARGS__}), COUNT(((pyllm_tensor *[]){__VA_ARGS__}))

static pyllm_tensor *any_tensor(struct trial *trial) {
    int back = below(&trial->choices, flip(&trial->choices) ? trial->tensor_count : smaller(trial->tensor_count, 2));
    return trial->tensors[trial->tensor_count - 1 - back];
}

/* What a call made, or in its place any earlier tensor. */
static pyllm_tensor *made(struct trial *trial, pyllm_status status, pyllm_tensor **result) {
    if (!succeeds(trial, status))
        return any_tensor(trial);
    if (trial->tensor_count < MOST_TENSORS)
        trial->tensors[trial->tensor_count++] = *result;
    return *result;
}

static pyllm_layout layout_like(struct trial *trial, pyllm_type type, pyllm_rows rows, int rank, const int64_t *shape) {
    pyllm_layout layout = {type, rows, rank, {1, 1, 1, 1}};
    memcpy(layout.shape, shape, rank * sizeof *shape);
    if (rarely(&trial->choices)) {
        layout.type = usually(&trial->choices, type);
        layout.rows = any_index(&trial->choices, PYLLM_ROWS_OUTPUTS + 1);
        layout.rank = any_index(&trial->choices, PYLLM_MAX_RANK + 1);
    }
    int axis = below(&trial->choices, PYLLM_MAX_RANK);
    layout.shape[axis] = usually_wide(&trial->choices, layout.shape[axis]);
    return layout;
}

/* An earlier tensor of as many elements, reshaped, or else a new input. */
static pyllm_tensor *fitting(struct trial *trial, pyllm_type type, pyllm_rows rows, int rank, const int64_t *shape) {
    pyllm_layout wanted = {type, rows, rank, {0}}, layout = layout_like(trial, type, rows, rank, shape);
    memcpy(wanted.shape, shape, rank * sizeof *shape);
    pyllm_tensor *result;
    for (int tries = below(&trial->choices, 6); tries > 0; tries--) {
        pyllm_tensor *earlier = any_tensor(trial);
        const pyllm_layout *found = pyllm_tensor_layout(earlier);
        if (found->type == type && found->rows == rows && elements_of(found) == elements_of(&wanted))
            return made(trial, pyllm_reshape(earlier, layout.rank, layout.shape, &result), &result);
    }
    return made(trial, pyllm_input(trial->graph, &layout, &result), &result);
}

static pyllm_tensor *per_token(struct trial *trial, int rank, const int64_t *shape) {
    return fitting(trial, PYLLM_F32, PYLLM_ROWS_TOKENS, rank, shape);
}

static void give_data(struct trial *trial, pyllm_weight *weight, const pyllm_layout *layout, bool pack) {
    int64_t columns = layout->rank ? layout->shape[layout->rank - 1] : 1;
    size_t bytes = elements_of(layout) / columns * pyllm_row_bytes(layout->type, columns);
    if (bytes > MOST_WEIGHT_BYTES)
        return;
    uint8_t *data = layout->type == PYLLM_F32 ? random_values(trial, PYLLM_F32, bytes / 4) : allocate(trial, bytes);
    uint8_t mask = rarely(&trial->choices) ? 0xff : 0xbb; /* which keeps scales finite */
    for (size_t index = 0; layout->type != PYLLM_F32 && index < bytes; index++)
        data[index] = draw(&trial->choices.random) & mask;
    bytes -= rarely(&trial->choices);
    succeeds(trial,
             pack ? pyllm_weight_pack(weight, trial->backend, data, bytes) : pyllm_weight_borrow(weight, data, bytes));
}

static pyllm_tensor *weight(struct trial *trial, pyllm_type type, bool pack, int rank, const int64_t *shape) {
    pyllm_layout layout = layout_like(trial, type, PYLLM_ROWS_NONE, rank, shape);
    pyllm_weight **created = &trial->weights[trial->weight_count];
    if (trial->weight_count == MOST_TENSORS ||
        !succeeds(trial, pyllm_weight_create(layout.type, layout.rank, layout.shape, created)))
        return any_tensor(trial);
    trial->weight_count++;
    give_data(trial, *created, &layout, pack);
    pyllm_tensor *result;
    return made(trial, pyllm_use_weight(trial->graph, *created, &result), &result);
}

static pyllm_tensor *table(struct trial *trial, int rank, const int64_t *shape) {
    return below(&trial->choices, 4) == 3 ? fitting(trial, PYLLM_F32, PYLLM_ROWS_NONE, rank, shape)
                                          : weight(trial, PYLLM_F32, false, rank, shape);
}

/* Makes the last of its sizes a whole number of blocks. */
static pyllm_tensor *matrix(struct trial *trial, int rank, int64_t *shape) {
    static const pyllm_type types[] = {PYLLM_F32, PYLLM_F16, PYLLM_BF16, QUANTIZED_TYPES(LISTED)};
    pyllm_type type = types[below(&trial->choices, COUNT(types))];
    shape[rank - 1] = round_up(shape[rank - 1], format_of(type).block_size);
    return weight(trial, type, flip(&trial->choices), rank, shape);
}

static pyllm_tensor *apply(struct trial *trial, pyllm_op op, pyllm_tensor **inputs, int count,
                           pyllm_op_options options) {
    pyllm_tensor *result;
    return made(trial, pyllm_apply(op, inputs, count, &options, &result), &result);
}

static const pyllm_op_options none = {0};

static pyllm_rows any_rows(struct trial *trial) {
    return ONE_OF(&trial->choices, pyllm_rows, PYLLM_ROWS_TOKENS, PYLLM_ROWS_TOKENS, PYLLM_ROWS_OUTPUTS,
                  PYLLM_ROWS_NONE);
}

static void add_any_op(struct trial *trial) {
    pyllm_tensor *inputs[PYLLM_MAX_INPUTS + 1];
    for (int index = 0; index < COUNT(inputs); index++)
        inputs[index] = any_tensor(trial);
    int32_t words[sizeof(pyllm_op_options) / sizeof(int32_t)];
    for (int index = 0; index < COUNT(words); index++)
        words[index] = any_index(&trial->choices, 4);
    pyllm_op_options options;
    memcpy(&options, words, sizeof options);
    options.route.sigmoid = flip(&trial->choices);
    options.route.normalize = flip(&trial->choices);
    pyllm_op op = any_index(&trial->choices, PYLLM_OP_COUNT);
    if (op == PYLLM_OP_ROPE || op == PYLLM_OP_LINEAR_ATTENTION)
        options.interleaved = flip(&trial->choices);
    apply(trial, op, inputs, ONE_OF(&trial->choices, int, 1, 1, 1, 2, 2, 2, 3, 4, 5, 6, 0), options);
}

static void add_elementwise(struct trial *trial) {
    pyllm_tensor *x = any_tensor(trial);
    pyllm_op op = PYLLM_OP_ADD + below(&trial->choices, PYLLM_OP_GROUP_NORM - PYLLM_OP_ADD + 1);
    pyllm_layout other = *pyllm_tensor_layout(x);
    if (op > PYLLM_OP_MAXIMUM || elements_of(&other) > MOST_ELEMENTS) {
        pyllm_op_options options = {.epsilon = any_fraction(&trial->choices)};
        if (op == PYLLM_OP_SUM)
            options.axis = any_index(&trial->choices, 2);
        apply(trial, op, &x, 1, options);
        return;
    }
    other.shape[below(&trial->choices, PYLLM_MAX_RANK)] = 1;
    pyllm_tensor *y = flip(&trial->choices) ? table(trial, other.rank, other.shape)
                                            : fitting(trial, PYLLM_F32, other.rows, other.rank, other.shape);
    apply(trial, op, INPUTS(x, y), none);
}

static void add_view(struct trial *trial) {
    struct choices *choices = &trial->choices;
    pyllm_tensor *x = any_tensor(trial), *result;
    pyllm_layout own = *pyllm_tensor_layout(x);
    int axis = below(choices, larger(own.rank, 1)), size = own.rank ? smaller(own.shape[axis], 256) : 1;
    switch (below(choices, 6)) {
    case 0: {
        int64_t start = usually_wide(choices, below(choices, size)), stop = usually_wide(choices, size);
        int64_t step = usually_wide(choices, 1 + below(choices, 3));
        made(trial, pyllm_slice(x, usually(choices, axis), start, stop, step, &result), &result);
        break;
    }
    case 1: made(trial, pyllm_transpose(x, axis, any_index(choices, 2), &result), &result); break;
    case 2: {
        int64_t shape[PYLLM_MAX_RANK + 1] = {usually_wide(choices, 3)};
        for (int each = 0; each < own.rank; each++)
            shape[each + 1] = own.shape[each] == 1 ? 2 : own.shape[each];
        made(trial, pyllm_broadcast(x, own.rank + 1, shape, &result), &result);
        break;
    }
    case 3:
        made(trial, pyllm_reinterpret(x, usually(choices, flip(choices) ? PYLLM_F32 : PYLLM_I32), &result), &result);
        break;
    case 4: apply(trial, PYLLM_OP_CONCAT, INPUTS(x, x), (pyllm_op_options){.axis = usually(choices, axis)}); break;
    default: made(trial, pyllm_name(x, rarely(choices) ? "a/b" : "name", &result), &result);
    }
}

static void add_product(struct trial *trial) {
    int64_t shape[] = {1 + below(&trial->choices, 3), any_size(&trial->choices), any_size(&trial->choices)};
    int rank = 2 + flip(&trial->choices);
    pyllm_tensor *weights = matrix(trial, rank, shape + 3 - rank);
    pyllm_rows rows = any_rows(trial);
    if (rank == 2 && below(&trial->choices, 4) == 3)
        apply(trial, PYLLM_OP_GATHER, INPUTS(weights, fitting(trial, PYLLM_I32, rows, 1, shape)), none);
    else
        apply(trial, PYLLM_OP_MATMUL, INPUTS(weights, fitting(trial, PYLLM_F32, rows, SHAPE(shape[0], shape[2]))),
              none);
}

static void add_experts(struct trial *trial) {
    struct choices *choices = &trial->choices;
    int64_t shape[] = {4 << below(choices, 2), any_size(choices), any_size(choices)}, used = 1 + flip(choices);
    pyllm_rows rows = any_rows(trial);
    pyllm_route_options options = {usually(choices, used), flip(choices),       flip(choices),
                                   any_index(choices, 3),  usually(choices, 1), usually(choices, 2)};
    pyllm_tensor *inputs[] = {fitting(trial, PYLLM_F32, rows, 1, shape), table(trial, 1, shape)}, *chosen;
    chosen = apply(trial, PYLLM_OP_MOE_ROUTE, inputs, 1 + flip(choices), (pyllm_op_options){.route = options});
    chosen = made(trial, pyllm_slice(chosen, 0, 0, 1, 1, &chosen), &chosen);
    chosen = made(trial, pyllm_reshape(chosen, 1, &used, &chosen), &chosen);
    chosen = made(trial, pyllm_reinterpret(chosen, PYLLM_I32, &chosen), &chosen);
    pyllm_tensor *weights = matrix(trial, 3, shape);
    pyllm_tensor *x = flip(choices) ? fitting(trial, PYLLM_F32, rows, 1, shape + 2)
                                    : fitting(trial, PYLLM_F32, rows, SHAPE(used, shape[2]));
    apply(trial, PYLLM_OP_EXPERT_MATMUL, INPUTS(weights, x, chosen), none);
}

static pyllm_tensor *rotated(struct trial *trial, pyllm_tensor *x, int size) {
    pyllm_tensor *frequencies = table(trial, 1, (int64_t[]){1 + below(&trial->choices, larger(size / 2, 1))});
    pyllm_op_options options = {.magnitude = usually_real(&trial->choices, 1)};
    pyllm_tensor *turns = apply(trial, PYLLM_OP_ROPE_TABLE, &frequencies, 1, options);
    return apply(trial, PYLLM_OP_ROPE, INPUTS(x, turns), (pyllm_op_options){.interleaved = flip(&trial->choices)});
}

static pyllm_tensor *remembered(struct trial *trial, int heads, int size, int latent_size) {
    struct choices *choices = &trial->choices;
    pyllm_tensor *keys = per_token(trial, SHAPE(heads, size)), *result;
    keys = flip(choices) ? rotated(trial, keys, size) : keys;
    pyllm_tensor *values = latent_size ? NULL : per_token(trial, 2, (int64_t[]){heads, any_size(choices)});
    pyllm_memory_options options = {usually(choices, ONE_OF(choices, int, 0, 0, 0, 1, 5, 64, 70)),
                                    usually(choices, ONE_OF(choices, int, 0, 0, 0, 0, 0, 0, 4, PYLLM_WHOLE_SEQUENCE)),
                                    usually(choices, latent_size)};
    return made(trial, pyllm_remember(keys, values, &options, &result), &result);
}

static void add_attention(struct trial *trial) {
    struct choices *choices = &trial->choices;
    bool crosses = below(choices, 8) == 7;
    int key_heads = crosses ? 1 : 1 + flip(choices), size = crosses ? SOURCE_SIZE : any_size(choices);
    int64_t heads = key_heads * ONE_OF(choices, int, 1, 2, 3, 9);
    pyllm_tensor *memory = trial->source_memory, *result;
    if (!crosses)
        memory = remembered(trial, key_heads, size, below(choices, 4) == 3 ? 1 + below(choices, size) : 0);
    pyllm_tensor *queries = per_token(trial, SHAPE(heads, size));
    pyllm_tensor *sinks = flip(choices) ? table(trial, 1, &heads) : NULL;
    pyllm_tensor *bias = flip(choices) ? table(trial, 2, (int64_t[]){heads, 3 + 2 * below(choices, 9)}) : NULL;
    pyllm_score_options options = {any_fraction(choices), usually_real(choices, below(choices, 3))};
    made(trial, pyllm_attend(queries, memory, sinks, bias, &options, &result), &result);
}

static void add_expanded_attention(struct trial *trial) {
    struct choices *choices = &trial->choices;
    int64_t heads = 1 + flip(choices), rest = below(choices, 9);
    int64_t values[] = {heads, any_size(choices), any_size(choices)};
    pyllm_tensor *to_values = matrix(trial, 3, values);
    int64_t keys[] = {heads, values[2], any_size(choices)};
    pyllm_tensor *to_keys = matrix(trial, 3, keys), *memory = remembered(trial, 1, values[2] + rest, values[2]);
    pyllm_tensor *queries = per_token(trial, SHAPE(heads, keys[2] + rest)), *result;
    made(trial, pyllm_attend_expanded(queries, memory, to_keys, to_values, any_fraction(choices), &result), &result);
}

static void add_recurrence(struct trial *trial) {
    struct choices *choices = &trial->choices;
    int64_t size = any_size(choices), width = any_size(choices), heads = 1 + flip(choices),
            decays = flip(choices) ? size : 1;
    switch (below(choices, 3)) {
    case 0: {
        pyllm_op_options options = {.neighbours = {any_index(choices, 5), usually(choices, below(choices, 8) == 7)}};
        apply(trial, PYLLM_OP_NEIGHBOURS, (pyllm_tensor *[]){any_tensor(trial)}, 1, options);
        break;
    }
    case 1:
        apply(trial, PYLLM_OP_SSM_SCAN,
              INPUTS(per_token(trial, 1, &width), per_token(trial, 1, &width), table(trial, SHAPE(size, width)),
                     per_token(trial, 1, &size), per_token(trial, 1, &size)),
              none);
        break;
    default: {
        pyllm_tensor *inputs[] = {per_token(trial, SHAPE(1, size)), per_token(trial, SHAPE(1, size)),
                                  per_token(trial, SHAPE(heads, width)), per_token(trial, SHAPE(heads, decays)),
                                  per_token(trial, 1, &heads)};
        int count = 4 + flip(choices);
        apply(trial, PYLLM_OP_LINEAR_ATTENTION, inputs, count, (pyllm_op_options){.read_first = flip(choices)});
    }
    }
}

static void add_head(struct trial *trial) {
    pyllm_tensor *logits = per_token(trial, 1, (int64_t[]){ONE_OF(&trial->choices, int, 1, 2, 33, 64, 200, 1100)});
    logits = apply(trial, PYLLM_OP_SELECT_OUTPUTS, &logits, 1, none);
    apply(trial, PYLLM_OP_SAMPLE, &logits, 1, none);
}

static void build_source(struct trial *trial) {
    pyllm_tensor *x;
    pyllm_layout layout = {PYLLM_F32, PYLLM_ROWS_TOKENS, 2, {1, SOURCE_SIZE}};
    expect(!pyllm_graph_create(&trial->source_graph) && !pyllm_input(trial->source_graph, &layout, &x) &&
               !pyllm_remember(x, x, &(pyllm_memory_options){0}, &trial->source_memory),
           "a source's graph is built");
}

void build_graph(struct trial *trial) {
    static void (*const calls[])(struct trial *) = {
        add_elementwise, add_elementwise, add_elementwise, add_view,
        add_view,        add_view,        add_any_op,      add_any_op,
        add_product,     add_product,     add_experts,     add_attention,
        add_attention,   add_recurrence,  add_head,        add_expanded_attention};
    build_source(trial);
    expect(!pyllm_graph_create(&trial->graph) && !pyllm_positions(trial->graph, trial->tensors), "a graph is begun");
    trial->tensor_count = 1;
    per_token(trial, 2, (int64_t[]){1 + below(&trial->choices, 3), any_size(&trial->choices)});
    for (int count = 1 + below(&trial->choices, MOST_CALLS); count > 0; count--)
        calls[below(&trial->choices, COUNT(calls))](trial);
}
