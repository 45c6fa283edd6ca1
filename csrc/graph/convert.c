/* Passes over whole weights at load time, shared among a backend's threads. */
#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>

#include "base/status.h"
#include "graph/backend.h"
#include "quant/codec.h"

/* Rows are whole blocks, so the data can be cut into pieces with no regard to them. */
enum { PIECE = 16 * LARGEST_BLOCK };

struct pass {
    pyllm_type source_type, target_type;
    const char *source;
    char *target;
    int64_t elements;
    _Atomic int64_t first_non_finite;
};

static int64_t decode_piece(const struct pass *pass, int64_t piece, float *values) {
    int64_t count = smaller(PIECE, pass->elements - piece * PIECE);
    decode_row(pass->source_type, pass->source + pyllm_row_bytes(pass->source_type, piece * PIECE), values, count);
    return count;
}

static void convert_piece(void *context, int64_t piece, UNUSED int thread) {
    const struct pass *pass = context;
    float values[PIECE];
    int64_t count = decode_piece(pass, piece, values);
    encode_row(pass->target_type, values, pass->target + pyllm_row_bytes(pass->target_type, piece * PIECE), count);
}

static void check_piece(void *context, int64_t piece, UNUSED int thread) {
    struct pass *pass = context;
    float values[PIECE];
    int64_t count = decode_piece(pass, piece, values), good = 0;
    while (good < count && isfinite(values[good]))
        good++;
    int64_t found = piece * PIECE + good, first = pass->first_non_finite;
    while (good < count && found < first && !atomic_compare_exchange_weak(&pass->first_non_finite, &first, found))
        continue;
}

static pyllm_status check_rows(pyllm_type type, int64_t rows, int64_t columns) {
    if (!is_weight_type(type))
        return FAIL(PYLLM_UNSUPPORTED, "type %d is not supported", type);
    TRY(check_shape("convert", 2, (int64_t[]){rows, columns}, INT64_C(1) << 44));
    REQUIRE(pyllm_row_bytes(type, columns), "%" PRId64 " columns are not a whole number of %s blocks", columns,
            pyllm_type_name(type));
    return PYLLM_OK;
}

pyllm_status pyllm_convert_rows(pyllm_backend *backend, pyllm_type source_type, const void *source,
                                pyllm_type target_type, void *target, int64_t rows, int64_t columns) {
    TRY(check_rows(source_type, rows, columns));
    TRY(check_rows(target_type, rows, columns));
    if (!can_encode(target_type))
        return FAIL(PYLLM_UNSUPPORTED, "there is no encoder for %s", pyllm_type_name(target_type));
    struct pass pass = {source_type, target_type, source, target, .elements = rows * columns};
    pool_run(backend->pool, convert_piece, &pass, divide_up(pass.elements, PIECE));
    return PYLLM_OK;
}

pyllm_status pyllm_find_non_finite_row(pyllm_backend *backend, pyllm_type type, const void *data, int64_t rows,
                                       int64_t columns, int64_t *row) {
    TRY(check_rows(type, rows, columns));
    struct pass pass = {type, .source = data, .elements = rows * columns, .first_non_finite = INT64_MAX};
    pool_run(backend->pool, check_piece, &pass, divide_up(pass.elements, PIECE));
    *row = pass.first_non_finite == INT64_MAX ? -1 : pass.first_non_finite / columns;
    return PYLLM_OK;
}
