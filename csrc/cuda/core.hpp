// The core's own structures, which the host code translates for the kernels.
#pragma once

#include "cuda/kernels/kernels.hpp"

extern "C" {
#include "base/machine.h"
#include "base/status.h"
#include "graph/backend.h"
#include "graph/scan.h"
#include "sample/scratch.h"
}

inline Rows rows_of(const pyllm_tensor *tensor) {
    if (!tensor)
        return {};
    return {static_cast<char *>(tensor_row(tensor, 0, nullptr)), int64_t(root_of(tensor)->storage.row_stride)};
}

inline Matrices matrices_of(const pyllm_weight *weight) {
    pyllm_type type = weight->layout.type;
    return {weight->data,
            type,
            int(weight->matrices),
            int(weight->rows),
            int(weight->columns),
            gpu_stride(type, weight->columns),
            gpu_matrix_bytes(type, weight->rows, weight->columns)};
}
