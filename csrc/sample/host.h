/* Checks what a row is to sample, and does that on the CPU, as the tail of a graph or on its own. */
#pragma once

#include "graph/backend.h"
#include "sample/scratch.h"
#include "sample/selection.h"

pyllm_status check_sampling(const pyllm_sampling *sampling);

/* PYLLM_OP_SAMPLE, for a backend whose kernels are host code. */
void sample_row(const struct selection *selection, const pyllm_tensor *node, struct row row);
