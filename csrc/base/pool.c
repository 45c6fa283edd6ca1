#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "base/status.h"

/* Long enough to bridge the Python between two steps of decoding. */
static const double SECONDS_BEFORE_SLEEP = 0.002;

enum {
    SPINS_BEFORE_YIELD = 256,
    NEIGHBOURS = 7, /* that a worker takes from; looking at all would cost the square of the thread count */
    READ_AHEAD_BYTES = 192 << 10, /* leaves most of a level 2 cache alone */
    LINES_BETWEEN_LOOKS = 8,
};

struct worker {
    /* The unclaimed tasks: the first in the low half, the end in the high half. A thread reads the job only after it
     * has claimed a task, so a job is over once its tasks are, however late a thread wakes. */
    alignas(2 * CACHE_LINE) _Atomic uint64_t range;
    struct pool *pool;
    pthread_t thread;

    alignas(2 * CACHE_LINE) uintptr_t ahead, ahead_end; /* the thread's own */
};

struct pool {
    task_function *function;
    void *context;
    int64_t first_task;

    alignas(2 * CACHE_LINE) _Atomic int64_t unfinished;

    alignas(2 * CACHE_LINE) atomic_int sleepers;
    atomic_bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int size, started; /* both count the caller */
    int generation;    /* of the process that has the threads */
    struct worker workers[];
};

static atomic_int process_generation;
static void count_fork(void) { process_generation++; }
static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

void pool_read_ahead(struct pool *pool, int thread, const void *start) {
    pool->workers[thread].ahead = (uintptr_t)start;
    pool->workers[thread].ahead_end = start ? (uintptr_t)start + READ_AHEAD_BYTES : 0;
}

static bool read_ahead(struct worker *worker) {
    if (worker->ahead >= worker->ahead_end)
        return false;
    for (int line = 0; line < LINES_BETWEEN_LOOKS; line++, worker->ahead += CACHE_LINE)
        __builtin_prefetch((const void *)worker->ahead, 0, 2);
    return true;
}

static void relax(int spins) {
    if (spins >= SPINS_BEFORE_YIELD) {
        sched_yield(); /* the thread that we wait for may need this processor */
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool is_empty(uint64_t range) { return (uint32_t)range == range >> 32; }

static int64_t claim(struct worker *owner, bool from_end) {
    uint64_t range = atomic_load_explicit(&owner->range, memory_order_relaxed);
    while (!is_empty(range))
        if (atomic_compare_exchange_weak(&owner->range, &range, from_end ? range - (1ull << 32) : range + 1))
            return from_end ? (range >> 32) - 1 : (uint32_t)range;
    return -1;
}

/* Runs what is left in this thread's range and in the next `others`. */
static void work(struct pool *pool, int thread, int others) {
    int64_t finished = 0;
    for (int distance = 0; distance <= others; distance++) {
        struct worker *owner = &pool->workers[(thread + distance) % pool->size];
        for (int64_t task; (task = claim(owner, distance > 0)) >= 0; finished++)
            pool->function(pool->context, pool->first_task + task, thread);
    }
    if (finished)
        pool->unfinished -= finished;
}

static bool is_wanted(struct worker *worker) { return !is_empty(worker->range) || worker->pool->stopping; }

static void wait_until_wanted(struct worker *worker) {
    struct pool *pool = worker->pool;
    while (!is_wanted(worker) && read_ahead(worker))
        continue;
    while (!is_wanted(worker)) {
        /* A thread that wakes to find its tasks taken spins again, or each short job would have to wake it. */
        double deadline = monotonic_seconds() + SECONDS_BEFORE_SLEEP;
        for (int spins = 0; spins < SPINS_BEFORE_YIELD || monotonic_seconds() < deadline; spins++) {
            if (is_wanted(worker))
                return;
            relax(spins);
        }
        pthread_mutex_lock(&pool->lock);
        pool->sleepers++;
        if (!is_wanted(worker))
            pthread_cond_wait(&pool->wake, &pool->lock);
        pool->sleepers--;
        pthread_mutex_unlock(&pool->lock);
    }
}

static void *worker_main(void *argument) {
    struct worker *worker = argument;
    struct pool *pool = worker->pool;
    for (wait_until_wanted(worker); !pool->stopping; wait_until_wanted(worker))
        work(pool, worker - pool->workers, smaller(NEIGHBOURS, pool->size - 1));
    return NULL;
}

static void wake_sleepers(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

/* Also runs in a forked child, which inherits no threads, and a lock in an unknown state. Returns an error number. */
static int start_threads(struct pool *pool) {
    pool->generation = process_generation;
    pool->sleepers = 0;
    for (int thread = 0; thread < pool->size; thread++)
        pool->workers[thread].range = 0;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);

    /* Signals belong to the program's own threads. */
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int error = 0;
    for (pool->started = 1; pool->started < pool->size; pool->started++) {
        struct worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        if ((error = pthread_create(&worker->thread, NULL, worker_main, worker)))
            break;
    }
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return error;
}

pyllm_status pool_create(int threads, struct pool **result) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    REQUIRE(threads >= 1 && threads <= MAX_THREADS, "threads must be from 1 to %d, not %d", MAX_THREADS, threads);

    size_t bytes = sizeof(struct pool) + threads * sizeof(struct worker);
    struct pool *pool = aligned_alloc(alignof(struct pool), bytes);
    if (!pool)
        return FAIL_NO_MEMORY("a thread pool");
    memset(pool, 0, bytes);
    pool->size = threads;
    int error = start_threads(pool);
    if (error) {
        pool_free(pool);
        return FAIL(PYLLM_OUT_OF_MEMORY, "cannot start %d threads: %s", threads, strerror(error));
    }
    *result = pool;
    return PYLLM_OK;
}

void pool_free(struct pool *pool) {
    if (pool && pool->generation == process_generation) {
        pool->stopping = true;
        wake_sleepers(pool);
        for (int thread = 1; thread < pool->started; thread++)
            pthread_join(pool->workers[thread].thread, NULL);
        pthread_cond_destroy(&pool->wake);
        pthread_mutex_destroy(&pool->lock);
    }
    free(pool);
}

static void run_job(struct pool *pool, int64_t count) {
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int thread = pool->size - 1; thread >= 0; thread--) {
        uint64_t first = divide_up(count * thread, pool->size), end = divide_up(count * (thread + 1), pool->size);
        atomic_store_explicit(&pool->workers[thread].range, first | end << 32, memory_order_release);
    }
    atomic_thread_fence(memory_order_seq_cst); /* a worker either sees its range or is seen to sleep */
    if (pool->sleepers)
        wake_sleepers(pool);

    /* The caller looks at every range, so the job ends even if no other thread gets to run. */
    work(pool, 0, pool->size - 1);
    while (read_ahead(&pool->workers[0]) && pool->unfinished)
        continue;
    for (int spins = 0; pool->unfinished; spins += spins < SPINS_BEFORE_YIELD)
        relax(spins);
}

void pool_run(struct pool *pool, task_function *function, void *context, int64_t count) {
    if (count <= 1 || pool->size == 1) {
        for (int64_t task = 0; task < count; task++)
            function(context, task, 0);
        return;
    }
    if (pool->generation != process_generation)
        start_threads(pool);
    pool->function = function;
    pool->context = context;
    for (pool->first_task = 0; pool->first_task < count; pool->first_task += INT32_MAX)
        run_job(pool, smaller(count - pool->first_task, INT32_MAX));
}
