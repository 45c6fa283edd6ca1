#include "graph/ops.h"

#include <inttypes.h>
#include <math.h>

#include "base/status.h"

/* For the functions below, which have a `node`. Messages start with the op's name. */
#define EXPECT(condition, format, ...) REQUIRE(condition, "%s: " format, op_table[node->op].name, __VA_ARGS__)
#define TEXT(layout) describe(layout).text

static const pyllm_layout *input(const pyllm_tensor *node, int index) { return &node->inputs[index]->layout; }

static bool is_plain(const pyllm_layout *x) { return x->type == PYLLM_F32 || x->type == PYLLM_I32; }

static bool is_per_head(const pyllm_layout *x) {
    return x->type == PYLLM_F32 && x->rows == PYLLM_ROWS_TOKENS && x->rank == 2;
}

static pyllm_status expect_matrix(const pyllm_tensor *node, int rank) {
    EXPECT(node->inputs[0]->op == PYLLM_OP_WEIGHT && input(node, 0)->rank == rank,
           "the first input must be a weight with %d axes, not %s", rank, TEXT(input(node, 0)));
    return PYLLM_OK;
}

static pyllm_status infer_copy(pyllm_tensor *node) {
    EXPECT(is_plain(input(node, 0)), "needs F32 or I32, not %s", TEXT(input(node, 0)));
    node->layout = *input(node, 0);
    return PYLLM_OK;
}

static pyllm_status infer_round(pyllm_tensor *node) {
    pyllm_type type = node->layout.type;
    node->layout = *input(node, 0);
    node->layout.type = type;
    return PYLLM_OK;
}

static pyllm_status infer_concat(pyllm_tensor *node) {
    const pyllm_layout *a = input(node, 0), *b = input(node, 1);
    int along = node->options.axis;
    EXPECT(along >= 0 && along < a->rank, "%s has no such fixed axis", TEXT(a));
    bool fits = is_plain(a) && a->type == b->type && a->rows == b->rows && a->rank == b->rank;
    for (int axis = 0; fits && axis < a->rank; axis++)
        fits = axis == along || a->shape[axis] == b->shape[axis];
    EXPECT(fits, "cannot join %s and %s", TEXT(a), TEXT(b));
    node->layout = *a;
    node->layout.shape[along] += b->shape[along];
    return PYLLM_OK;
}

static pyllm_status infer_gather(pyllm_tensor *node) {
    TRY(expect_matrix(node, 2));
    const pyllm_layout *ids = input(node, 1);
    EXPECT(ids->type == PYLLM_I32 && ids->rank < PYLLM_MAX_RANK, "%s cannot be ids", TEXT(ids));
    node->layout = *ids;
    node->layout.type = PYLLM_F32;
    node->layout.shape[node->layout.rank++] = input(node, 0)->shape[1];
    return PYLLM_OK;
}

static pyllm_status infer_select_outputs(pyllm_tensor *node) {
    TRY(infer_copy(node));
    EXPECT(node->layout.rows == PYLLM_ROWS_TOKENS, "needs a row for each token, not %s", TEXT(&node->layout));
    node->layout.rows = PYLLM_ROWS_OUTPUTS;
    return PYLLM_OK;
}

static pyllm_status infer_binary(pyllm_tensor *node) {
    const pyllm_layout *a = input(node, 0), *b = input(node, 1);
    EXPECT(a->type == PYLLM_F32 && b->type == PYLLM_F32, "needs F32, not %s and %s", TEXT(a), TEXT(b));

    /* Axes line up from the last, and a symbolic axis can only meet itself. */
    bool a_leads = a->rows != b->rows ? a->rows != PYLLM_ROWS_NONE : a->rank >= b->rank;
    const pyllm_layout *other = a_leads ? b : a;
    node->layout = a_leads ? *a : *b;
    int extra = node->layout.rank - other->rank;
    bool fits = other->rows == PYLLM_ROWS_NONE ? extra >= 0 : other->rows == node->layout.rows && extra == 0;
    for (int axis = 0; fits && axis < other->rank; axis++) {
        int64_t *size = &node->layout.shape[extra + axis];
        fits = *size == other->shape[axis] || *size == 1 || other->shape[axis] == 1;
        *size = larger(*size, other->shape[axis]);
    }
    EXPECT(fits, "%s and %s do not broadcast", TEXT(a), TEXT(b));
    return PYLLM_OK;
}

static pyllm_status infer_unary(pyllm_tensor *node) {
    EXPECT(input(node, 0)->type == PYLLM_F32, "needs F32, not %s", TEXT(input(node, 0)));
    node->layout = *input(node, 0);
    return PYLLM_OK;
}

