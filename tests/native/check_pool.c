/* Runs the thread pool through its states. Tasks use plain memory, so ThreadSanitizer sees any ordering that it lacks.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/pool.h"

enum { MOST_TASKS = 100, MOST_THREADS = 12, JOBS = 300, LONGER_THAN_A_SPIN = 5000 };

struct job {
    int64_t count;
    int runs[MOST_TASKS], runs_by_thread[MOST_THREADS];
};

static void check(bool condition, const char *promise) {
    if (condition)
        return;
    fprintf(stderr, "It does not hold that %s.\n", promise);
    exit(1);
}

static void count_run(void *context, int64_t task, int thread) {
    struct job *job = context;
    check(task >= 0 && task < job->count, "a task is within its job");
    if (task % 37 == 5) /* lets the others take this thread's tasks */
        usleep(1);
    job->runs[task]++;
    job->runs_by_thread[thread]++;
}

/* Returns how many tasks ran on other threads than the caller's. */
static int run_jobs(int threads, int jobs) {
    struct pool *pool;
    check(pool_create(threads, &pool) == PYLLM_OK, "a pool starts");
    int helped = 0;
    for (int number = 0; number < jobs; number++) {
        struct job job = {.count = number * 7 % (MOST_TASKS + 1)};
        pool_run(pool, count_run, &job, job.count);
        for (int task = 0; task < job.count; task++)
            check(job.runs[task] == 1, "each task runs once");
        helped += job.count - job.runs_by_thread[0];
        if (number % 50 == 49)
            usleep(LONGER_THAN_A_SPIN);
    }
    pool_free(pool);
    return helped;
}

static void *use_pools(void *unused) {
    for (int threads = 1; threads <= MOST_THREADS; threads += threads / 2 + 1) {
        check((run_jobs(threads, JOBS) > 0) == (threads > 1), "the other threads help");
        for (int jobs = 0; jobs < 10; jobs++) /* ends the threads while they start, work or spin */
            run_jobs(threads, jobs);
    }
    return unused;
}

int main(void) {
    pthread_t other;
    check(pthread_create(&other, NULL, use_pools, NULL) == 0, "a thread starts");
    use_pools(NULL);
    pthread_join(other, NULL);
    puts("the pool passed");
    return 0;
}
