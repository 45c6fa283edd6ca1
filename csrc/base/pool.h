/* A persistent pool of threads that sleeps when idle and survives fork(). */
#pragma once

#include "base/common.h"
#include "pyllm.h"

enum { MAX_THREADS = 1024 };

struct pool;

/* `thread` is below the pool's size, and no two running tasks have the same one. */
typedef void task_function(void *context, int64_t task, int thread);

/* The caller counts as one of the threads. */
pyllm_status pool_create(int threads, struct pool **pool);
void pool_free(struct pool *pool);

/* Runs tasks 0 to count - 1 and waits for them. Each thread works forward through a range of its own, which keeps its
 * reads of memory sequential, and then takes from the far end of its neighbours' ranges. */
void pool_run(struct pool *pool, task_function *function, void *context, int64_t count);

/* Whether a task is the first in the range of one of `threads`. */
INLINE bool starts_range(int64_t task, int64_t count, int thread, int threads) {
    return (uint64_t)(task * threads - count * thread) < (uint64_t)threads;
}

/* For a task to call: its thread is to spend its next waits prefetching from `start` on. That may be NULL, and may be
 * freed at any time. */
void pool_read_ahead(struct pool *pool, int thread, const void *start);
