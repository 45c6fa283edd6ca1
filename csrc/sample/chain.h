/* Runs a row's chain of samplers, as the tail of a graph or on its own. */
#pragma once

#include "graph/backend.h"
#include "sample/selection.h"

pyllm_status check_sampling(const pyllm_sampling *sampling);

size_t sampling_scratch_bytes(int32_t vocabulary_size);

/* PYLLM_OP_SAMPLE, for a backend whose kernels are host code. */
void sample_row(const struct selection *selection, const pyllm_tensor *node, struct row row);
