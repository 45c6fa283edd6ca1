/* What happens to keys before attention: rotation, and the write into the cache. */
#include "cpu/kernels/sheets.h"

/* Once a token, for all layers and heads. */
void ISA(rope_table)(const pyllm_tensor *node, struct row row) {
    const float *frequencies = input_row(node, 0, row);
    float *table = result_row(node, row), position = row.step->positions[row.index];
    int pairs = last_size(node);
    for (int pair = 0; pair < pairs; pair++) {
        table[pair] = cosf(position * frequencies[pair]) * node->options.magnitude;
        table[pairs + pair] = sinf(position * frequencies[pair]) * node->options.magnitude;
    }
}

static void rotate_neighbours(const float *x, const float *table, int pairs, int heads, int size, float *result) {
    EACH_VECTOR(i, lanes, 2 * pairs) {
        reals cosines = load_first(table + i / 2, lanes / 2), sines = load_first(table + pairs + i / 2, lanes / 2);
        cosines = shuffle(cosines, cosines, lane_numbers() >> 1);
        sines = shuffle(sines, sines, lane_numbers() >> 1);
        sines = choose((lane_numbers() & 1) == 0, -sines, sines);
        for (int at = i; at < heads * size; at += size) {
            reals own = load_lanes(x + at, lanes), partner = swap_lanes(own, 1);
            store_lanes(result + at, multiply_add(own, cosines, partner * sines), lanes);
        }
    }
}

static void rotate_halves(const float *x, const float *table, int pairs, int heads, int size, float *result) {
    EACH_VECTOR(i, lanes, pairs) {
        reals cosines = load_lanes(table + i, lanes), sines = load_lanes(table + pairs + i, lanes);
        for (int at = i; at < heads * size; at += size) {
            reals a = load_lanes(x + at, lanes), b = load_lanes(x + at + pairs, lanes);
            store_lanes(result + at, multiply_add(a, cosines, b * -sines), lanes);
            store_lanes(result + at + pairs, multiply_add(b, cosines, a * sines), lanes);
        }
    }
}

void ISA(rope)(const pyllm_tensor *node, struct row row) {
    const float *x = input_row(node, 0, row), *table = input_row(node, 1, row);
    float *result = result_row(node, row);
    int size = last_size(node), pairs = last_size(node->inputs[1]);
    if (2 * pairs < size)
        memcpy(result, x, row_bytes(node));
    (node->options.interleaved ? rotate_neighbours : rotate_halves)(x, table, pairs, row_vectors(node), size, result);
}

void ISA(cache_write)(const pyllm_tensor *node, struct row row) {
    const struct cache_layer *layer = &node->cache_layer;
    int32_t position = row.step->positions[row.index];
    char *page = page_at(row.step, layer, row.index, position);
    int64_t head_bytes =
        sheet_of(layer, row.step->cache_type, 1, false).offset - sheet_of(layer, row.step->cache_type, 0, false).offset;
    for (int is_value = 0; is_value <= !layer->is_latent; is_value++) {
        struct sheet sheet = sheet_of(layer, row.step->cache_type, 0, is_value);
        const float *vectors = input_row(node, is_value, row);
        for (int head = 0; head < layer->heads; head++, sheet.offset += head_bytes)
            write_vector(sheet, page, position % PAGE_TOKENS, vectors + head * sheet.size);
    }
}
