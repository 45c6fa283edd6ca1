/* Lets the host work on a page wherever it is. Its part on the CPU is used in place, and those on GPUs are copied. */
#pragma once

#include "memory/cache.h"

/* It starts as zeros, and serves any number of pages of one pool in turn. */
struct mirror {
    const struct page *page;
    char *parts[PYLLM_MAX_DEVICES];
};

/* Without `is_read`, what the page holds on GPUs is not fetched. */
pyllm_status mirror_open(struct mirror *mirror, const pyllm_cache *cache, const struct page *page, bool is_read);
pyllm_status mirror_write_back(const struct mirror *mirror, const pyllm_cache *cache);
void mirror_free(struct mirror *mirror);
