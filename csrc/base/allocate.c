#include "base/allocate.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* AddressSanitizer knows only malloc's blocks, so it is told where ours end. Without it these calls are nothing. */
#ifdef SANITIZED
#include <sanitizer/asan_interface.h>
enum { GUARD = CACHE_LINE };
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
enum { GUARD = 0 };
#endif

enum { HUGE_PAGE = 2 << 20, SMALLEST_CHUNK = 1 << 20, LARGEST_SHARED_CHUNK = 256 << 20 };

/* A multiple of every system's page size. */
static size_t mapped_bytes(size_t bytes) { return round_up(larger(bytes + GUARD, 1), 1 << 16); }

static char *map(size_t bytes) {
    size_t slack = bytes >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *mapping = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    if (!slack)
        return mapping;

    /* Only aligned memory gets huge pages. */
    size_t head = -(uintptr_t)mapping % HUGE_PAGE;
    if (head)
        munmap(mapping, head);
    munmap(mapping + head + bytes, slack - head);
#ifdef MADV_HUGEPAGE
    madvise(mapping + head, bytes, MADV_HUGEPAGE);
#endif
    return mapping + head;
}

void *region_allocate(size_t bytes) {
    char *region = bytes <= PTRDIFF_MAX / 2 ? map(mapped_bytes(bytes)) : NULL;
    if (!region)
        return NULL;
    ASAN_POISON_MEMORY_REGION(region + bytes, mapped_bytes(bytes) - bytes);
    return region;
}

void region_free(void *region, size_t bytes) {
    if (!region)
        return;
    ASAN_UNPOISON_MEMORY_REGION(region, mapped_bytes(bytes));
    munmap(region, mapped_bytes(bytes));
}

void region_discard(char *start, size_t bytes) {
    size_t unit = sysconf(_SC_PAGESIZE), head = -(uintptr_t)start % unit;
    if (bytes > head)
        madvise(start + head, (bytes - head) / unit * unit, MADV_DONTNEED);
}

struct arena_chunk {
    struct arena_chunk *older;
    size_t bytes, used;
};

void *arena_allocate(struct arena *arena, size_t wanted) {
    size_t bytes = round_up(wanted + GUARD, CACHE_LINE);
    struct arena_chunk *chunk = arena->newest;
    if (!chunk || chunk->bytes - chunk->used < bytes) {
        size_t grown = chunk ? smaller(4 * chunk->bytes, LARGEST_SHARED_CHUNK) : SMALLEST_CHUNK;
        size_t chunk_bytes = larger(grown, CACHE_LINE + bytes);
        chunk = region_allocate(chunk_bytes);
        if (!chunk)
            return NULL;
        *chunk = (struct arena_chunk){.older = arena->newest, .bytes = chunk_bytes, .used = CACHE_LINE};
        arena->newest = chunk;
    }
    char *block = (char *)chunk + chunk->used;
    chunk->used += bytes;
    ASAN_POISON_MEMORY_REGION(block + wanted, bytes - wanted);
    return block;
}

void arena_free(struct arena *arena) {
    while (arena->newest) {
        struct arena_chunk *chunk = arena->newest;
        arena->newest = chunk->older;
        region_free(chunk, chunk->bytes);
    }
}

void *array_reserve(void *items, int *capacity, int count, size_t item_bytes) {
    if (items && count <= *capacity)
        return items;
    int grown = smaller(larger(2 * (int64_t)count, 8), INT_MAX);
    items = realloc(items, grown * item_bytes);
    if (items)
        *capacity = grown;
    return items;
}
