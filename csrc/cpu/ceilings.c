/* Times the probes of an instruction set on all of a backend's threads. */
#include <math.h>
#include <string.h>

#include "base/machine.h"
#include "base/status.h"
#include "cpu/instruction_set.h"

enum { TRIES = 12, TASKS_PER_THREAD = 32 };

struct probe {
    const struct instruction_set *kernels;
    pyllm_type type;
    char *data;
    size_t task_bytes;
    bool several_streams;
    _Atomic int64_t done; /* operations or bytes */
};

static void multiply(void *context, UNUSED int64_t task, UNUSED int thread) {
    struct probe *probe = context;
    probe->done += probe->kernels->probe_products(probe->type);
}

static void read_memory(void *context, int64_t task, UNUSED int thread) {
    struct probe *probe = context;
    probe->kernels->probe_reads(probe->data + task * probe->task_bytes, probe->task_bytes, probe->several_streams);
    probe->done += probe->task_bytes;
}

static double best_rate(pyllm_backend *backend, task_function *function, struct probe *probe) {
    double best = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        probe->done = 0;
        probe->several_streams = attempt % 2;
        double start = monotonic_seconds();
        pool_run(backend->pool, function, probe, TASKS_PER_THREAD * backend->threads);
        best = fmax(best, probe->done / (monotonic_seconds() - start));
    }
    return best;
}

pyllm_status pyllm_cpu_multiply_ceiling(pyllm_backend *backend, pyllm_type type, double *operations_per_second) {
    REQUIRE(backend->details, "only an instruction set has ceilings, not the %s backend", backend->name);
    *operations_per_second = best_rate(backend, multiply, &(struct probe){backend->details, .type = type});
    return PYLLM_OK;
}

pyllm_status pyllm_cpu_read_ceiling(pyllm_backend *backend, size_t bytes, double *bytes_per_second) {
    REQUIRE(backend->details, "only an instruction set has ceilings, not the %s backend", backend->name);
    struct probe probe = {backend->details, .data = region_allocate(bytes)};
    if (!probe.data)
        return FAIL_NO_MEMORY("a probe");
    memset(probe.data, 1, bytes); /* untouched pages would all be one page of zeros */
    probe.task_bytes = bytes / (TASKS_PER_THREAD * backend->threads) / 4096 * 4096;
    *bytes_per_second = best_rate(backend, read_memory, &probe);
    region_free(probe.data, bytes);
    return PYLLM_OK;
}