static pyllm_status infer_sum(pyllm_tensor *node) {
    TRY(infer_unary(node));
    pyllm_layout *layout = &node->layout;
    EXPECT(node->options.axis >= 0 && node->options.axis < layout->rank, "%s has no such fixed axis", TEXT(layout));
    layout->rank--;
    for (int axis = node->options.axis; axis < layout->rank; axis++)
        layout->shape[axis] = layout->shape[axis + 1];
    return PYLLM_OK;
}

static pyllm_status infer_over_last_axis(pyllm_tensor *node) {
    EXPECT(input(node, 0)->rank > 0, "%s has no fixed axis", TEXT(input(node, 0)));
    return infer_unary(node);
}

static pyllm_status infer_norm(pyllm_tensor *node) {
    EXPECT(node->options.epsilon >= 0 && isfinite(node->options.epsilon), "epsilon cannot be %g",
           node->options.epsilon);
    return infer_over_last_axis(node);
}

static pyllm_status infer_rope_table(pyllm_tensor *node) {
    const pyllm_layout *frequencies = input(node, 0);
    EXPECT(frequencies->type == PYLLM_F32 && frequencies->rows == PYLLM_ROWS_NONE && frequencies->rank == 1,
           "the frequencies must be F32 [pairs], not %s", TEXT(frequencies));
    node->layout = (pyllm_layout){PYLLM_F32, PYLLM_ROWS_TOKENS, 2, {2, frequencies->shape[0]}};
    return PYLLM_OK;
}

static pyllm_status infer_rope(pyllm_tensor *node) {
    const pyllm_layout *x = input(node, 0), *table = input(node, 1);
    EXPECT(is_per_head(x), "needs F32 [tokens, heads, size], not %s", TEXT(x));
    EXPECT(is_per_head(table) && table->shape[0] == 2 && 2 * table->shape[1] <= x->shape[1],
           "a table of %s does not fit %s", TEXT(table), TEXT(x));
    node->layout = *x;
    return PYLLM_OK;
}

static pyllm_status infer_cache_write(pyllm_tensor *node) {
    const pyllm_layout *keys = input(node, 0), *values = input(node, 1);
    REQUIRE(is_per_head(keys) && is_per_head(values) && keys->shape[0] == values->shape[0],
            "attention: keys and values must be F32 [tokens, heads, size] with the same heads, not %s and %s",
            TEXT(keys), TEXT(values));
    node->cache_layer = (struct cache_layer){.heads = keys->shape[0],
                                             .key_size = keys->shape[1],
                                             .value_size = values->shape[1],
                                             .offset = node->inputs[0]->graph->page_elements};
    node->layout = (pyllm_layout){.type = PYLLM_I32, .rows = PYLLM_ROWS_TOKENS}; /* nothing reads it */
    return PYLLM_OK;
}

static pyllm_status infer_attention(pyllm_tensor *node) {
    const pyllm_layout *queries = input(node, 0);
    const struct cache_layer *layer = &node->inputs[1]->cache_layer;
    const pyllm_attention_options *options = &node->options.attention;
    EXPECT(is_per_head(queries) && queries->shape[0] % layer->heads == 0 && queries->shape[1] == layer->key_size,
           "queries of %s do not fit %" PRId64 " key heads of size %" PRId64, TEXT(queries), layer->heads,
           layer->key_size);
    EXPECT(isfinite(options->scale), "the scale cannot be %g", options->scale);
    EXPECT(options->window >= 0, "the window cannot be %d", options->window);
    node->cache_layer = *layer;
    node->layout = *queries;
    node->layout.shape[1] = layer->value_size;
    return PYLLM_OK;
}

static pyllm_status infer_product(pyllm_tensor *node, int weight_rank) {
    TRY(expect_matrix(node, weight_rank));
    const pyllm_layout *weight = input(node, 0), *x = input(node, 1);
    EXPECT(x->type == PYLLM_F32 && x->rank > 0 && x->shape[x->rank - 1] == weight->shape[weight_rank - 1],
           "a weight of %s does not fit %s", TEXT(weight), TEXT(x));
    node->layout = *x;
    node->layout.shape[x->rank - 1] = weight->shape[weight_rank - 2];
    return PYLLM_OK;
}

static pyllm_status infer_matmul(pyllm_tensor *node) { return infer_product(node, 2); }

static pyllm_status infer_expert_matmul(pyllm_tensor *node) {
    TRY(infer_product(node, 3));
    const pyllm_layout *x = input(node, 1), *choices = input(node, 2);
    EXPECT(choices->type == PYLLM_I32 && choices->rank == 1 && choices->rows == x->rows &&
               (x->rank == 1 || (x->rank == 2 && x->shape[0] == choices->shape[0])),
           "choices of %s do not fit %s", TEXT(choices), TEXT(x));
    node->layout = (pyllm_layout){PYLLM_F32, x->rows, 2, {choices->shape[0], input(node, 0)->shape[1]}};
    return PYLLM_OK;
}

