/* Runs a row's chain of samplers. */
#pragma once

#include "sample/candidates.h"

/* `scratch` has room for sampling_scratch_bytes(). */
TEAMED struct candidates whole_vocabulary(const struct selection *selection, int32_t size, const float *logits,
                                          void *scratch);

/* Each thread of a team needs its own copy of `sampling`, and finds the results in it. */
TEAMED void run_chain(struct candidates candidates, pyllm_sampling *sampling);
