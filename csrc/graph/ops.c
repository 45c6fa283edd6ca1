#include "graph/ops.h"

#include "graph/infer.h"

static bool is_plain(const pyllm_layout *x) { return x->type == PYLLM_F32 || x->type == PYLLM_I32; }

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

static pyllm_status infer_to_float(pyllm_tensor *node) {
    EXPECT(input(node, 0)->type == PYLLM_I32, "needs I32, not %s", TEXT(input(node, 0)));
    node->layout = *input(node, 0);
    node->layout.type = PYLLM_F32;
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

static pyllm_status infer_group_norm(pyllm_tensor *node) {
    EXPECT(is_per_head(input(node, 0)), "needs F32 [tokens, groups, size], not %s", TEXT(input(node, 0)));
    return infer_norm(node);
}

static pyllm_status infer_rope_table(pyllm_tensor *node) {
    const pyllm_layout *frequencies = input(node, 0);
    EXPECT(is_floats(frequencies, PYLLM_ROWS_NONE, 1), "the frequencies must be F32 [pairs], not %s",
           TEXT(frequencies));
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

static pyllm_status infer_product(pyllm_tensor *node, int weight_rank) {
    TRY(expect_matrix(node, weight_rank));
    const pyllm_layout *weight = input(node, 0), *x = input(node, 1);
    EXPECT(x->type == PYLLM_F32 && x->rank > 0 && x->shape[x->rank - 1] == weight->shape[weight_rank - 1],
           "a weight of %s does not fit %s", TEXT(weight), TEXT(x));
    node->layout = *x;
    node->layout.shape[x->rank - 1] = weight->shape[weight_rank - 2];
    return PYLLM_OK;
}

static pyllm_status infer_matmul(pyllm_tensor *node) {
    const pyllm_layout *weight = input(node, 0), *x = input(node, 1);
    if (weight->rank != 3)
        return infer_product(node, 2);
    EXPECT(x->rank == 2 && x->shape[0] == weight->shape[0], "a weight of %s does not fit the heads of %s", TEXT(weight),
           TEXT(x));
    return infer_product(node, 3);
}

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
    const pyllm_route_options *options = &node->options.route;
    EXPECT(logits->type == PYLLM_F32 && logits->rank == 1, "needs F32 [rows, experts], not %s", TEXT(logits));
    int64_t experts = logits->shape[0];
    if (node->inputs[1])
        EXPECT(is_floats(input(node, 1), PYLLM_ROWS_NONE, 1) && input(node, 1)->shape[0] == experts,
               "a bias of %s does not fit %s", TEXT(input(node, 1)), TEXT(logits));
    EXPECT(options->groups >= 0 && options->groups_used <= larger(options->groups, 1), "cannot use %d of %d groups",
           options->groups_used, options->groups);
    if (options->groups > 1) {
        int64_t size = experts / options->groups;
        EXPECT(experts % options->groups == 0 && options->groups_used >= 1 && options->group_terms >= 1 &&
                   options->group_terms <= size,
               "cannot use %d of %d groups of %" PRId64 " experts in all, each scored by its best %d",
               options->groups_used, options->groups, experts, options->group_terms);
        experts = size * options->groups_used;
    }
    EXPECT(options->used >= 1 && options->used <= experts, "cannot use %d of %" PRId64 " experts", options->used,
           experts);
    node->layout = (pyllm_layout){PYLLM_F32, logits->rows, 2, {2, options->used}};
    return PYLLM_OK;
}

static pyllm_status infer_sample(pyllm_tensor *node) {
    EXPECT(is_floats(input(node, 0), PYLLM_ROWS_OUTPUTS, 1), "needs F32 [outputs, vocabulary], not %s",
           TEXT(input(node, 0)));
    node->layout = (pyllm_layout){PYLLM_I32, .rows = PYLLM_ROWS_OUTPUTS};
    return PYLLM_OK;
}

#define BINARY(name) {name, OP_BY_ROW, 2, .infer = infer_binary, .any_strides = true}
#define UNARY(name) {name, OP_BY_ROW, 1, .infer = infer_unary}

const struct op_definition op_table[PYLLM_OP_COUNT] = {
    [PYLLM_OP_INPUT] = {"input", .kind = OP_PASSIVE},
    [PYLLM_OP_POSITIONS] = {"positions", .kind = OP_PASSIVE},
    [PYLLM_OP_WEIGHT] = {"weight", .kind = OP_PASSIVE},
    [PYLLM_OP_VIEW] = {"view", OP_PASSIVE, 1, .any_strides = true},
    [PYLLM_OP_CACHE_WRITE] = {"cache_write", OP_BY_ROW, 1, 1, infer_cache_write, .claim_memory = claim_pages},
    [PYLLM_OP_ATTENTION] = {"attention", OP_WIDE, 1, 3, .infer = infer_attention},
    [PYLLM_OP_EXPANDED_ATTENTION] = {"attend_expanded", OP_WIDE, 4, .infer = infer_expanded_attention,
                                     .matrix_inputs = 1 << 2 | 1 << 3},
    [PYLLM_OP_ROUND] = {"round", OP_BY_ROW, 1, .infer = infer_round},
    [PYLLM_OP_TRANSFER] = {"transfer", OP_TRANSFER, .input_count = 1},
    [PYLLM_OP_COPY] = {"copy", OP_BY_ROW, 1, .infer = infer_copy, .any_strides = true},
    [PYLLM_OP_CONCAT] = {"concat", OP_BY_ROW, 2, .infer = infer_concat},
    [PYLLM_OP_GATHER] = {"gather", OP_BY_ROW, 2, .infer = infer_gather, .matrix_inputs = 1 << 0},
    [PYLLM_OP_SELECT_OUTPUTS] = {"select_outputs", OP_BY_ROW, 1, .infer = infer_select_outputs},
    [PYLLM_OP_TO_FLOAT] = {"to_float", OP_BY_ROW, 1, .infer = infer_to_float},
    [PYLLM_OP_ADD] = BINARY("add"),
    [PYLLM_OP_SUBTRACT] = BINARY("subtract"),
    [PYLLM_OP_MULTIPLY] = BINARY("multiply"),
    [PYLLM_OP_DIVIDE] = BINARY("divide"),
    [PYLLM_OP_MINIMUM] = BINARY("minimum"),
    [PYLLM_OP_MAXIMUM] = BINARY("maximum"),
    [PYLLM_OP_EXP] = UNARY("exp"),
    [PYLLM_OP_LOG] = UNARY("log"),
    [PYLLM_OP_FLOOR] = UNARY("floor"),
    [PYLLM_OP_SIGMOID] = UNARY("sigmoid"),
    [PYLLM_OP_SOFTPLUS] = UNARY("softplus"),
    [PYLLM_OP_TANH] = UNARY("tanh"),
    [PYLLM_OP_RELU] = UNARY("relu"),
    [PYLLM_OP_SILU] = UNARY("silu"),
    [PYLLM_OP_GELU_ERF] = UNARY("gelu_erf"),
    [PYLLM_OP_GELU] = UNARY("gelu"),
    [PYLLM_OP_SUM] = {"sum", OP_BY_ROW, 1, .infer = infer_sum},
    [PYLLM_OP_RMS_NORM] = {"rms_norm", OP_BY_ROW, 1, .infer = infer_norm},
    [PYLLM_OP_LAYER_NORM] = {"layer_norm", OP_BY_ROW, 1, .infer = infer_norm},
    [PYLLM_OP_SOFTMAX] = {"softmax", OP_BY_ROW, 1, .infer = infer_over_last_axis},
    [PYLLM_OP_GROUP_NORM] = {"group_norm", OP_WIDE, 1, .infer = infer_group_norm, claim_whole_sequence},
    [PYLLM_OP_ROPE_TABLE] = {"rope_table", OP_BY_ROW, 1, .infer = infer_rope_table},
    [PYLLM_OP_ROPE] = {"rope", OP_BY_ROW, 2, .infer = infer_rope},
    [PYLLM_OP_MATMUL] = {"matmul", OP_WIDE, 2, .infer = infer_matmul, .matrix_inputs = 1 << 0},
    [PYLLM_OP_MOE_ROUTE] = {"moe_route", OP_BY_ROW, 1, 1, .infer = infer_moe_route},
    [PYLLM_OP_EXPERT_MATMUL] = {"expert_matmul", OP_WIDE, 3, .infer = infer_expert_matmul, .matrix_inputs = 1 << 0},
    [PYLLM_OP_NEIGHBOURS] = {"neighbours", OP_BY_ROW, 1, .infer = infer_neighbours, claim_neighbours,
                             .reads_other_rows = true},
    [PYLLM_OP_SSM_SCAN] = {"ssm_scan", OP_WIDE, 5, .infer = infer_ssm_scan, claim_ssm_state},
    [PYLLM_OP_LINEAR_ATTENTION] = {"linear_attention", OP_WIDE, 4, 1, .infer = infer_linear_attention,
                                   claim_linear_state},
    [PYLLM_OP_SAMPLE] = {"sample", OP_BY_ROW, 1, .infer = infer_sample},
};

const char *pyllm_op_name(pyllm_op op) { return (unsigned)op < PYLLM_OP_COUNT ? op_table[op].name : NULL; }
