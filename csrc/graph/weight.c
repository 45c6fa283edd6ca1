#include "graph/weight.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/status.h"
#include "graph/backend.h"
#include "quant/codec.h"
#include "quant/segment.h"

pyllm_status pyllm_weight_create(pyllm_type type, int rank, const int64_t *shape, pyllm_weight **result) {
    if (!is_weight_type(type))
        return FAIL(PYLLM_UNSUPPORTED, "weight: type %d is not supported", type);
    TRY(check_shape("weight", rank, shape, INT64_C(1) << 44));
    int64_t columns = rank > 0 ? shape[rank - 1] : 1, rows = rank > 1 ? shape[rank - 2] : 1;
    int64_t matrices = product(shape, rank - 2);
    REQUIRE(larger(matrices, larger(rows, columns)) <= MAX_ROW_ELEMENTS, "weight: an axis is too long");
    REQUIRE(pyllm_row_bytes(type, columns), "weight: %" PRId64 " columns are not a whole number of %s blocks", columns,
            pyllm_type_name(type));

    pyllm_weight *weight = malloc(sizeof *weight);
    if (!weight)
        return FAIL_NO_MEMORY("a weight");
    *weight = (pyllm_weight){{.type = type, .rank = rank}, .matrices = matrices, .rows = rows, .columns = columns};
    for (int axis = 0; axis < rank; axis++)
        weight->layout.shape[axis] = shape[axis];
    *result = weight;
    return PYLLM_OK;
}

void pyllm_weight_free(pyllm_weight *weight) {
    if (weight)
        free(weight->name);
    free(weight);
}

pyllm_status pyllm_weight_place(pyllm_weight *weight, int device) {
    TRY(check_device(device));
    REQUIRE(!weight->data, "weight: it already has its data");
    weight->device = device;
    return PYLLM_OK;
}

int pyllm_weight_device(const pyllm_weight *weight) { return weight->device; }

size_t pyllm_weight_gpu_bytes(const pyllm_weight *weight) {
    return gpu_allocation_bytes(weight->matrices *
                                gpu_matrix_bytes(weight->layout.type, weight->rows, weight->columns));
}

static pyllm_status check_data(const pyllm_weight *weight, size_t bytes) {
    size_t expected = weight->matrices * weight->rows * pyllm_row_bytes(weight->layout.type, weight->columns);
    REQUIRE(!weight->data, "weight: it already has its data");
    REQUIRE(bytes == expected, "weight: %s takes %zu bytes, not %zu", describe(&weight->layout).text, expected, bytes);
    return PYLLM_OK;
}

pyllm_status pyllm_weight_borrow(pyllm_weight *weight, const void *data, size_t bytes) {
    TRY(check_data(weight, bytes));
    REQUIRE(weight->device == PYLLM_CPU, "weight: one that is placed on a GPU has to be packed");
    weight->data = data;
    return PYLLM_OK;
}

pyllm_status pyllm_weight_pack(pyllm_weight *weight, pyllm_backend *backend, const void *data, size_t bytes) {
    TRY(check_data(weight, bytes));
    if (weight->device == PYLLM_CPU)
        return backend->interface->pack(backend, weight, data, bytes);
    char *packed;
    TRY(open_queue(&backend->queues, weight->device));
    TRY(gpu->pack(backend->queues.on[weight->device], weight, data, &packed));
    weight->data = packed;
    return PYLLM_OK;
}

void weight_decode_row(const pyllm_weight *weight, int64_t matrix, int64_t row, float *values) {
    pyllm_type type = weight->layout.type;
    int height = weight->panel_height;
    if (!height) {
        size_t offset = (matrix * weight->rows + row) * pyllm_row_bytes(type, weight->columns);
        decode_row(type, weight->data + offset, values, weight->columns);
        return;
    }
    int64_t index = matrix * panels_per_matrix(weight, height) + row / height;
    const char *panel = weight->data + index * panel_bytes(type, weight->columns, height);
    for (int64_t column = 0; column < weight->columns; column += LARGEST_BLOCK) {
        char piece[LARGEST_BLOCK * sizeof(float)];
        int64_t count = smaller(LARGEST_BLOCK, weight->columns - column);
        panel_read_row(type, panel + panel_bytes(type, column, height), height, row % height, piece,
                       pyllm_row_bytes(type, count));
        decode_row(type, piece, values + column, count);
    }
}
