#include "memory/slabs.h"

#include <stdlib.h>

#include "base/status.h"

/* The driver packs parts up to SMALL_PART well enough itself. */
enum { DRIVER_PAGE = 2 << 20, SMALL_PART = DRIVER_PAGE / 8, LARGEST_SLAB = 128 << 20, MOST_PARTS = 64 };

struct slab {
    struct slab *next;
    char *memory;
    int capacity;
    uint64_t taken; /* a bit for each part */
};

static double waste(size_t bytes) { return (double)round_up(bytes, DRIVER_PAGE) / bytes - 1; }

/* The fewest that waste next to nothing, or else those that waste least. */
static int parts_in_a_slab(size_t bytes) {
    int best = 1, most = bytes > SMALL_PART ? smaller(LARGEST_SLAB / bytes, MOST_PARTS) : 1;
    for (int count = 2; count <= most && waste(best * bytes) > 1.0 / 256; count++)
        best = waste(count * bytes) < waste(best * bytes) ? count : best;
    return best;
}

static pyllm_status allocate_slab(struct queue *queue, size_t bytes, int capacity, struct slab *slab) {
    slab->capacity = capacity;
    return gpu->allocate(queue, capacity * bytes, "one more page of the cache",
                         "use fewer tokens, or put fewer layers on it", &slab->memory);
}

static pyllm_status add_slab(struct slabs *slabs, struct queue *queue, size_t bytes) {
    struct slab *slab = calloc(1, sizeof *slab);
    if (!slab)
        return FAIL_NO_MEMORY("a page of the cache");
    pyllm_status status = allocate_slab(queue, bytes, parts_in_a_slab(bytes), slab);
    if (status == PYLLM_OUT_OF_MEMORY && slab->capacity > 1)
        status = allocate_slab(queue, bytes, 1, slab);
    if (status != PYLLM_OK) {
        free(slab);
        return status;
    }
    slab->next = slabs->first;
    slabs->first = slab;
    return PYLLM_OK;
}

pyllm_status take_part(struct slabs *slabs, struct queue *queue, size_t bytes, char **part) {
    struct slab *slab = slabs->first;
    while (slab && __builtin_popcountll(slab->taken) == slab->capacity)
        slab = slab->next;
    if (!slab) {
        TRY(add_slab(slabs, queue, bytes));
        slab = slabs->first;
    }
    int index = __builtin_ctzll(~slab->taken);
    slab->taken |= UINT64_C(1) << index;
    *part = slab->memory + index * bytes;
    return PYLLM_OK;
}

void give_part_back(struct slabs *slabs, struct queue *queue, size_t bytes, char *part) {
    struct slab **link = &slabs->first;
    while ((uintptr_t)part - (uintptr_t)(*link)->memory >= (*link)->capacity * bytes)
        link = &(*link)->next;
    struct slab *slab = *link;
    slab->taken &= ~(UINT64_C(1) << (part - slab->memory) / bytes);
    if (slab->taken)
        return;
    gpu->release(queue, slab->memory);
    *link = slab->next;
    free(slab);
}
