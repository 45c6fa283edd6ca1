/* What the scheduler asks of a backend. */
#pragma once

#include "base/gpu.h"
#include "base/pool.h"
#include "graph/ops.h"
#include "graph/step.h"
#include "quant/search.h"

struct kernel;
struct selection;

typedef void row_function(const pyllm_tensor *node, struct row row);

/* A node and the code that computes it. On the CPU, a backend sets `compute_row`, or `prepare` and `compute_task`. */
struct kernel {
    const pyllm_tensor *node;
    row_function *compute_row;

    /* Runs first and alone, and returns the number of tasks, which then run in any order. */
    int64_t (*prepare)(const struct kernel *kernel, struct step *step, int threads);
    void (*compute_task)(const struct kernel *kernel, const struct step *step, int64_t task, char *scratch);
    int64_t task_count;
    /* Optional: where a task starts reading, if that is likely to be the same in the next step. */
    const void *(*first_read)(const struct kernel *kernel, int64_t task);

    size_t scratch_bytes;   /* for each thread */
    size_t workspace_bytes; /* for all together, until the stage ends */
    void *workspace;
};

/* Kernels that need no wait between them: a chain to run row by row, or wide ones or transfers that are independent. */
struct stage {
    struct kernel *kernels;
    int count;
    int device;
    enum op_kind kind;

    /* A short stage is mostly waiting for memory, because the weights push everything else out of the caches. These say
     * what to fetch early. */
    const void **first_reads;      /* of each thread, in the latest step */
    const void *const *next_reads; /* those of the next stage that has any */
    const void **descriptions;     /* the cache lines that describe the following stages, up to the next wide one */
    int description_count;
};

struct backend_interface {
    /* Fills in `kernel` for its node, for batches of up to `max_rows` rows. */
    pyllm_status (*resolve)(const pyllm_backend *backend, struct kernel *kernel, int64_t max_rows);
    void (*run)(pyllm_backend *backend, const struct stage *stage, struct step *step);
    pyllm_status (*pack)(pyllm_backend *backend, pyllm_weight *weight, const void *data, size_t bytes);
};

struct pyllm_backend {
    const struct backend_interface *interface;
    const char *name;
    const void *details;               /* the implementation's own */
    const struct selection *selection; /* for sampling on the host */
    search_function *search;           /* for quantizing, or NULL */
    int threads;
    struct pool *pool;
    struct arena weights;
    struct queues queues;
};

pyllm_status backend_create(const struct backend_interface *interface, const char *name, int threads,
                            pyllm_backend **backend);

/* The `run` of any backend whose kernels are host code. */
void run_on_host(pyllm_backend *backend, const struct stage *stage, struct step *step);
