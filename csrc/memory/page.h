/* The layout of a page: the keys and values of PAGE_TOKENS consecutive positions, for every layer of its pool.
 *
 * Each head has a sheet of keys, and then one of values. A latent layer has only keys, whose first elements are also
 * its values. A sheet is [PAGE_TOKENS, cells], except that keys on the CPU are [groups, cells, KEY_GROUP], so that both
 * products of attention get one output per vector lane. Tensor cores take keys in rows too.
 *
 * A cell is a float, or a byte of the codes of a GGUF block. The blocks' scales follow, as [blocks, PAGE_TOKENS]. */
#pragma once

#include "quant/format.h"

enum { PAGE_TOKENS = 64, KEY_GROUP = 16, ROW_ALIGNMENT = 16, CACHE_BLOCK = 32 };

/* A cache saturates: one large value must not turn every later token into NaN. Any code times its scale is a half. */
#define LARGEST_CACHED(type) (is_quantized(type) ? 64000.0f : 65504.0f)

/* The room that one position takes, counted for every type, since a graph does not know that of its cache. */
struct extent {
    struct {
        int64_t floats, blocks;
    } keys, values;
};

struct cache_layer {
    int64_t heads, key_size, value_size;
    int32_t window, block; /* as in pyllm_memory_options */
    bool is_latent;
    bool is_in_source; /* of the sequence, which another graph wrote */
    int device, pool;
    struct extent before; /* in the device's part of a page */
};

struct sheet {
    pyllm_type type;
    int size, width; /* of a vector in elements, without its padding and with it */
    bool is_transposed;
    int64_t offset; /* in bytes, as all of them below */
};

INLINE int cell_bytes(pyllm_type type) { return type == PYLLM_F32 ? 4 : type == PYLLM_F16 ? 2 : 1; }
INLINE int block_cells(pyllm_type type) { return type == PYLLM_Q4_0 ? CACHE_BLOCK / 2 : CACHE_BLOCK; }

INLINE int64_t stored_bytes(pyllm_type type, int64_t floats, int64_t blocks) {
    return is_quantized(type) ? blocks * (block_cells(type) + 2) : floats * cell_bytes(type);
}

INLINE int64_t extent_bytes(struct extent extent, pyllm_cache_type type) {
    return PAGE_TOKENS * (stored_bytes(type.keys, extent.keys.floats, extent.keys.blocks) +
                          stored_bytes(type.values, extent.values.floats, extent.values.blocks));
}

INLINE bool has_transposed_keys(const struct cache_layer *layer) { return !layer->is_latent && !layer->device; }

INLINE int padded_size(pyllm_type type, int size, bool is_transposed) {
    return is_quantized(type) ? round_up(size, CACHE_BLOCK) : is_transposed ? size : round_up(size, ROW_ALIGNMENT);
}

/* All that lies before a head's keys, or with `with_keys`, before its values. */
INLINE struct extent extent_before(const struct cache_layer *layer, int64_t head, bool with_keys) {
    struct extent extent = layer->before;
    extent.keys.floats += (head + with_keys) * padded_size(PYLLM_F32, layer->key_size, has_transposed_keys(layer));
    extent.keys.blocks += (head + with_keys) * divide_up(layer->key_size, CACHE_BLOCK);
    extent.values.floats += !layer->is_latent * head * padded_size(PYLLM_F32, layer->value_size, false);
    extent.values.blocks += !layer->is_latent * head * divide_up(layer->value_size, CACHE_BLOCK);
    return extent;
}

INLINE struct extent layer_end(const struct cache_layer *layer) { return extent_before(layer, layer->heads, false); }

/* For a latent layer, both are the same sheet. */
INLINE struct sheet sheet_of(const struct cache_layer *layer, pyllm_cache_type type, int64_t head, bool is_value) {
    is_value &= !layer->is_latent;
    pyllm_type own = is_value ? type.values : type.keys;
    int size = is_value ? layer->value_size : layer->key_size;
    bool is_transposed = !is_value && has_transposed_keys(layer);
    return (struct sheet){own, size, padded_size(own, size, is_transposed), is_transposed,
                          extent_bytes(extent_before(layer, head, is_value), type)};
}

INLINE int cell_count(struct sheet sheet) { return sheet.type == PYLLM_Q4_0 ? sheet.width / 2 : sheet.width; }
INLINE int cell_interval(struct sheet sheet) { return (sheet.is_transposed ? KEY_GROUP : 1) * cell_bytes(sheet.type); }

/* The first cell of a position. */
INLINE int64_t slot_offset(struct sheet sheet, int slot) {
    int lane = sheet.is_transposed ? slot % KEY_GROUP : 0;
    return sheet.offset + ((int64_t)(slot - lane) * cell_count(sheet) + lane) * cell_bytes(sheet.type);
}

INLINE int64_t scale_offset(struct sheet sheet, int block, int slot) {
    return slot_offset(sheet, PAGE_TOKENS) + 2 * ((int64_t)block * PAGE_TOKENS + slot);
}

struct range {
    int32_t first, end;
};

/* What a query at `position` sees of a sequence of `length` tokens, of which the layer has none before `floor`. */
INLINE struct range visible_from(const struct cache_layer *layer, int64_t position, int64_t floor, int64_t length) {
    int64_t window = layer->window ? layer->window : INT32_MAX;
    int64_t end = smaller(round_up(position + 1, layer->block), length);
    return (struct range){(int32_t)larger(floor, position + 1 - window), (int32_t)smaller(end, position + window)};
}
