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
