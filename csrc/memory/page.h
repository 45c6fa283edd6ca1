/* The layout of a page: the keys and values of PAGE_TOKENS consecutive positions, for every layer and head.
 *
 * Both products of attention get one output per vector lane from it. Keys are [groups, key_size, KEY_GROUP], with
 * positions innermost. Values are [PAGE_TOKENS, value_stride], with rows padded to whole vectors. */
#pragma once

#include "base/common.h"

enum { PAGE_TOKENS = 64, KEY_GROUP = 16, VALUE_ALIGNMENT = 16 };

/* Offsets and sizes count elements. */
struct cache_layer {
    int64_t heads, key_size, value_size;
    int64_t offset;
};

INLINE int64_t value_stride(const struct cache_layer *layer) { return round_up(layer->value_size, VALUE_ALIGNMENT); }

INLINE int64_t head_offset(const struct cache_layer *layer, int64_t head) {
    return layer->offset + head * PAGE_TOKENS * (layer->key_size + value_stride(layer));
}

/* The first element of a key. The others follow at intervals of KEY_GROUP. */
INLINE int64_t key_offset(const struct cache_layer *layer, int64_t head, int slot) {
    return head_offset(layer, head) + slot / KEY_GROUP * KEY_GROUP * layer->key_size + slot % KEY_GROUP;
}

INLINE int64_t value_offset(const struct cache_layer *layer, int64_t head, int slot) {
    return head_offset(layer, head) + PAGE_TOKENS * layer->key_size + slot * value_stride(layer);
}

INLINE int64_t layer_end(const struct cache_layer *layer) { return head_offset(layer, layer->heads); }
