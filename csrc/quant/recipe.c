#include "quant/recipe.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "quant/codebooks.h"

struct recipe recipe_of(pyllm_type type) {
    switch (type) {
    /* Not -128, whose negation some engines take. */
    case PYLLM_Q8_0: return (struct recipe){EVEN, -127, 127, 0, 0, 0, 8, -7, 0, 0, 0};
    case PYLLM_Q4_0: return (struct recipe){EVEN, -8, 7, 0, 0, 0, 9, -1, 1, 0, 0};
    case PYLLM_Q5_0: return (struct recipe){EVEN, -16, 15, 0, 0, 0, 9, -1.4f, 1, 0, 0};
    case PYLLM_Q4_1: return (struct recipe){EVEN, 0, 15, 0, 0, 0, 5, -0.6f, 0.6f, 0, 0};
    case PYLLM_Q5_1: return (struct recipe){EVEN, 0, 31, 0, 0, 0, 5, -0.6f, 0.6f, 0, 0};
    case PYLLM_IQ4_NL: return (struct recipe){UNEVEN, -127, 113, 0, 0, 0, 9, -24, 16, 0, 0};
    case PYLLM_Q2_K: return (struct recipe){EVEN, 0, 3, 0, 15, 1, 4, -0.3f, 0.6f, 0, 0};
    case PYLLM_Q3_K: return (struct recipe){EVEN, -4, 3, -32, 31, 1, 9, -1, 1, 0, 0};
    case PYLLM_Q4_K: return (struct recipe){EVEN, 0, 15, 0, 63, 1, 5, -0.6f, 0.6f, 0, 0};
    case PYLLM_Q5_K: return (struct recipe){EVEN, 0, 31, 0, 63, 1, 5, -0.6f, 0.6f, 0, 0};
    case PYLLM_Q6_K: return (struct recipe){EVEN, -32, 31, -128, 127, 1, 12, -3.8f, 0.6f, 0, 0};
    case PYLLM_IQ4_XS: return (struct recipe){UNEVEN, -127, 113, -32, 31, 1, 9, -24, 16, 0, 0};
    case PYLLM_IQ2_S: return (struct recipe){CODEBOOK, 8, 43, 1, 31, 2, 7, -12, 12, 8, 3};
    case PYLLM_IQ3_S: return (struct recipe){CODEBOOK, 1, 15, 1, 31, 2, 9, -4, 2, 4, 8};
    default: return (struct recipe){.spacing = NO_RECIPE};
    }
}

bool pyllm_can_quantize(pyllm_type type) { return recipe_of(type).spacing != NO_RECIPE; }

static int rank_in(uint32_t entry, int place) { return entry >> (place % 4 * 8 + place / 4 * 4) & 0xf; }

static void find_neighbours(struct recipe recipe, const uint32_t *entries, int count, int point, uint32_t *nearest) {
    int ranks[8], distances[NEIGHBOURS], found = 0;
    for (int place = 0; place < recipe.entry_size; place++, point /= recipe.magnitudes)
        ranks[place] = point % recipe.magnitudes;
    for (int index = 0; index < count; index++) {
        int distance = 0, slot = found;
        uint32_t packed = (uint32_t)index << 16;
        for (int place = 0; place < recipe.entry_size; place++) {
            int rank = rank_in(entries[index], place);
            distance += (rank - ranks[place]) * (rank - ranks[place]);
            packed |= rank << place * (16 / recipe.entry_size);
        }
        for (; slot > 0 && distances[slot - 1] > distance; slot--)
            if (slot < NEIGHBOURS)
                distances[slot] = distances[slot - 1], nearest[slot] = nearest[slot - 1];
        if (slot < NEIGHBOURS)
            distances[slot] = distance, nearest[slot] = packed;
        found = smaller(found + 1, NEIGHBOURS);
    }
}

const uint32_t *nearest_entries(pyllm_type type) {
    static _Atomic(uint32_t *) tables[2];
    bool is_large = type == PYLLM_IQ2_S;
    struct recipe recipe = recipe_of(type);
    if (tables[is_large])
        return tables[is_large];

    int points = 1;
    for (int place = 0; place < recipe.entry_size; place++)
        points *= recipe.magnitudes;
    uint32_t *table = malloc(points * NEIGHBOURS * sizeof *table), *none = NULL;
    for (int point = 0; table && point < points; point++)
        find_neighbours(recipe, is_large ? IQ2_S_ENTRIES : IQ3_S_ENTRIES, is_large ? 1024 : 512, point,
                        table + point * NEIGHBOURS);
    if (!atomic_compare_exchange_strong(&tables[is_large], &none, table)) /* another thread was faster */
        free(table);
    return tables[is_large];
}
