/* Runs each input twice. Fusion and threads must change no status and no bit. */
#include "trial.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void expect(bool condition, const char *promise) {
    if (condition)
        return;
    fprintf(stderr, "It does not hold that %s. The last error was: %s\n", promise, pyllm_last_error());
    abort();
}

void *allocate(struct trial *trial, size_t bytes) {
    expect(trial->block_count < MOST_BLOCKS, "a trial has room for its blocks");
    return trial->blocks[trial->block_count++] = calloc(bytes, 1);
}

void *random_values(struct trial *trial, pyllm_type type, int64_t count) {
    struct choices *choices = &trial->choices;
    union {
        float real;
        int32_t integer;
    } *values = allocate(trial, count * sizeof *values);
    for (int64_t index = 0; index < count; index++) {
        if (type == PYLLM_I32)
            values[index].integer = draw(&choices->random) % 2;
        else
            values[index].real = draw(&choices->random) * 0x1p-31f - 1;
    }
    if (count && type == PYLLM_I32)
        values[draw(&choices->random) % count].integer = usually(choices, 0);
    else if (count)
        values[draw(&choices->random) % count].real = usually_real(choices, 0);
    return values;
}

void digest(struct trial *trial, const void *data, size_t bytes) {
    for (size_t index = 0; index < bytes; index++)
        trial->digest = (trial->digest ^ ((const uint8_t *)data)[index]) * 1099511628211u;
}

bool succeeds(struct trial *trial, pyllm_status status) {
    expect(status == PYLLM_OK || *pyllm_last_error(), "a failure has a cause");
    digest(trial, &status, sizeof status);
    return status == PYLLM_OK;
}

static pyllm_backend *any_backend(struct choices *choices, int threads) {
    int count = 0;
    while (pyllm_instruction_set(count))
        count++;
    const char *name = pyllm_instruction_set(below(choices, count + 1));
    pyllm_backend *backend;
    pyllm_status status =
        name ? pyllm_cpu_backend_create(name, threads, &backend) : pyllm_reference_backend_create(&backend);
    expect(status == PYLLM_OK, "a backend starts");
    return backend;
}

static uint64_t run_trial(const uint8_t *data, size_t size, bool unfused, int threads) {
    struct trial trial = {.choices = {data, data + size, 1}, .unfused = unfused};
    trial.backend = any_backend(&trial.choices, threads);
    build_graph(&trial);
    run_graph(&trial);

    pyllm_graph_free(trial.graph);
    pyllm_graph_free(trial.source_graph);
    while (trial.weight_count)
        pyllm_weight_free(trial.weights[--trial.weight_count]);
    pyllm_backend_free(trial.backend);
    while (trial.block_count)
        free(trial.blocks[--trial.block_count]);
    return trial.digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    expect(run_trial(data, size, true, 1) == run_trial(data, size, false, 3), "fusion and threads change nothing");
    return 0;
}
