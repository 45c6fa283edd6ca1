/* Plans a graph, and puts a few sequences through steps, forks, rewinds, shifts and storage. */
#include <stdlib.h>
#include <string.h>

#include "trial.h"

enum { SEQUENCES = 3, MOST_OUTPUTS = 3, MOST_ROWS = 3, MOST_TOKENS = 80, MOST_ACTIONS = 8 };
enum { MOST_BYTES = 4 << 20, MOST_WORK = 1 << 18 };

struct scene {
    struct trial *trial;
    pyllm_plan_options options;
    pyllm_plan *plan;
    pyllm_cache_type type;
    pyllm_cache *cache, *source_cache;
    pyllm_sequence *sequences[SEQUENCES], *source;
    int32_t affordable;      /* tokens for a sequence in a step, so that a trial stays quick */
    int32_t vocabulary_size; /* if it samples */
    uint8_t watched;         /* a bit for each of the nodes that are asked about, in turn */
    bool cancels;
};

static bool on_eval(void *user, pyllm_eval_phase phase, pyllm_node *node) {
    struct scene *scene = user;
    if (phase == PYLLM_EVAL_ASK)
        return (scene->watched = scene->watched >> 1 | scene->watched << 7) & 1;
    int32_t width;
    if (pyllm_attention_weights(node, NULL, &width) == PYLLM_OK) {
        float *weights = malloc(node->rows * pyllm_tensor_layout(node->tensor)->shape[0] * width * sizeof *weights);
        expect(pyllm_attention_weights(node, weights, &width) == PYLLM_OK, "attention shows its weights");
        free(weights);
    }
    return !scene->cancels;
}

static int64_t rows_of(const pyllm_layout *layout, int tokens, int outputs) {
    return layout->rows == PYLLM_ROWS_TOKENS ? tokens : layout->rows == PYLLM_ROWS_OUTPUTS ? outputs : 1;
}

static const void **any_inputs(struct trial *trial, int tokens, int outputs) {
    const void **inputs = allocate(trial, MOST_TENSORS * sizeof *inputs), **next = inputs;
    const pyllm_tensor *tensor;
    for (int index = 0; (tensor = pyllm_graph_tensor(trial->graph, index)); index++) {
        const pyllm_layout *layout = pyllm_tensor_layout(tensor);
        if (pyllm_tensor_op(tensor) == PYLLM_OP_INPUT)
            *next++ = random_values(trial, layout->type, rows_of(layout, tokens, outputs) * elements_of(layout));
    }
    return inputs;
}

static void step(struct scene *scene) {
    struct trial *trial = scene->trial;
    struct choices *choices = &trial->choices;
    pyllm_sequence *sequences[SEQUENCES];
    int32_t counts[SEQUENCES], lengths[SEQUENCES], rows[MOST_ROWS], marks[2], tokens = 0;
    pyllm_sampling *samplings[MOST_ROWS];
    pyllm_batch batch = {1 + below(choices, SEQUENCES),
                         sequences,
                         counts,
                         below(choices, MOST_ROWS + 1),
                         rows,
                         .samplings = samplings,
                         .mark_count = flip(choices) ? 0 : COUNT(marks),
                         .marks = marks};
    for (int index = 0; index < batch.sequence_count; index++) {
        sequences[index] = scene->sequences[rarely(choices) ? 0 : index];
        lengths[index] = pyllm_sequence_length(sequences[index]);
        int count = index ? ONE_OF(choices, int, 1, 1, 4, 7) : ONE_OF(choices, int, 1, 1, 2, 4, 9, 16, 63, 64);
        counts[index] = usually(choices, smaller(count, scene->affordable));
        tokens = smaller(tokens + larger(counts[index], 0), MOST_TOKENS);
    }
    for (int index = 0; index < batch.output_row_count; index++) {
        rows[index] = any_index(choices, larger(tokens, 1));
        samplings[index] = scene->vocabulary_size ? any_sampling(trial, scene->vocabulary_size) : NULL;
    }
    marks[0] = usually(choices, 0);
    marks[1] = usually(choices, tokens / 2);
    batch.mark_count = smaller(batch.mark_count, tokens);

    void *outputs[MOST_OUTPUTS];
    size_t bytes[MOST_OUTPUTS];
    for (int index = 0; index < scene->options.output_count; index++) {
        const pyllm_layout *layout = pyllm_tensor_layout(scene->options.outputs[index]);
        bytes[index] = rows_of(layout, tokens, batch.output_row_count) * elements_of(layout) * sizeof(float);
        outputs[index] = allocate(trial, bytes[index]);
    }
    batch.outputs = outputs;
    batch.inputs = any_inputs(trial, tokens, batch.output_row_count);
    scene->cancels = rarely(choices);

    /* Stages decide which of two failures comes first. */
    bool has_run = succeeds(trial, pyllm_plan_run(scene->plan, &batch, NULL) ? PYLLM_CANCELLED : PYLLM_OK);
    for (int index = 0; index < batch.sequence_count; index++)
        expect(pyllm_sequence_length(sequences[index]) == lengths[index] + (has_run ? counts[index] : 0),
               "a step adds all its tokens or none");
    for (int index = 0; has_run && index < scene->options.output_count; index++)
        digest(trial, outputs[index], bytes[index]);
    for (int index = 0; has_run && scene->vocabulary_size && index < batch.output_row_count; index++)
        digest_sampling(trial, samplings[index]);
}

