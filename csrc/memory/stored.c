/* Saves and restores a sequence. One walk does both, so that they cannot disagree. docs/states.md has the format. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "graph/scan.h"
#include "memory/mirror.h"
#include "memory/sequence.h"
#include "memory/sheet.h"

struct walk {
    const pyllm_sequence *sequence;
    const pyllm_graph *graph;
    pyllm_stream *stream;
    void *user;
    bool is_saving;
    struct mirror mirrors[STATE_POOL + 1];
    char *buffer;
    size_t capacity;
};

/* Makes room for the next bytes, and in a restore reads them. */
static pyllm_status begin_piece(struct walk *walk, size_t bytes) {
    if (bytes > walk->capacity) {
        free(walk->buffer);
        if (!(walk->buffer = malloc(walk->capacity = bytes)))
            return FAIL_NO_MEMORY("a piece of a state");
    }
    if (!walk->is_saving && !walk->stream(walk->user, walk->buffer, bytes))
        return FAIL(PYLLM_CANCELLED, "the state could not be read");
    return PYLLM_OK;
}

static pyllm_status end_piece(struct walk *walk, size_t bytes) {
    if (walk->is_saving && !walk->stream(walk->user, walk->buffer, bytes))
        return FAIL(PYLLM_CANCELLED, "the state could not be written");
    return PYLLM_OK;
}

/* As a GPU's own write does, since its attention makes values finite. */
static void spoil_key_unless_finite(struct sheet keys, struct sheet values, char *page, int slot) {
    float block[CACHE_BLOCK], zeros = 0;
    for (int number = 0; number * CACHE_BLOCK < values.size; number++) {
        read_block(values, page, slot, number, block);
        for (int i = 0; i < CACHE_BLOCK; i++)
            zeros += block[i] * 0;
    }
    if (isnan(zeros))
        write_block(keys, page, slot, 0, (float[CACHE_BLOCK]){NAN});
}

static pyllm_status walk_slots(struct walk *walk, const struct cache_layer *layer, struct range slots) {
    pyllm_cache_type type = walk->sequence->cache->type;
    char *page = walk->mirrors[layer->pool].parts[layer->device];
    int kinds = layer->is_latent ? 1 : 2;
    size_t bytes = 0;
    for (int kind = 0; kind < kinds; kind++)
        bytes += layer->heads * (slots.end - slots.first) * vector_bytes(sheet_of(layer, type, 0, kind));
    TRY(begin_piece(walk, bytes));
    char *vector = walk->buffer;
    for (int index = 0; index < layer->heads * kinds; index++) {
        struct sheet sheet = sheet_of(layer, type, index / kinds, index % kinds);
        for (int slot = slots.first; slot < slots.end; slot++, vector += vector_bytes(sheet)) {
            walk->is_saving ? load_vector(sheet, page, slot, vector) : store_vector(sheet, page, slot, vector);
            if (!walk->is_saving && layer->device && index % kinds)
                spoil_key_unless_finite(sheet_of(layer, type, index / kinds, false), sheet, page, slot);
        }
    }
    return end_piece(walk, bytes);
}

static pyllm_status walk_page(struct walk *walk, int number) {
    const pyllm_sequence *sequence = walk->sequence;
    struct range slots[MAX_POOLS];
    int32_t origin = number * PAGE_TOKENS;
    EACH_POOL(pool, sequence) {
        slots[pool] = (struct range){larger(earliest_position(sequence, pool) - origin, 0),
                                     smaller(sequence->length - origin, PAGE_TOKENS)};
        if (slots[pool].first < slots[pool].end)
            TRY(mirror_open(&walk->mirrors[pool], sequence->cache, sequence->tables[pool].pages[number],
                            walk->is_saving));
    }
    EACH_CACHE_WRITE(node, walk->graph) {
        struct range own = slots[node->cache_layer.pool];
        if (own.first < own.end)
            TRY(walk_slots(walk, &node->cache_layer, own));
    }
    EACH_POOL(pool, sequence) {
        if (!walk->is_saving && slots[pool].first < slots[pool].end)
            TRY(mirror_write_back(&walk->mirrors[pool], sequence->cache));
    }
    return PYLLM_OK;
}

/* It is stored as [heads, size, columns], and held as [heads, groups, size, group]. */
struct state_shape {
    int64_t heads, size, columns, group;
};

static struct state_shape shape_of_state(const pyllm_tensor *node) {
    const pyllm_neighbours_options *neighbours = &node->options.neighbours;
    if (node->op == PYLLM_OP_NEIGHBOURS && !neighbours->after)
        return (struct state_shape){1, neighbours->before, row_elements(node->inputs[0]),
                                    row_elements(node->inputs[0])};
    if (is_scan(node))
        return (struct state_shape){row_vectors(node), last_size(scan_keys(node)), last_size(node), STATE_GROUP};
    return (struct state_shape){0, 0, 0, 0};
}

