#include "base/machine.h"

#include <fnmatch.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

int64_t pyllm_process_id(void) { return getpid(); }

bool matches_pattern(const char *name, const char *pattern) { return fnmatch(pattern, name, 0) == 0; }

#ifdef __linux__
enum { PATH_BYTES = 4096 };

/* Reads up to two leading numbers of a file. One that is absent, "max" or negative means no limit. */
static void read_numbers(const char *folder, const char *name, double numbers[2]) {
    char path[2 * PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    for (int index = 0; index < 2; index++) {
        long long number;
        numbers[index] = file && fscanf(file, "%lld", &number) == 1 && number >= 0 ? (double)number : INFINITY;
    }
    if (file)
        fclose(file);
}

static double processor_limit(const char *folder) {
    double current[2], quota[2], period[2];
    read_numbers(folder, "cpu.max", current);
    read_numbers(folder, "cpu.cfs_quota_us", quota);
    read_numbers(folder, "cpu.cfs_period_us", period);
    return fmin(current[0] / current[1], quota[0] / period[0]); /* fmin drops the NaN of a missing file */
}

static double memory_limit(const char *folder) {
    double current[2], legacy[2];
    read_numbers(folder, "memory.max", current);
    read_numbers(folder, "memory.limit_in_bytes", legacy);
    return fmin(current[0], legacy[0]);
}

/* Where /proc and /sys are. Tests point this at a made-up machine. */
static const char *system_root(void) {
    const char *root = getenv("PYLLM_TEST_SYSTEM_ROOT");
    return root ? root : "";
}

/* The tightest limit among this process's control groups and their ancestors, in versions 1 and 2. */
static double cgroup_limit(double (*limit_of)(const char *folder)) {
    char line[PATH_BYTES / 2], folder[PATH_BYTES];
    snprintf(folder, sizeof folder, "%s/proc/self/cgroup", system_root());
    FILE *groups = fopen(folder, "re");
    double limit = INFINITY;
    while (groups && fgets(line, sizeof line, groups)) {
        /* A line is "id:controllers:path". */
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group)
            continue;
        int mount_length = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s", system_root(), controllers);
        strncat(folder, group, sizeof folder - strlen(folder) - 1);
        for (char *end = folder + strlen(folder); end && end >= folder + mount_length; end = strrchr(folder, '/')) {
            *end = '\0';
            limit = fmin(limit, limit_of(folder));
        }
    }
    if (groups)
        fclose(groups);
    return limit;
}

/* Two threads on one core share its vector units, and gain nothing here. */
static int allowed_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int processor = 0; processor < CPU_SETSIZE; processor++) {
        if (!CPU_ISSET(processor, &allowed))
            continue;
        char folder[PATH_BYTES];
        double siblings[2];
        snprintf(folder, sizeof folder, "%s/sys/devices/system/cpu/cpu%d/topology", system_root(), processor);
        read_numbers(folder, "thread_siblings_list", siblings);
        CPU_SET(siblings[0] < CPU_SETSIZE ? (int)siblings[0] : processor, &cores);
    }
    return CPU_COUNT(&cores);
}

int pyllm_default_threads(void) { return fmax(1, fmin(allowed_cores(), cgroup_limit(processor_limit))); }
static double allowed_memory(void) { return cgroup_limit(memory_limit); }
#else
int pyllm_default_threads(void) { return larger(1, sysconf(_SC_NPROCESSORS_ONLN)); }
static double allowed_memory(void) { return INFINITY; }
#endif

size_t pyllm_memory_bytes(void) {
    return fmin((double)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), allowed_memory());
}
