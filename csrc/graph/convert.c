/* Passes over whole weights, shared among a backend's threads. */
#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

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

struct quantizing {
    struct pass pass;
    search_function *encode;
    struct search search;
    const float *importance; /* of each column, and then round again for SEARCH_VALUES more */
    int64_t columns;
};

static void quantize_piece(void *context, int64_t piece, UNUSED int thread) {
    const struct quantizing *job = context;
    float values[PIECE];
    int64_t count = decode_piece(&job->pass, piece, values);
    memset(values + count, 0, (PIECE - count) * sizeof *values);
    for (int64_t done = 0; done < count; done += SEARCH_VALUES) {
        int64_t first = piece * PIECE + done;
        job->encode(&job->search, values + done, job->importance ? job->importance + first % job->columns : NULL,
                    smaller(SEARCH_VALUES, count - done), job->pass.target + pyllm_row_bytes(job->search.type, first));
    }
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

/* Scales it to a mean of 1, which keeps sums in range, and lets no column count for nothing. All zeros give NULL. */
static pyllm_status prepare_importance(const float *importance, int64_t columns, float **prepared) {
    double total = 0;
    for (int64_t column = 0; column < columns; column++) {
        REQUIRE(isfinite(importance[column]) && importance[column] >= 0,
                "the importance of column %" PRId64 " is negative or not finite", column);
        total += importance[column];
    }
    if (total == 0)
        return PYLLM_OK;
    if (!(*prepared = malloc((columns + SEARCH_VALUES) * sizeof **prepared)))
        return FAIL_NO_MEMORY("the importance of a matrix's columns");
    for (int64_t index = 0; index < columns + SEARCH_VALUES; index++)
        (*prepared)[index] = importance[index % columns] / total * columns + 1e-5;
    return PYLLM_OK;
}

pyllm_status pyllm_quantize_rows(pyllm_backend *backend, pyllm_type source_type, const void *source,
                                 pyllm_type target_type, void *target, int64_t rows, int64_t columns,
                                 const float *importance) {
    TRY(check_rows(source_type, rows, columns));
    TRY(check_rows(target_type, rows, columns));
    if (!pyllm_can_quantize(target_type))
        return FAIL(PYLLM_UNSUPPORTED, "there is no encoder for %s", pyllm_type_name(target_type));
    if (!backend->search)
        return FAIL(PYLLM_UNSUPPORTED, "the %s backend only rounds; quantize on a CPU backend", backend->name);

    struct search search = {.type = target_type, .recipe = recipe_of(target_type)};
    if (has_codebook(target_type) && !(search.neighbours = nearest_entries(target_type)))
        return FAIL_NO_MEMORY("a codebook's table of neighbours");
    float *prepared = NULL;
    if (importance)
        TRY(prepare_importance(importance, columns, &prepared));
    struct quantizing job = {{source_type, target_type, source, target, .elements = rows * columns},
                             backend->search,
                             search,
                             prepared,
                             columns};
    pool_run(backend->pool, quantize_piece, &job, divide_up(rows * columns, PIECE));
    free(prepared);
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
