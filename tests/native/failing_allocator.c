/* Preloaded under glibc, it refuses chosen allocations and threads of pyllm's core, and counts what the core holds.
 * The rest of the process is served as usual. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
void __libc_free(void *);

#define CALLER __builtin_return_address(0)

enum { BUCKETS = 4093 };

struct block {
    struct block *next;
    char *start, *end;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks[BUCKETS], *mappings;
static uintptr_t core_start, core_end;
static long first_refused, last_refused;

/* For the test to read. */
_Atomic long requests, held_blocks, held_mappings, held_threads;

static int find_core(struct dl_phdr_info *library, size_t size, void *user) {
    (void)size, (void)user;
    for (int index = 0; strstr(library->dlpi_name, "libpyllm_core") && index < library->dlpi_phnum; index++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[index];
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X) {
            core_start = library->dlpi_addr + segment->p_vaddr;
            core_end = core_start + segment->p_memsz;
        }
    }
    return core_end != 0;
}

/* Numbers the core's requests from 1 again, and will refuse those from `first` to `last`. */
void refuse(long first, long last) {
    if (!core_end)
        dl_iterate_phdr(find_core, NULL);
    requests = 0;
    first_refused = first;
    last_refused = last;
}

static bool is_core(void *caller) { return (uintptr_t)caller >= core_start && (uintptr_t)caller < core_end; }

static bool is_refused(void *caller) {
    if (!is_core(caller))
        return false;
    long number = ++requests;
    if (number < first_refused || number > last_refused)
        return false;
    errno = ENOMEM;
    return true;
}

static struct block **bucket_of(void *start) { return &blocks[(uintptr_t)start % BUCKETS]; }

static void add(struct block **list, char *start, size_t bytes) {
    struct block *block = __libc_malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (struct block){*list, start, start + bytes};
    *list = block;
    pthread_mutex_unlock(&lock);
}

/* Cuts either end off a block of the list, and returns whether that was the last of it. */
static bool cut(struct block **link, char *start, size_t bytes) {
    pthread_mutex_lock(&lock);
    while (*link && (*link)->start != start && (*link)->end != start + bytes)
        link = &(*link)->next;
    struct block *block = *link;
    if (block && block->start == start)
        block->start += bytes;
    else if (block)
        block->end = start;
    bool is_gone = block && block->start >= block->end;
    if (is_gone) {
        *link = block->next;
        __libc_free(block);
    }
    pthread_mutex_unlock(&lock);
    return is_gone;
}

static void *noted(void *caller, void *start) {
    if (start && is_core(caller)) {
        add(bucket_of(start), start, 1);
        held_blocks++;
    }
    return start;
}

/* A release is known by its address, because after a tail call it seems to come from the core's own caller. */
static void forget(void *start) { held_blocks -= start && cut(bucket_of(start), start, 1); }

void *malloc(size_t bytes) { return is_refused(CALLER) ? NULL : noted(CALLER, __libc_malloc(bytes)); }

void *calloc(size_t count, size_t bytes) {
    return is_refused(CALLER) ? NULL : noted(CALLER, __libc_calloc(count, bytes));
}

void *aligned_alloc(size_t alignment, size_t bytes) {
    return is_refused(CALLER) ? NULL : noted(CALLER, __libc_memalign(alignment, bytes));
}

void *realloc(void *start, size_t bytes) {
    if (is_refused(CALLER))
        return NULL;
    forget(start);
    return noted(CALLER, __libc_realloc(start, bytes));
}

char *strdup(const char *text) {
    char *copy = is_refused(CALLER) ? NULL : noted(CALLER, __libc_malloc(strlen(text) + 1));
    return copy ? strcpy(copy, text) : NULL;
}

void free(void *start) {
    forget(start);
    __libc_free(start);
}

void *mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset) {
    if (is_refused(CALLER))
        return MAP_FAILED;
    void *start = (void *)syscall(SYS_mmap, address, bytes, (long)protection, (long)flags, (long)file, offset);
    if (start != MAP_FAILED && is_core(CALLER)) {
        add(&mappings, start, bytes);
        held_mappings++;
    }
    return start;
}

int munmap(void *start, size_t bytes) {
    held_mappings -= cut(&mappings, start, bytes);
    return syscall(SYS_munmap, start, bytes);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*main)(void *), void *argument) {
    __typeof__(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
    int error = is_refused(CALLER) ? EAGAIN : create(thread, attributes, main, argument);
    held_threads += !error && is_core(CALLER);
    return error;
}

int pthread_join(pthread_t thread, void **result) {
    __typeof__(pthread_join) *join = dlsym(RTLD_NEXT, "pthread_join");
    held_threads -= is_core(CALLER);
    return join(thread, result);
}
