#include "memory/layout.h"

#include <string.h>

#include "base/status.h"

/* Far more than any model has, and small enough that sizes in bytes cannot overflow. */
#define MAX_ELEMENTS (INT64_C(1) << 36)

static int32_t positions_kept(const struct cache_layer *layer) {
    if (layer->block == PYLLM_WHOLE_SEQUENCE)
        return 0; /* there is no later step */
    return layer->window ? layer->window - 1 : INT32_MAX;
}

pyllm_status layout_add_layer(struct memory_layout *layout, struct cache_layer *layer) {
    int pool = 0;
    while (pool < layout->pool_count && layout->pools[pool].kept != positions_kept(layer))
        pool++;
    if (pool == MAX_POOLS)
        return FAIL(PYLLM_UNSUPPORTED, "attention: the layers can have at most %d different windows", MAX_POOLS);
    layer->pool = pool;
    layer->before = layout->pools[pool].parts[layer->device];
    struct extent end = layer_end(layer);
    REQUIRE(PAGE_TOKENS * CACHE_BLOCK * (end.keys.blocks + end.values.blocks) <= MAX_ELEMENTS,
            "attention: the keys and values are too large");
    layout->pools[pool].kept = positions_kept(layer);
    layout->pools[pool].parts[layer->device] = end;
    layout->has_latents |= layer->is_latent;
    layout->pool_count = larger(layout->pool_count, pool + 1);
    layout_add_block(layout, layer->block);
    return PYLLM_OK;
}

pyllm_status layout_add_state(struct memory_layout *layout, int device, int64_t floats, int64_t *offset) {
    int64_t *used = &layout->state_floats[device];
    REQUIRE(floats <= MAX_ELEMENTS - *used, "the recurrent state is too large");
    *offset = *used;
    *used += round_up(floats, CACHE_LINE / sizeof(float));
    return PYLLM_OK;
}

void layout_add_block(struct memory_layout *layout, int32_t block) {
    if (block > 1)
        layout->block = layout->block == 1 || layout->block == block ? block : PYLLM_WHOLE_SEQUENCE;
}

static bool pools_agree(const struct pool_layout *a, const struct pool_layout *b) {
    return a->kept == b->kept && !memcmp(a->parts, b->parts, sizeof a->parts);
}

bool layouts_agree(const struct memory_layout *a, const struct memory_layout *b) {
    bool agree = a->pool_count == b->pool_count && a->block == b->block;
    for (int pool = 0; agree && pool < a->pool_count; pool++)
        agree = pools_agree(&a->pools[pool], &b->pools[pool]);
    return agree && !memcmp(a->state_floats, b->state_floats, sizeof a->state_floats);
}

size_t part_bytes(const struct memory_layout *layout, pyllm_cache_type type, int pool, int device) {
    if (pool == STATE_POOL)
        return layout->state_floats[device] * sizeof(float);
    return extent_bytes(layout->pools[pool].parts[device], type);
}
