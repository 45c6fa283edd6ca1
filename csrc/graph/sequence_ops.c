/* The ops that look across a sequence's tokens: what they accept, and what they keep between steps. */
#include "graph/infer.h"

pyllm_status infer_cache_write(pyllm_tensor *node) {
    const pyllm_memory_options *options = &node->options.memory;
    bool is_latent = !node->inputs[1];
    const pyllm_layout *keys = input(node, 0), *values = input(node, !is_latent);
    REQUIRE(is_per_head(keys) && is_per_head(values) && keys->shape[0] == values->shape[0],
            "attention: keys and values must be F32 [tokens, heads, size] with the same heads, not %s and %s",
            TEXT(keys), TEXT(values));
    REQUIRE(is_latent ? options->value_size >= 1 && options->value_size <= keys->shape[1] : !options->value_size,
            "attention: needs either values, or a value size within the keys of %s", TEXT(keys));
    REQUIRE(options->window >= 0, "attention: the window cannot be %d", options->window);
    REQUIRE(options->block >= 0, "attention: the block cannot be %d", options->block);
    node->cache_layer = (struct cache_layer){.heads = keys->shape[0],
                                             .key_size = keys->shape[1],
                                             .value_size = is_latent ? options->value_size : values->shape[1],
                                             .window = options->window,
                                             .block = larger(options->block, 1),
                                             .is_latent = is_latent};
    node->layout = (pyllm_layout){.type = PYLLM_I32, .rows = PYLLM_ROWS_TOKENS}; /* nothing reads it */
    return PYLLM_OK;
}

pyllm_status claim_pages(pyllm_tensor *node, struct memory_layout *memory) {
    node->cache_layer.device = node->device;
    return layout_add_layer(memory, &node->cache_layer);
}

pyllm_status infer_attention(pyllm_tensor *node) {
    const pyllm_layout *queries = input(node, 0);
    const struct cache_layer *layer = &node->cache_layer;
    const pyllm_score_options *options = &node->options.scores;
    EXPECT(is_per_head(queries) && queries->shape[0] % layer->heads == 0 && queries->shape[1] == layer->key_size,
           "queries of %s do not fit %" PRId64 " key heads of size %" PRId64, TEXT(queries), layer->heads,
           layer->key_size);
    EXPECT(isfinite(options->scale), "the scale cannot be %g", options->scale);
    EXPECT(options->softcap == 0 || (isnormal(options->softcap) && options->softcap > 0), "the softcap cannot be %g",
           options->softcap);
    if (node->inputs[2])
        EXPECT(is_floats(input(node, 2), PYLLM_ROWS_NONE, 1) && input(node, 2)->shape[0] == queries->shape[0],
               "sinks of %s do not fit queries of %s", TEXT(input(node, 2)), TEXT(queries));
    if (node->inputs[3]) {
        const pyllm_layout *bias = input(node, 3);
        EXPECT(is_floats(bias, PYLLM_ROWS_NONE, 2) && bias->shape[0] == queries->shape[0] && bias->shape[1] >= 3 &&
                   bias->shape[1] % 2,
               "the bias must be F32 [heads, 2 * reach + 1], not %s", TEXT(bias));
    }
    node->layout = *queries;
    node->layout.shape[1] = layer->value_size;
    return PYLLM_OK;
}

pyllm_status infer_expanded_attention(pyllm_tensor *node) {
    const pyllm_tensor *memory = node->inputs[1];
    const pyllm_layout *queries = input(node, 0), *to_keys = input(node, 2), *to_values = input(node, 3);
    EXPECT(memory->op == PYLLM_OP_CACHE_WRITE && memory->cache_layer.is_latent && memory->cache_layer.heads == 1,
           "%s is not one head of latent memory", TEXT(&memory->layout));
    node->cache_layer = memory->cache_layer;
    int64_t rank = node->cache_layer.value_size, rest = node->cache_layer.key_size - rank;
    bool fits = is_per_head(queries);
    for (int index = 2; index < 4; index++)
        fits = fits && node->inputs[index]->op == PYLLM_OP_WEIGHT && input(node, index)->rank == 3 &&
               input(node, index)->shape[0] == queries->shape[0];
    EXPECT(fits && to_keys->shape[1] == rank && to_values->shape[2] == rank &&
               to_keys->shape[2] + rest == queries->shape[1],
           "weights of %s and %s do not fit queries of %s and a latent of %" PRId64, TEXT(to_keys), TEXT(to_values),
           TEXT(queries), rank);
    EXPECT(isfinite(node->options.scores.scale), "the scale cannot be %g", node->options.scores.scale);
    node->layout = *queries;
    node->layout.shape[1] = to_values->shape[1];
    return PYLLM_OK;
}

