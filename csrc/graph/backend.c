#include "graph/backend.h"

#include <stdlib.h>

#include "base/status.h"

pyllm_status backend_create(const struct backend_interface *interface, const char *name, int threads,
                            pyllm_backend **result) {
    struct pool *pool;
    TRY(pool_create(threads, &pool));
    if (!(*result = malloc(sizeof **result))) {
        pool_free(pool);
        return FAIL_NO_MEMORY("a backend");
    }
    **result = (pyllm_backend){.interface = interface, .name = name, .threads = threads, .pool = pool};
    return PYLLM_OK;
}

void pyllm_backend_free(pyllm_backend *backend) {
    if (!backend)
        return;
    close_queues(&backend->queues);
    pool_free(backend->pool);
    arena_free(&backend->weights);
    free(backend);
}

const char *pyllm_backend_name(const pyllm_backend *backend) { return backend->name; }
int pyllm_backend_threads(const pyllm_backend *backend) { return backend->threads; }

struct job {
    const struct stage *stage;
    struct step *step;
    const pyllm_backend *backend;
    int64_t count;
};

/* A row goes through the whole chain while it is in this thread's cache. */
static void run_row(void *context, int64_t index, int thread) {
    const struct job *job = context;
    struct row row = {job->step, index, job->step->scratch + thread * job->step->scratch_stride};
    for (int position = 0; position < job->stage->count; position++) {
        const struct kernel *kernel = &job->stage->kernels[position];
        if (index < row_count(kernel->node, job->step))
            kernel->compute_row(kernel->node, row);
    }
}

static void look_ahead(const struct job *job, const struct kernel *kernel, int64_t task, int thread) {
    const struct stage *stage = job->stage;
    for (int line = 0; thread == 0 && line < stage->description_count; line++)
        __builtin_prefetch(stage->descriptions[line], 0, 2);
    if (!stage->first_reads)
        return;
    const void *start = kernel->first_read ? kernel->first_read(kernel, task) : NULL;
    if (stage->first_reads[thread] != start) /* the threads share these cache lines */
        stage->first_reads[thread] = start;
    pool_read_ahead(job->backend->pool, thread, stage->next_reads[thread]);
}

/* The kernels' tasks are numbered end to end. */
static void run_task(void *context, int64_t task, int thread) {
    const struct job *job = context;
    const struct kernel *kernel = job->stage->kernels;
    bool is_first = starts_range(task, job->count, thread, job->backend->threads);
    for (; task >= kernel->task_count; kernel++)
        task -= kernel->task_count;
    if (is_first)
        look_ahead(job, kernel, task, thread);
    kernel->compute_task(kernel, job->step, task, job->step->scratch + thread * job->step->scratch_stride);
}

void run_on_host(pyllm_backend *backend, const struct stage *stage, struct step *step) {
    bool by_row = stage->kernels[0].compute_row;
    int64_t count = 0;
    for (struct kernel *kernel = stage->kernels; kernel < stage->kernels + stage->count; kernel++) {
        int64_t rows = row_count(kernel->node, step);
        if (by_row)
            count = larger(count, rows);
        else
            count += kernel->task_count = rows ? kernel->prepare(kernel, step, backend->threads) : 0;
    }
    pool_run(backend->pool, by_row ? run_row : run_task, &(struct job){stage, step, backend, count}, count);
}