struct stored {
    uint8_t *data;
    size_t size, position;
};

static bool write_stored(void *user, void *data, size_t bytes) {
    struct stored *stored = user;
    stored->data = realloc(stored->data, stored->size + bytes + 1);
    memcpy(stored->data + stored->size, data, bytes);
    stored->size += bytes;
    return true;
}

static bool read_stored(void *user, void *data, size_t bytes) {
    struct stored *stored = user;
    if (bytes > stored->size - stored->position)
        return false;
    if (bytes)
        memcpy(data, stored->data + stored->position, bytes);
    stored->position += bytes;
    return true;
}

static void store(struct scene *scene, pyllm_sequence *from, pyllm_sequence *to) {
    struct trial *trial = scene->trial;
    struct stored stored = {0};
    int32_t length = pyllm_sequence_length(from);
    if (succeeds(trial, pyllm_sequence_save(from, trial->graph, write_stored, &stored))) {
        if (stored.size && flip(&trial->choices))
            stored.data[below(&trial->choices, smaller(stored.size, 32))] ^= below(&trial->choices, 256);
        pyllm_sequence_rewind(to, 0);
        length = usually(&trial->choices, length);
        bool is_restored = succeeds(trial, pyllm_sequence_restore(to, trial->graph, length, read_stored, &stored));
        expect(pyllm_sequence_length(to) == (is_restored ? length : 0), "a sequence is restored whole or not at all");
    }
    free(stored.data);
}

static void act(struct scene *scene) {
    struct trial *trial = scene->trial;
    struct choices *choices = &trial->choices;
    pyllm_sequence *first = scene->sequences[flip(choices)], *fork;
    pyllm_sequence *second = scene->sequences[below(choices, SEQUENCES)];
    int32_t position = any_index(choices, smaller(pyllm_sequence_length(first), 255) + 1);
    switch (below(choices, 10)) {
    case 5:
        if (succeeds(trial, pyllm_sequence_fork(first, position, &fork))) {
            succeeds(trial, pyllm_sequence_swap(fork, second));
            pyllm_sequence_free(fork);
        }
        break;
    case 6: succeeds(trial, pyllm_sequence_rewind(first, position)); break;
    case 7:
        succeeds(trial, pyllm_sequence_shift(first, trial->graph, position / 2, usually(choices, position / 2)));
        break;
    case 8: store(scene, first, second); break;
    case 9:
        pyllm_cache_trim(scene->cache);
        succeeds(trial, pyllm_sequence_attach(first, flip(choices) ? second : scene->source));
        break;
    default: step(scene);
    }
    expect(pyllm_sequences_bytes(scene->sequences, SEQUENCES) <= pyllm_cache_used_bytes(scene->cache),
           "the cache counts what its sequences hold");
}

static void read_source(struct scene *scene) {
    struct trial *trial = scene->trial;
    int32_t tokens = ONE_OF(&trial->choices, int, 1, 5, 65);
    const void *input = random_values(trial, PYLLM_F32, tokens * SOURCE_SIZE);
    pyllm_plan *plan;
    expect(
        !pyllm_plan_create(trial->source_graph, trial->backend, &(pyllm_plan_options){.max_tokens = tokens}, &plan) &&
            !pyllm_cache_create(trial->source_graph, NULL, scene->type, SIZE_MAX, &scene->source_cache) &&
            !pyllm_sequence_create(scene->source_cache, &scene->source) &&
            !pyllm_plan_run(plan, &(pyllm_batch){1, &scene->source, &tokens, .inputs = &input}, NULL),
        "a source is read");
    pyllm_plan_free(plan);
}