static pyllm_status walk_state(struct walk *walk, const pyllm_tensor *node, struct state_shape shape) {
    size_t bytes = shape.heads * shape.size * shape.columns * sizeof(float);
    TRY(begin_piece(walk, bytes));
    float *held = (float *)walk->mirrors[STATE_POOL].parts[node->device] + node->state_offset;
    for (int64_t head = 0; head < shape.heads; head++) {
        for (int64_t column = 0; column < shape.columns; column += shape.group) {
            size_t run = smaller(shape.group, shape.columns - column) * sizeof(float);
            for (int64_t index = 0; index < shape.size; index++, held += shape.group) {
                float *stored = (float *)walk->buffer + (head * shape.size + index) * shape.columns + column;
                if (walk->is_saving)
                    memcpy(stored, held, run);
                else
                    memcpy(memset(held, 0, shape.group * sizeof(float)), stored, run);
            }
        }
    }
    return end_piece(walk, bytes);
}

static pyllm_status walk_contents(struct walk *walk) {
    const pyllm_sequence *sequence = walk->sequence;
    for (int number = 0; sequence->cache->layout.pool_count && number < page_end(sequence->length); number++)
        TRY(walk_page(walk, number));
    if (!sequence->state)
        return PYLLM_OK;
    TRY(mirror_open(&walk->mirrors[STATE_POOL], sequence->cache, sequence->state, walk->is_saving));
    for (int index = 0; index < walk->graph->count; index++) {
        struct state_shape shape = shape_of_state(walk->graph->tensors[index]);
        if (shape.size)
            TRY(walk_state(walk, walk->graph->tensors[index], shape));
    }
    return walk->is_saving ? PYLLM_OK : mirror_write_back(&walk->mirrors[STATE_POOL], sequence->cache);
}

static pyllm_status save(struct walk *walk) {
    EACH_CACHE_WRITE(node, walk->graph) {
        TRY(begin_piece(walk, sizeof(int32_t)));
        *(int32_t *)walk->buffer = earliest_position(walk->sequence, node->cache_layer.pool);
        TRY(end_piece(walk, sizeof(int32_t)));
    }
    return walk_contents(walk);
}

static pyllm_status restore(struct walk *walk, pyllm_sequence *sequence, int32_t length) {
    int32_t floors[MAX_POOLS];
    bool is_known[MAX_POOLS] = {false};
    EACH_CACHE_WRITE(node, walk->graph) {
        TRY(begin_piece(walk, sizeof(int32_t)));
        int pool = node->cache_layer.pool;
        int32_t floor = *(int32_t *)walk->buffer, kept = sequence->cache->layout.pools[pool].kept;
        REQUIRE(floor >= larger(length - kept, 0) && floor <= (kept < INT32_MAX ? length : 0) &&
                    (!is_known[pool] || floor == floors[pool]),
                "a layer's keys start at position %d, which does not fit its window", floor);
        floors[pool] = floor;
        is_known[pool] = true;
    }
    TRY(sequence_allocate(sequence, length, floors));
    return walk_contents(walk);
}

static pyllm_status finish(struct walk *walk, pyllm_status status) {
    for (int pool = 0; pool <= STATE_POOL; pool++)
        mirror_free(&walk->mirrors[pool]);
    free(walk->buffer);
    return status;
}

pyllm_status pyllm_sequence_save(const pyllm_sequence *sequence, const pyllm_graph *graph, pyllm_stream *write,
                                 void *user) {
    TRY(check_idle_sequence(sequence, graph));
    struct walk walk = {sequence, graph, write, user, .is_saving = true};
    return finish(&walk, save(&walk));
}

pyllm_status pyllm_sequence_restore(pyllm_sequence *sequence, const pyllm_graph *graph, int32_t length,
                                    pyllm_stream *read, void *user) {
    TRY(check_idle_sequence(sequence, graph));
    REQUIRE(sequence->length == 0, "only an empty sequence can be restored");
    REQUIRE(length >= 0 && length <= MAX_SEQUENCE_TOKENS, "a sequence holds from 0 to %d tokens, not %d",
            MAX_SEQUENCE_TOKENS, length);
    struct walk walk = {sequence, graph, read, user, .is_saving = false};
    pyllm_status status = finish(&walk, restore(&walk, sequence, length));
    if (status != PYLLM_OK)
        pyllm_sequence_rewind(sequence, 0);
    return status;
}
