/* The samplers are written for a team of threads that all follow the same path, and share out only their loops.
 *
 * On the CPU a team is one thread, and all of this folds away. On a GPU it is a block: the kernel defines TEAMED and
 * these functions, and then includes the samplers' sources. */
#pragma once

#include "base/common.h"

#ifndef TEAMED
#define TEAMED
#define TEAM_IS_ONE_THREAD

INLINE int team_size(void) { return 1; }
INLINE int team_rank(void) { return 0; }
INLINE void team_wait(void) {}

INLINE int64_t team_sum(int64_t own) { return own; }
INLINE double team_sum_reals(double own) { return own; }
INLINE int64_t team_sum_before(UNUSED int64_t own) { return 0; } /* of the lower ranks */

/* Atomic within the team. */
INLINE void team_increment(int32_t *place) { ++*place; }
INLINE void team_raise(int32_t *place, int32_t value) { *place = larger(*place, value); }

INLINE int32_t team_exchange(int32_t *place, int32_t value) {
    int32_t old = *place;
    *place = value;
    return old;
}
#endif

/* A loop whose turns are shared out. The team waits before and after it, so what it writes can be read anywhere else.
 */
#define TOGETHER(index, count)                                                   \
    for (bool is_due = (team_wait(), true); is_due; team_wait(), is_due = false) \
        for (int32_t index = team_rank(); index < (count); index += team_size())
