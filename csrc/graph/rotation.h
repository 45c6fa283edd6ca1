/* How a layer's keys depend on their positions, found from the graph, so that no model has to say it. */
#pragma once

#include "graph/graph.h"

struct rotation {
    const pyllm_tensor *rope; /* NULL if the keys have no rotated part */
    int64_t first_column;
};

/* For a graph that passes pyllm_graph_check_shift(). */
struct rotation rotation_of(const pyllm_tensor *cache_write);
float frequency_of(struct rotation rotation, int pair);

INLINE int pair_count(struct rotation rotation) { return rotation.rope ? last_size(rotation.rope->inputs[1]) : 0; }
