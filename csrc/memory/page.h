/* The layout of a page: the keys and values of PAGE_TOKENS consecutive positions, for every layer of its pool.
 *
 * Both products of attention get one output per vector lane from it. Keys are [groups, key_size, KEY_GROUP], with
 * positions innermost. Values are [PAGE_TOKENS, value_stride], with rows padded to whole vectors. A latent layer has
 * only those rows: each holds a key, whose first elements are also its value. On a GPU, all keys lie
 * in padded rows, which is how tensor cores take them. */
#pragma once

#include "base/common.h"

enum { PAGE_TOKENS = 64, KEY_GROUP = 16, VALUE_ALIGNMENT = 16 };

/* Offsets and sizes count elements. */
struct cache_layer {
    int64_t heads, key_size, value_size;
    int32_t window, block; /* as in pyllm_memory_options */
    bool is_latent;
    bool is_in_source; /* of the sequence, which another graph wrote */
    int device, pool;
    int64_t offset; /* in the device's part of a page */
};

INLINE int64_t value_stride(const struct cache_layer *layer) {
    return round_up(layer->is_latent ? layer->key_size : layer->value_size, VALUE_ALIGNMENT);
}

INLINE int64_t key_stride(const struct cache_layer *layer) { return round_up(layer->key_size, VALUE_ALIGNMENT); }
INLINE bool has_key_rows(const struct cache_layer *layer) { return layer->is_latent || layer->device; }

INLINE int64_t separate_key_size(const struct cache_layer *layer) {
    return layer->is_latent ? 0 : has_key_rows(layer) ? key_stride(layer) : layer->key_size;
}

INLINE int64_t head_offset(const struct cache_layer *layer, int64_t head) {
    return layer->offset + head * PAGE_TOKENS * (separate_key_size(layer) + value_stride(layer));
}

INLINE int64_t value_offset(const struct cache_layer *layer, int64_t head, int slot) {
    return head_offset(layer, head) + PAGE_TOKENS * separate_key_size(layer) + slot * value_stride(layer);
}

/* The first element of a key. The others follow at intervals of key_interval(). */
INLINE int64_t key_offset(const struct cache_layer *layer, int64_t head, int slot) {
    if (has_key_rows(layer))
        return head_offset(layer, head) + slot * key_stride(layer);
    return head_offset(layer, head) + slot / KEY_GROUP * KEY_GROUP * layer->key_size + slot % KEY_GROUP;
}

INLINE int key_interval(const struct cache_layer *layer) { return has_key_rows(layer) ? 1 : KEY_GROUP; }

INLINE int64_t layer_end(const struct cache_layer *layer) { return head_offset(layer, layer->heads); }

struct range {
    int32_t first, end;
};

/* What a query at `position` sees of a sequence of `length` tokens. */
INLINE struct range visible_from(const struct cache_layer *layer, int64_t position, int64_t length) {
    int64_t window = layer->window ? layer->window : INT32_MAX;
    int64_t end = smaller(round_up(position + 1, layer->block), length);
    return (struct range){(int32_t)larger(0, position + 1 - window), (int32_t)smaller(end, position + window)};
}
