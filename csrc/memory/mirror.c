#include "memory/mirror.h"

#include <stdlib.h>

#include "base/status.h"

static struct host_rows part_of(const struct mirror *mirror, const pyllm_cache *cache, int device) {
    return (struct host_rows){mirror->parts[device],
                              part_bytes(&cache->layout, cache->type, mirror->page->pool, device), .count = 1};
}

pyllm_status mirror_open(struct mirror *mirror, const pyllm_cache *cache, const struct page *page, bool is_read) {
    mirror->page = page;
    mirror->parts[PYLLM_CPU] = page->parts[PYLLM_CPU];
    EACH_GPU(device) {
        if (!page->parts[device])
            continue;
        if (!mirror->parts[device] && !(mirror->parts[device] = calloc(1, part_of(mirror, cache, device).bytes)))
            return FAIL_NO_MEMORY("a copy of a page");
        if (is_read) {
            TRY(gpu->download(cache->queues->on[device], part_of(mirror, cache, device), page->parts[device]));
            TRY(gpu->finish(cache->queues->on[device]));
        }
    }
    return PYLLM_OK;
}

pyllm_status mirror_write_back(const struct mirror *mirror, const pyllm_cache *cache) {
    EACH_GPU(device) {
        if (!mirror->page->parts[device])
            continue;
        TRY(gpu->upload(cache->queues->on[device], mirror->page->parts[device], part_of(mirror, cache, device)));
        TRY(gpu->finish(cache->queues->on[device]));
    }
    return PYLLM_OK;
}

void mirror_free(struct mirror *mirror) {
    EACH_GPU(device) { free(mirror->parts[device]); }
}
