/* Rotary positions, the cache and attention. */
#include "quant/half.h"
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

/* An F16 cache saturates: one large value must not turn every later token into NaN. */
static void write_element(pyllm_type type, void *page, int64_t offset, float value) {
    if (type == PYLLM_F32)
        ((float *)page)[offset] = value;
    else
        ((uint16_t *)page)[offset] = half_from_float(fabsf(value) > HALF_MAX ? copysignf(HALF_MAX, value) : value);
}

static double read_element(pyllm_type type, const void *page, int64_t offset) {
    return type == PYLLM_F32 ? ((const float *)page)[offset] : half_to_float(((const uint16_t *)page)[offset]);
}

void ref_cache_write(const pyllm_tensor *node, struct row row) {
    const struct cache_layer *layer = &node->cache_layer;
    const float *keys = input_row(node, 0, row), *values = layer->is_latent ? NULL : input_row(node, 1, row);
    int32_t position = row.step->positions[row.index], slot = position % PAGE_TOKENS;
    char *page = page_at(row.step, layer, row.index, position);
    for (int64_t head = 0; head < layer->heads; head++) {
        for (int64_t i = 0; i < layer->key_size; i++)
            write_element(row.step->cache_type, page, key_offset(layer, head, slot) + i * key_interval(layer), *keys++);
        for (int64_t i = 0; values && i < layer->value_size; i++)
            write_element(row.step->cache_type, page, value_offset(layer, head, slot) + i, *values++);
    }
}

static int64_t key_head_of(const pyllm_tensor *node, int64_t head) {
    return head / (row_vectors(node) / node->cache_layer.heads);
}

static double bias_at(const pyllm_tensor *node, struct row row, int64_t head, int64_t distance) {
    int64_t size = last_size(node->inputs[3]), reach = size / 2, side = distance < 0 ? -1 : 1;
    const float *centre = (const float *)input_row(node, 3, row) + head * size + reach;
    if (side * distance <= reach)
        return centre[distance];
    double edge = centre[side * reach];
    return edge + (side * distance - reach) * (edge - centre[side * (reach - 1)]);
}

static double score(const pyllm_tensor *node, struct row row, int64_t head, int64_t position) {
    const struct cache_layer *layer = &node->cache_layer;
    const float *query = (const float *)input_row(node, 0, row) + head * layer->key_size;
    const char *page = page_at(row.step, layer, row.index, position);
    int64_t key = key_offset(layer, key_head_of(node, head), position % PAGE_TOKENS);
    double total = 0, softcap = node->options.scores.softcap;
    for (int64_t i = 0; i < layer->key_size; i++)
        total += query[i] * read_element(row.step->cache_type, page, key + i * key_interval(layer));
    total *= node->options.scores.scale;
    if (softcap)
        total = softcap * tanh(total / softcap);
    return node->inputs[3] ? total + bias_at(node, row, head, position - row.step->positions[row.index]) : total;
}

void ref_attention(const pyllm_tensor *node, struct row row) {
    const struct cache_layer *layer = &node->cache_layer;
    const float *sinks = node->inputs[2] ? input_row(node, 2, row) : NULL;
    float *result = result_row(node, row);
    double *sums = (double *)row.scratch;
    struct range visible = visible_range(row.step, layer, row.index);

    for (int64_t head = 0; head < row_vectors(node); head++, result += layer->value_size) {
        double peak = sinks ? sinks[head] : -INFINITY;
        for (int64_t position = visible.first; position < visible.end; position++)
            peak = fmax(peak, score(node, row, head, position));
        double total = sinks ? exp(sinks[head] - peak) : 0;
        memset(sums, 0, layer->value_size * sizeof *sums);
        for (int64_t position = visible.first; position < visible.end; position++) {
            double weight = exp(score(node, row, head, position) - peak);
            const char *page = page_at(row.step, layer, row.index, position);
            int64_t value = value_offset(layer, key_head_of(node, head), position % PAGE_TOKENS);
            for (int64_t i = 0; i < layer->value_size; i++)
                sums[i] += weight * read_element(row.step->cache_type, page, value + i);
            total += weight;
        }
        for (int64_t i = 0; i < layer->value_size; i++)
            result[i] = sums[i] / total;
    }
}