static void run_sequences(struct scene *scene) {
    read_source(scene);
    for (int index = 0; index < SEQUENCES; index++) {
        expect(!pyllm_sequence_create(scene->cache, &scene->sequences[index]), "a sequence is made");
        if (!rarely(&scene->trial->choices))
            succeeds(scene->trial, pyllm_sequence_attach(scene->sequences[index], scene->source));
    }
    step(scene);
    for (int count = below(&scene->trial->choices, MOST_ACTIONS); count > 0; count--)
        act(scene);
    for (int index = 0; index < SEQUENCES; index++)
        pyllm_sequence_free(scene->sequences[index]);
    expect(pyllm_cache_used_bytes(scene->cache) == 0, "every page comes back");
    pyllm_sequence_free(scene->source);
    pyllm_cache_free(scene->source_cache);
}

/* Asks all that can be asked of a graph without running it. Returns whether it is small enough to run. */
static bool measure(struct scene *scene) {
    struct trial *trial = scene->trial;
    struct choices *choices = &trial->choices;
    size_t bytes[PYLLM_MAX_DEVICES];
    pyllm_plan_options options = scene->options;
    options.max_tokens = usually(choices, MOST_TOKENS);
    options.unfused = false;
    succeeds(trial, pyllm_plan_measure(trial->graph, &options, bytes));
    succeeds(trial, pyllm_graph_check_shift(trial->graph));
    pyllm_step_size size = {any_index(choices, 4), any_index(choices, 200), any_index(choices, 4), 1, scene->type};
    pyllm_graph_cost(trial->graph, &size);
    pyllm_graph_cache_bytes(trial->graph, scene->type, size.length, usually(choices, PYLLM_CPU));

    pyllm_cost cost = pyllm_graph_cost(trial->graph, &(pyllm_step_size){1, MOST_TOKENS, 1, 1, scene->type});
    double work = 1;
    for (int type = 0; type < COUNT(cost.operations); type++)
        work += cost.operations[type];
    const pyllm_tensor *tensor;
    for (int index = 0; (tensor = pyllm_graph_tensor(trial->graph, index)); index++) {
        work += elements_of(pyllm_tensor_layout(tensor));
        if (pyllm_tensor_op(tensor) == PYLLM_OP_SAMPLE)
            scene->vocabulary_size = pyllm_tensor_layout(pyllm_tensor_input(tensor, 0))->shape[0];
        if (pyllm_tensor_op(tensor) != PYLLM_OP_WEIGHT && elements_of(pyllm_tensor_layout(tensor)) > MOST_ELEMENTS)
            return false;
    }
    return (scene->affordable = MOST_WORK / work) > 0;
}

static pyllm_type any_cache_type(struct choices *choices) {
    return usually(choices, ONE_OF(choices, pyllm_type, PYLLM_F32, PYLLM_F16, PYLLM_Q8_0, PYLLM_Q4_0));
}

void run_graph(struct trial *trial) {
    struct choices *choices = &trial->choices;
    pyllm_tensor *outputs[MOST_OUTPUTS] = {trial->tensors[trial->tensor_count - 1]};
    for (int index = 1; index < MOST_OUTPUTS; index++)
        outputs[index] = trial->tensors[below(choices, trial->tensor_count)];
    struct scene scene = {trial, .type.keys = any_cache_type(choices), .watched = flip(choices) * below(choices, 256)};
    scene.type.values = below(choices, 4) == 3 ? any_cache_type(choices) : scene.type.keys;
    scene.options = (pyllm_plan_options){MOST_TOKENS,           outputs,        1 + below(choices, MOST_OUTPUTS),
                                         .on_eval = on_eval,    .user = &scene, .unfused = trial->unfused,
                                         .timed = flip(choices)};
    scene.options.max_outputs = usually(choices, flip(choices) * MOST_ROWS);
    size_t room = below(choices, 8) == 7 ? below(choices, 256) << 10 : MOST_BYTES;
    if (measure(&scene) &&
        succeeds(trial, pyllm_plan_create(trial->graph, trial->backend, &scene.options, &scene.plan)) &&
        succeeds(trial, pyllm_cache_create(trial->graph, NULL, scene.type, room, &scene.cache)))
        run_sequences(&scene);
    pyllm_cache_free(scene.cache);
    pyllm_plan_free(scene.plan);
}
