/* Numbers that the graph and every backend agree on. */
#pragma once

/* Normalising divides the chosen experts' weights by at least this. */
#define SMALLEST_ROUTING_TOTAL 0x1p-14f

enum { MAX_BATCH_TOKENS = 1 << 20 };

/* A GPU keeps each column of a scan's state in the registers of a warp. */
enum { LONGEST_GPU_STATE = 512 };