pyllm_status claim_whole_sequence(UNUSED pyllm_tensor *node, struct memory_layout *memory) {
    layout_add_block(memory, PYLLM_WHOLE_SEQUENCE);
    return PYLLM_OK;
}

pyllm_status infer_neighbours(pyllm_tensor *node) {
    const pyllm_layout *x = input(node, 0);
    int64_t before = node->options.neighbours.before, after = node->options.neighbours.after;
    EXPECT(is_floats(x, PYLLM_ROWS_TOKENS, x->rank) && x->rank < PYLLM_MAX_RANK,
           "needs F32 [tokens, ...] with room for one more axis, not %s", TEXT(x));
    EXPECT(before >= 0 && after >= 0, "cannot take %" PRId64 " rows before and %" PRId64 " after", before, after);
    node->layout = (pyllm_layout){PYLLM_F32, PYLLM_ROWS_TOKENS, x->rank + 1, {before + 1 + after}};
    for (int axis = 0; axis < x->rank; axis++)
        node->layout.shape[axis + 1] = x->shape[axis];
    return PYLLM_OK;
}

/* The state is the latest rows, oldest first. */
pyllm_status claim_neighbours(pyllm_tensor *node, struct memory_layout *memory) {
    if (node->options.neighbours.after)
        return claim_whole_sequence(node, memory);
    return layout_add_state(memory, node->device, node->options.neighbours.before * row_elements(node->inputs[0]),
                            &node->state_offset);
}

pyllm_status infer_ssm_scan(pyllm_tensor *node) {
    const pyllm_layout *rates = input(node, 2);
    EXPECT(is_floats(rates, PYLLM_ROWS_NONE, 2), "the rates must be F32 [size, channels], not %s", TEXT(rates));
    for (int index = 0; index < 5; index++) {
        const pyllm_layout *x = input(node, index);
        EXPECT(index == 2 || (is_floats(x, PYLLM_ROWS_TOKENS, 1) && x->shape[0] == rates->shape[index < 2]),
               "input %d of %s does not fit rates of %s", index, TEXT(x), TEXT(rates));
    }
    node->layout = *input(node, 0);
    return PYLLM_OK;
}

pyllm_status claim_ssm_state(pyllm_tensor *node, struct memory_layout *memory) {
    int64_t floats = round_up(last_size(node), STATE_GROUP) * input(node, 2)->shape[0];
    return layout_add_state(memory, node->device, floats, &node->state_offset);
}

pyllm_status infer_linear_attention(pyllm_tensor *node) {
    const pyllm_layout *queries = input(node, 0), *keys = input(node, 1), *values = input(node, 2);
    const pyllm_layout *decay = input(node, 3);
    EXPECT(is_per_head(queries) && is_per_head(keys) && queries->shape[0] == keys->shape[0] &&
               queries->shape[1] == keys->shape[1],
           "queries and keys must be the same F32 [tokens, heads, size], not %s and %s", TEXT(queries), TEXT(keys));
    EXPECT(is_per_head(values) && values->shape[0] % keys->shape[0] == 0, "values of %s do not fit keys of %s",
           TEXT(values), TEXT(keys));
    EXPECT(is_per_head(decay) && decay->shape[0] == values->shape[0] &&
               (decay->shape[1] == 1 || decay->shape[1] == keys->shape[1]),
           "the decay must be F32 [tokens, heads, key size or 1], not %s", TEXT(decay));
    if (node->inputs[4])
        EXPECT(is_floats(input(node, 4), PYLLM_ROWS_TOKENS, 1) && input(node, 4)->shape[0] == values->shape[0],
               "the rate must be F32 [tokens, heads], not %s", TEXT(input(node, 4)));
    node->layout = *values;
    return PYLLM_OK;
}

pyllm_status claim_linear_state(pyllm_tensor *node, struct memory_layout *memory) {
    int64_t columns = row_vectors(node) * round_up(last_size(node), STATE_GROUP);
    return layout_add_state(memory, node->device, columns * last_size(node->inputs[1]), &node->state_offset);
}
