/* What the files of one instruction set's build share. */
#pragma once

#include "cpu/instruction_set.h"
#include "cpu/kernels/functions.h"

/* Gives a symbol the prefix of its instruction set, which the build defines as ISA_PREFIX. */
#define ISA(name) JOIN(ISA_PREFIX, name)
#define JOIN(prefix, name) JOIN_EXPANDED(prefix, name)
#define JOIN_EXPANDED(prefix, name) prefix##_##name

/* Two vectors of rows: each broadcast of an activation then feeds two products. */
enum { PANEL_VECTORS = 2, PANEL_HEIGHT = PANEL_VECTORS * LANES };

row_function ISA(binary), ISA(unary), ISA(sum), ISA(norm), ISA(softmax), ISA(round);
row_function ISA(rope_table), ISA(rope), ISA(cache_write);

typedef void resolve_function(struct kernel *kernel, int64_t max_rows);
resolve_function ISA(resolve_matmul), ISA(resolve_attention), ISA(resolve_expanded_attention), ISA(resolve_route);
resolve_function ISA(resolve_group_norm), ISA(resolve_scan), ISA(resolve_sample);
extern const struct selection ISA(selection);
search_function ISA(search);

/* Copies `count` floats, times `scale`. */
INLINE void scale_vector(const float *source, float scale, float *target, int count) {
    EACH_VECTOR(i, lanes, count) { store_lanes(target + i, load_lanes(source + i, lanes) * scale, lanes); }
}

/* Writes `columns` columns of a panel from `height` rows that are `row_stride` bytes apart, and prefetches as
 * many bytes from `upcoming` on. */
void ISA(interleave)(pyllm_type type, const char *rows, size_t row_stride, int height, int64_t columns, char *panel,
                     const char *upcoming);

int64_t ISA(probe_products)(pyllm_type type);
void ISA(probe_reads)(const char *data, size_t bytes, bool several_streams);
