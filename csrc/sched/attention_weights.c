/* No kernel ever holds attention's weights, so for a callback that asks, the host computes them from the cache. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "memory/mirror.h"
#include "memory/sheet.h"
#include "sched/plan.h"

enum { QUERIES, SINKS = 2, BIAS }; /* among the op's inputs */

struct weighing {
    const struct watch *watch;
    const struct step *step;
    const struct cache_layer *layer;
    int64_t heads, width;
    float *weights;
    float *keys; /* [key size, PAGE_TOKENS]: those of one head of one page */
    struct mirror mirror;
};

static struct range overlap(struct range range, int32_t origin) {
    return (struct range){larger(range.first, origin), smaller(range.end, (int64_t)origin + PAGE_TOKENS)};
}

static const float *head_of(const pyllm_tensor *input, int64_t row, int64_t head) {
    return (const float *)tensor_row(input, row, NULL) + head * input->strides[0];
}

static void read_keys(struct weighing *weighing, int64_t key_head, struct range positions) {
    struct sheet sheet = sheet_of(weighing->layer, weighing->step->cache_type, key_head, false);
    const char *page = weighing->mirror.parts[weighing->layer->device];
    float block[CACHE_BLOCK];
    for (int32_t position = positions.first; position < positions.end; position++) {
        for (int i = 0, slot = position % PAGE_TOKENS; i < sheet.size; i++) {
            if (i % CACHE_BLOCK == 0)
                read_block(sheet, page, slot, i / CACHE_BLOCK, block);
            weighing->keys[i * PAGE_TOKENS + slot] = block[i % CACHE_BLOCK];
        }
    }
}

static void score(const struct weighing *weighing, int64_t row, int64_t head, struct range positions) {
    const pyllm_tensor *queries = weighing->watch->inputs_on_host[QUERIES];
    const pyllm_tensor *bias = weighing->watch->inputs_on_host[BIAS];
    const pyllm_score_options *options = &weighing->watch->node.tensor->options.scores;
    const float *query = head_of(queries, row, head);
    float sums[PAGE_TOKENS] = {0};
    for (int64_t i = 0; i < weighing->layer->key_size; i++)
        for (int slot = 0; slot < PAGE_TOKENS; slot++)
            sums[slot] += query[i * queries->strides[1]] * weighing->keys[i * PAGE_TOKENS + slot];
    for (int32_t position = positions.first; position < positions.end; position++) {
        float value = sums[position % PAGE_TOKENS] * options->scale;
        if (options->softcap)
            value = options->softcap * tanhf(value / options->softcap);
        if (bias)
            value += distance_bias(head_of(bias, 0, head), bias->strides[1], last_size(bias),
                                   position - weighing->step->positions[row]);
        weighing->weights[(row * weighing->heads + head) * weighing->width + position] = value;
    }
}

static pyllm_status score_sequence(struct weighing *weighing, const struct step_sequence *sequence) {
    const struct cache_layer *layer = weighing->layer;
    const pyllm_sequence *memory = layer->is_in_source ? sequence->memory->source : sequence->memory;
    int64_t end_row = sequence->first_row + sequence->token_count, group = weighing->heads / layer->heads;
    struct range all = {visible_range(weighing->step, layer, sequence->first_row).first,
                        visible_range(weighing->step, layer, end_row - 1).end};
    for (int number = all.first / PAGE_TOKENS; number < page_end(all.end); number++) {
        TRY(mirror_open(&weighing->mirror, memory->cache, memory->tables[layer->pool].pages[number], true));
        for (int64_t head = 0; head < weighing->heads; head++) {
            if (head % group == 0)
                read_keys(weighing, head / group, overlap(all, number * PAGE_TOKENS));
            for (int64_t row = sequence->first_row; row < end_row; row++) {
                struct range seen = overlap(visible_range(weighing->step, layer, row), number * PAGE_TOKENS);
                if (seen.first < seen.end)
                    score(weighing, row, head, seen);
            }
        }
    }
    return PYLLM_OK;
}

static void normalize(const struct weighing *weighing, int64_t row, int64_t head) {
    const pyllm_tensor *sinks = weighing->watch->inputs_on_host[SINKS];
    struct range visible = visible_range(weighing->step, weighing->layer, row);
    float *scores = weighing->weights + (row * weighing->heads + head) * weighing->width;
    float sink = sinks ? *head_of(sinks, 0, head) : -INFINITY, peak = sink;
    for (int32_t position = visible.first; position < visible.end; position++)
        peak = scores[position] > peak ? scores[position] : peak;
    double total = expf(sink - peak);
    for (int32_t position = visible.first; position < visible.end; position++)
        total += scores[position] = expf(scores[position] - peak);
    for (int32_t position = visible.first; position < visible.end; position++)
        scores[position] /= total;
}

static pyllm_status weigh(struct weighing *weighing, int64_t rows) {
    memset(weighing->weights, 0, rows * weighing->heads * weighing->width * sizeof(float));
    for (int32_t index = 0; index < weighing->step->sequence_count; index++)
        TRY(score_sequence(weighing, &weighing->step->sequences[index]));
    for (int64_t index = 0; index < rows * weighing->heads; index++)
        normalize(weighing, index / weighing->heads, index % weighing->heads);
    return PYLLM_OK;
}

pyllm_status pyllm_attention_weights(const pyllm_node *node, float *weights, int32_t *width) {
    REQUIRE(node->data && node->tensor->op == PYLLM_OP_ATTENTION, "%s is not attention that is being shown",
            node->name);
    const struct watch *watch = (const struct watch *)node;
    const struct step *step = &watch->plan->step;
    const struct cache_layer *layer = &node->tensor->cache_layer;
    int64_t rows = step->row_counts[PYLLM_ROWS_TOKENS];
    *width = 0;
    for (int64_t row = 0; row < rows; row++)
        *width = larger(*width, visible_range(step, layer, row).end);
    if (!weights)
        return PYLLM_OK;
    struct weighing weighing = {watch, step, layer, row_vectors(node->tensor), *width, .weights = weights};
    weighing.keys = calloc(layer->key_size * PAGE_TOKENS, sizeof(float));
    pyllm_status status = weighing.keys ? weigh(&weighing, rows) : FAIL_NO_MEMORY("attention's weights");
    mirror_free(&weighing.mirror);
    free(weighing.keys);
    return status;
}
