#include "memory/cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

static size_t bytes_on(const pyllm_cache *cache, int pool, int device) {
    return part_bytes(&cache->layout, cache->type, pool, device);
}

static pyllm_status prepare_pools(pyllm_cache *cache, struct queues *queues) {
    for (int pool = 0; pool <= STATE_POOL; pool++) {
        EACH_DEVICE(device) {
            cache->page_bytes[pool] += bytes_on(cache, pool, device);
            if (device == PYLLM_CPU || !bytes_on(cache, pool, device))
                continue;
            REQUIRE(cache->queues = queues, "a cache on a GPU needs a backend");
            TRY(open_queue(queues, device));
        }
    }
    size_t state = bytes_on(cache, STATE_POOL, PYLLM_CPU);
    if (state && !(cache->empty_state = arena_allocate(&cache->page_data, state)))
        return FAIL_NO_MEMORY("a recurrent state");
    return PYLLM_OK;
}

static bool can_hold(pyllm_type type) {
    return type == PYLLM_F32 || type == PYLLM_F16 || type == PYLLM_Q8_0 || type == PYLLM_Q4_0;
}

pyllm_status cache_create(const struct memory_layout *layout, struct queues *queues, pyllm_cache_type type,
                          size_t max_bytes, pyllm_cache **result) {
    if (!can_hold(type.keys) || !can_hold(type.values))
        return FAIL(PYLLM_UNSUPPORTED, "the cache holds F32, F16, Q8_0 or Q4_0");
    REQUIRE(!layout->has_latents || type.keys == type.values,
            "in latent attention the keys are the values, so they cannot be %s and %s", pyllm_type_name(type.keys),
            pyllm_type_name(type.values));
    pyllm_cache *cache = malloc(sizeof *cache);
    if (!cache)
        return FAIL_NO_MEMORY("a cache");
    *cache = (pyllm_cache){.type = type, .layout = *layout, .max_bytes = max_bytes};
    pyllm_status status = prepare_pools(cache, queues);
    if (status == PYLLM_OK)
        *result = cache;
    else
        pyllm_cache_free(cache);
    return status;
}

static void release_gpu_parts(pyllm_cache *cache, int pool, struct page *page) {
    EACH_GPU(device) {
        if (page->parts[device])
            give_part_back(&cache->slabs[pool][device], cache->queues->on[device], bytes_on(cache, pool, device),
                           page->parts[device]);
        page->parts[device] = NULL;
    }
}

void pyllm_cache_free(pyllm_cache *cache) {
    if (!cache)
        return;
    for (int pool = 0; cache->queues && pool <= STATE_POOL; pool++)
        for (struct page *page = cache->free_pages[pool]; page; page = page->next_free)
            release_gpu_parts(cache, pool, page);
    arena_free(&cache->page_data);
    arena_free(&cache->page_records);
    free(cache);
}

size_t pyllm_cache_used_bytes(const pyllm_cache *cache) { return cache->used_bytes; }

size_t pyllm_cache_bytes_for(const pyllm_cache *cache, int32_t length) {
    size_t bytes = 0;
    for (int pool = 0; pool <= STATE_POOL; pool++)
        bytes += pages_needed(&cache->layout, pool, length) * cache->page_bytes[pool];
    return bytes;
}

bool pyllm_cache_has_windows(const pyllm_cache *cache) {
    bool has = false;
    for (int pool = 0; pool < cache->layout.pool_count; pool++)
        has |= cache->layout.pools[pool].kept < INT32_MAX;
    return has;
}

bool pyllm_cache_forgets(const pyllm_cache *cache) {
    return cache->page_bytes[STATE_POOL] > 0 || pyllm_cache_has_windows(cache);
}

static void push(struct page **list, struct page *page) {
    page->next_free = *list;
    *list = page;
}

static struct page *pop(struct page **list) {
    struct page *page = *list;
    if (page)
        *list = page->next_free;
    return page;
}

