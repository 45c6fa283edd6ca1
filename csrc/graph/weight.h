/* Weights: a stack of matrices, as the file has them, interleaved into panels, or in segments on a GPU. */
#pragma once

#include "quant/panel.h"

struct pyllm_weight {
    pyllm_layout layout;
    int64_t matrices, rows, columns;
    int device;
    const char *data;
    int panel_height; /* 0: row after row */
    char *name;
};

INLINE int64_t panels_per_matrix(const pyllm_weight *weight, int height) { return divide_up(weight->rows, height); }

void weight_decode_row(const pyllm_weight *weight, int64_t matrix, int64_t row, float *values);
