/* Rotary positions, the cache and attention. */
#include <math.h>
#include <string.h>

#include "memory/sheet.h"
#include "ref/ref.h"

void ref_rope_table(const pyllm_tensor *node, struct row row) {
    const float *frequencies = input_row(node, 0, row);
    int64_t pairs = last_size(node);
    float *cosines = result_row(node, row), *sines = cosines + pairs;
    for (int64_t pair = 0; pair < pairs; pair++) {
        float angle = row.step->positions[row.index] * frequencies[pair]; /* a float, as models were trained with */
        cosines[pair] = cos(angle) * node->options.magnitude;
        sines[pair] = sin(angle) * node->options.magnitude;
    }
}

void ref_rope(const pyllm_tensor *node, struct row row) {
    int64_t size = last_size(node), pairs = last_size(node->inputs[1]);
    const float *x = input_row(node, 0, row), *cosines = input_row(node, 1, row), *sines = cosines + pairs;
    float *result = result_row(node, row);
    for (int64_t head = 0; head < row_vectors(node); head++, x += size, result += size) {
        for (int64_t pair = 0; pair < pairs; pair++) {
            int64_t a = node->options.interleaved ? 2 * pair : pair, b = a + (node->options.interleaved ? 1 : pairs);
            result[a] = (double)x[a] * cosines[pair] - (double)x[b] * sines[pair];
            result[b] = (double)x[a] * sines[pair] + (double)x[b] * cosines[pair];
        }
        for (int64_t i = 2 * pairs; i < size; i++)
            result[i] = x[i];
    }
}

void ref_cache_write(const pyllm_tensor *node, struct row row) {
    const struct cache_layer *layer = &node->cache_layer;
    int32_t position = row.step->positions[row.index];
    char *page = page_at(row.step, layer, row.index, position);
    for (int is_value = 0; is_value <= !layer->is_latent; is_value++) {
        for (int64_t head = 0; head < layer->heads; head++) {
            struct sheet sheet = sheet_of(layer, row.step->cache_type, head, is_value);
            const float *vector = (const float *)input_row(node, is_value, row) + head * sheet.size;
            for (int block = 0; block * CACHE_BLOCK < sheet.size; block++)
                write_block(sheet, page, position % PAGE_TOKENS, block, vector + block * CACHE_BLOCK);
        }
    }
}

/* Element `index` of a key or a value. They have to be asked for in order, since `block` keeps those to come. */
static double read_element(struct sheet sheet, const char *page, int64_t position, int64_t index,
                           float block[CACHE_BLOCK]) {
    if (index % CACHE_BLOCK == 0)
        read_block(sheet, page, position % PAGE_TOKENS, index / CACHE_BLOCK, block);
    return block[index % CACHE_BLOCK];
}

static int64_t key_head_of(const pyllm_tensor *node, int64_t head) {
    return head / (row_vectors(node) / node->cache_layer.heads);
}

static const pyllm_tensor *optional_input(const pyllm_tensor *node, int index) {
    return node->op == PYLLM_OP_ATTENTION ? node->inputs[index] : NULL;
}

static double score(const pyllm_tensor *node, struct row row, int64_t head, const float *query, int64_t position) {
    const struct cache_layer *layer = &node->cache_layer;
    const char *page = page_at(row.step, layer, row.index, position);
    struct sheet keys = sheet_of(layer, row.step->cache_type, key_head_of(node, head), false);
    float block[CACHE_BLOCK];
    double total = 0, softcap = node->options.scores.softcap;
    for (int64_t i = 0; i < layer->key_size; i++)
        total += query[i] * read_element(keys, page, position, i, block);
    total *= node->options.scores.scale;
    if (softcap)
        total = softcap * tanh(total / softcap);
    if (optional_input(node, 3))
        total += distance_bias((const float *)input_row(node, 3, row) + head * last_size(node->inputs[3]), 1,
                               last_size(node->inputs[3]), position - row.step->positions[row.index]);
    return total;
}

/* Leaves the result at the start of the scratch. */
static const double *attend(const pyllm_tensor *node, struct row row, int64_t head, const float *query) {
    const struct cache_layer *layer = &node->cache_layer;
    const float *sinks = optional_input(node, 2) ? input_row(node, 2, row) : NULL;
    struct range visible = visible_range(row.step, layer, row.index);
    double peak = sinks ? sinks[head] : -INFINITY;
    for (int64_t position = visible.first; position < visible.end; position++)
        peak = fmax(peak, score(node, row, head, query, position));

    double total = sinks ? exp(sinks[head] - peak) : 0,
           *sums = memset(row.scratch, 0, layer->value_size * sizeof *sums);
    for (int64_t position = visible.first; position < visible.end; position++) {
        double weight = exp(score(node, row, head, query, position) - peak);
        const char *page = page_at(row.step, layer, row.index, position);
        struct sheet values = sheet_of(layer, row.step->cache_type, key_head_of(node, head), true);
        float block[CACHE_BLOCK];
        for (int64_t i = 0; i < layer->value_size; i++)
            sums[i] += weight * read_element(values, page, position, i, block);
        total += weight;
    }
    for (int64_t i = 0; i < layer->value_size; i++)
        sums[i] /= total;
    return sums;
}

void ref_attention(const pyllm_tensor *node, struct row row) {
    const float *query = input_row(node, 0, row);
    float *result = result_row(node, row);
    for (int64_t head = 0; head < row_vectors(node); head++, query += node->cache_layer.key_size) {
        const double *values = attend(node, row, head, query);
        for (int64_t i = 0; i < last_size(node); i++)
            *result++ = values[i];
    }
}

/* The same sums in another order: each query goes to the latent space, and its result comes back. */
void ref_expanded_attention(const pyllm_tensor *node, struct row row) {
    const pyllm_weight *to_keys = node->inputs[2]->weight, *to_values = node->inputs[3]->weight;
    int64_t rank = node->cache_layer.value_size, size = node->cache_layer.key_size;
    const float *query = input_row(node, 0, row);
    float *result = result_row(node, row), *moved = (float *)row.scratch + 2 * rank, *weights = moved + size;
    for (int64_t head = 0; head < row_vectors(node); head++, query += last_size(node->inputs[0])) {
        for (int64_t output = 0; output < rank; output++) {
            double total = 0;
            weight_decode_row(to_keys, head, output, weights);
            for (int64_t i = 0; i < to_keys->columns; i++)
                total += (double)weights[i] * query[i];
            moved[output] = total;
        }
        memcpy(moved + rank, query + to_keys->columns, (size - rank) * sizeof *moved);
        const double *latent = attend(node, row, head, moved);
        for (int64_t output = 0; output < to_values->rows; output++) {
            double total = 0;
            weight_decode_row(to_values, head, output, weights);
            for (int64_t i = 0; i < rank; i++)
                total += weights[i] * latent[i];
            *result++ = total;
        }
    }
}