/* Gives free pages' memory back until no more than `most` bytes are held. They keep their addresses on the CPU. */
static void discard_down_to(pyllm_cache *cache, size_t most) {
    for (int pool = 0; pool <= STATE_POOL; pool++) {
        while (cache->held_bytes > most && cache->free_pages[pool]) {
            struct page *page = pop(&cache->free_pages[pool]);
            region_discard(page->parts[PYLLM_CPU], bytes_on(cache, pool, PYLLM_CPU));
            release_gpu_parts(cache, pool, page);
            push(&cache->discarded_pages[pool], page);
            cache->held_bytes -= cache->page_bytes[pool];
        }
    }
}

static pyllm_status allocate_gpu_parts(pyllm_cache *cache, int pool, struct page *page) {
    EACH_GPU(device) {
        if (bytes_on(cache, pool, device) && !page->parts[device])
            TRY(take_part(&cache->slabs[pool][device], cache->queues->on[device], bytes_on(cache, pool, device),
                          &page->parts[device]));
    }
    return PYLLM_OK;
}

/* One pool cannot use the free pages of another, so those make way rather than be held on top of a limit. */
static pyllm_status grow_pool(pyllm_cache *cache, int pool) {
    discard_down_to(cache, cache->max_bytes - cache->page_bytes[pool]);
    struct page *page = pop(&cache->discarded_pages[pool]);
    if (!page && (!(page = arena_allocate(&cache->page_records, sizeof *page)) ||
                  !(page->parts[PYLLM_CPU] = arena_allocate(&cache->page_data, bytes_on(cache, pool, PYLLM_CPU)))))
        return FAIL_NO_MEMORY("a page of the cache");
    pyllm_status status = allocate_gpu_parts(cache, pool, page);
    if (status == PYLLM_OUT_OF_MEMORY) {
        discard_down_to(cache, 0);
        status = allocate_gpu_parts(cache, pool, page);
    }
    if (status == PYLLM_OK)
        cache->held_bytes += cache->page_bytes[pool];
    else
        release_gpu_parts(cache, pool, page);
    push(status == PYLLM_OK ? &cache->free_pages[pool] : &cache->discarded_pages[pool], page);
    return status;
}

void pyllm_cache_trim(pyllm_cache *cache) { discard_down_to(cache, 0); }

pyllm_status take_page(pyllm_cache *cache, int pool, struct page **result) {
    size_t bytes = cache->page_bytes[pool];
    if (cache->used_bytes + bytes > cache->max_bytes)
        return FAIL(PYLLM_CACHE_FULL, "the cache is full: cache_bytes is %zu, %zu are in use, and a %s takes %zu",
                    cache->max_bytes, cache->used_bytes, pool == STATE_POOL ? "state" : "page", bytes);
    if (!cache->free_pages[pool])
        TRY(grow_pool(cache, pool));
    struct page *page = *result = pop(&cache->free_pages[pool]);
    page->pool = pool;
    page->references = 1;
    cache->used_bytes += bytes;
    return PYLLM_OK;
}

pyllm_status copy_page(const pyllm_cache *cache, struct page *target, const struct page *source) {
    memcpy(target->parts[PYLLM_CPU], source->parts[PYLLM_CPU], bytes_on(cache, source->pool, PYLLM_CPU));
    EACH_GPU(device) {
        if (source->parts[device])
            TRY(gpu->copy(cache->queues->on[device], target->parts[device], cache->queues->on[device],
                          source->parts[device], bytes_on(cache, source->pool, device)));
    }
    return PYLLM_OK;
}

struct page *share_page(struct page *page) {
    if (page)
        page->references++;
    return page;
}

void release_page(pyllm_cache *cache, struct page *page) {
    if (!page || --page->references > 0)
        return;
    push(&cache->free_pages[page->pool], page);
    cache->used_bytes -= cache->page_bytes[page->pool];
}