static pyllm_status infer_moe_route(pyllm_tensor *node) {
    const pyllm_layout *logits = input(node, 0);
    int used = node->options.route.used;
    EXPECT(logits->type == PYLLM_F32 && logits->rank == 1, "needs F32 [rows, experts], not %s", TEXT(logits));
    EXPECT(used >= 1 && used <= logits->shape[0], "cannot use %d of %" PRId64 " experts", used, logits->shape[0]);
    node->layout = (pyllm_layout){PYLLM_F32, logits->rows, 2, {2, used}};
    return PYLLM_OK;
}

const struct op_definition op_table[PYLLM_OP_COUNT] = {
    [PYLLM_OP_INPUT] = {"input", .kind = OP_PASSIVE},
    [PYLLM_OP_WEIGHT] = {"weight", .kind = OP_PASSIVE},
    [PYLLM_OP_VIEW] = {"view", OP_PASSIVE, 1, .any_strides = true},
    [PYLLM_OP_CACHE_WRITE] = {"cache_write", OP_BY_ROW, 2, .infer = infer_cache_write},
    [PYLLM_OP_ATTENTION] = {"attention", OP_WIDE, 2, .infer = infer_attention},
    [PYLLM_OP_ROUND] = {"round", OP_BY_ROW, 1, .infer = infer_round},
    [PYLLM_OP_COPY] = {"copy", OP_BY_ROW, 1, .infer = infer_copy, .any_strides = true},
    [PYLLM_OP_CONCAT] = {"concat", OP_BY_ROW, 2, .infer = infer_concat},
    [PYLLM_OP_GATHER] = {"gather", OP_BY_ROW, 2, .infer = infer_gather, .reads_matrix = true},
    [PYLLM_OP_SELECT_OUTPUTS] = {"select_outputs", OP_BY_ROW, 1, .infer = infer_select_outputs},
    [PYLLM_OP_ADD] = {"add", OP_BY_ROW, 2, .infer = infer_binary, .any_strides = true},
    [PYLLM_OP_SUBTRACT] = {"subtract", OP_BY_ROW, 2, .infer = infer_binary, .any_strides = true},
    [PYLLM_OP_MULTIPLY] = {"multiply", OP_BY_ROW, 2, .infer = infer_binary, .any_strides = true},
    [PYLLM_OP_DIVIDE] = {"divide", OP_BY_ROW, 2, .infer = infer_binary, .any_strides = true},
    [PYLLM_OP_EXP] = {"exp", OP_BY_ROW, 1, .infer = infer_unary},
    [PYLLM_OP_SIGMOID] = {"sigmoid", OP_BY_ROW, 1, .infer = infer_unary},
    [PYLLM_OP_TANH] = {"tanh", OP_BY_ROW, 1, .infer = infer_unary},
    [PYLLM_OP_RELU] = {"relu", OP_BY_ROW, 1, .infer = infer_unary},
    [PYLLM_OP_SILU] = {"silu", OP_BY_ROW, 1, .infer = infer_unary},
    [PYLLM_OP_GELU] = {"gelu", OP_BY_ROW, 1, .infer = infer_unary},
    [PYLLM_OP_SUM] = {"sum", OP_BY_ROW, 1, .infer = infer_sum},
    [PYLLM_OP_RMS_NORM] = {"rms_norm", OP_BY_ROW, 1, .infer = infer_norm},
    [PYLLM_OP_LAYER_NORM] = {"layer_norm", OP_BY_ROW, 1, .infer = infer_norm},
    [PYLLM_OP_SOFTMAX] = {"softmax", OP_BY_ROW, 1, .infer = infer_over_last_axis},
    [PYLLM_OP_ROPE_TABLE] = {"rope_table", OP_BY_ROW, 1, .infer = infer_rope_table},
    [PYLLM_OP_ROPE] = {"rope", OP_BY_ROW, 2, .infer = infer_rope},
    [PYLLM_OP_MATMUL] = {"matmul", OP_WIDE, 2, .infer = infer_matmul, .reads_matrix = true},
    [PYLLM_OP_MOE_ROUTE] = {"moe_route", OP_BY_ROW, 1, .infer = infer_moe_route},
    [PYLLM_OP_EXPERT_MATMUL] = {"expert_matmul", OP_WIDE, 3, .infer = infer_expert_matmul, .reads_matrix = true},
};

const char *pyllm_op_name(pyllm_op op) { return (unsigned)op < PYLLM_OP_COUNT ? op_table[op].name : NULL; }
