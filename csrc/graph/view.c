/* Views: other shapes and strides over the same memory. Rows stay the outermost axis, so a view never mixes them. */
#include <inttypes.h>
#include <string.h>

#include "base/status.h"
#include "graph/graph.h"

/* A view of all of `x`, for the caller to narrow. */
static pyllm_status start_view(const char *op, const pyllm_tensor *x, pyllm_tensor *view) {
    REQUIRE(x->layout.type == PYLLM_F32 || x->layout.type == PYLLM_I32, "%s: needs F32 or I32, not %s", op,
            describe(&x->layout).text);
    TRY(check_has_values(op, x));
    *view = (pyllm_tensor){.op = PYLLM_OP_VIEW, .layout = x->layout};
    view->inputs[0] = (pyllm_tensor *)root_of(x);
    view->view_offset = x->op == PYLLM_OP_VIEW ? x->view_offset : 0;
    memcpy(view->strides, x->strides, sizeof view->strides);
    return PYLLM_OK;
}

pyllm_status alias(const pyllm_tensor *x, pyllm_tensor **result) {
    pyllm_tensor view;
    TRY(start_view("name", x, &view));
    return graph_append(x->graph, &view, result);
}

static pyllm_status set_shape(const char *op, pyllm_layout *layout, int rank, const int64_t *shape) {
    TRY(check_shape(op, rank, shape, MAX_ROW_ELEMENTS));
    layout->rank = rank;
    for (int axis = 0; axis < rank; axis++)
        layout->shape[axis] = shape[axis];
    return PYLLM_OK;
}

static bool has_axis(const pyllm_tensor *x, int axis) { return axis >= 0 && axis < x->layout.rank; }

pyllm_status pyllm_reshape(pyllm_tensor *x, int rank, const int64_t *shape, pyllm_tensor **result) {
    if (!is_dense(x))
        TRY(pyllm_apply(PYLLM_OP_COPY, &x, 1, NULL, &x));
    pyllm_tensor view;
    TRY(start_view("reshape", x, &view));
    TRY(set_shape("reshape", &view.layout, rank, shape));
    REQUIRE(row_elements(&view) == row_elements(x), "reshape: %s does not fit %s", describe(&x->layout).text,
            describe(&view.layout).text);
    set_dense_strides(&view);
    return graph_append(x->graph, &view, result);
}

pyllm_status pyllm_broadcast(pyllm_tensor *x, int rank, const int64_t *shape, pyllm_tensor **result) {
    pyllm_tensor view;
    TRY(start_view("broadcast", x, &view));
    TRY(set_shape("broadcast", &view.layout, rank, shape));
    bool fits = rank >= x->layout.rank;
    for (int axis = 0; fits && axis < x->layout.rank; axis++)
        fits = x->layout.shape[axis] == 1 || x->layout.shape[axis] == shape[axis + rank - x->layout.rank];
    REQUIRE(fits, "broadcast: %s does not stretch to %s", describe(&x->layout).text, describe(&view.layout).text);
    for (int axis = 0; axis < rank; axis++)
        view.strides[axis] = broadcast_stride(x, rank, axis);
    return graph_append(x->graph, &view, result);
}

pyllm_status pyllm_transpose(pyllm_tensor *x, int first, int second, pyllm_tensor **result) {
    pyllm_tensor view;
    TRY(start_view("transpose", x, &view));
    REQUIRE(has_axis(x, first) && has_axis(x, second), "transpose: %s has no such fixed axes",
            describe(&x->layout).text);
    view.layout.shape[first] = x->layout.shape[second];
    view.layout.shape[second] = x->layout.shape[first];
    view.strides[first] = x->strides[second];
    view.strides[second] = x->strides[first];
    return graph_append(x->graph, &view, result);
}

pyllm_status pyllm_slice(pyllm_tensor *x, int axis, int64_t start, int64_t stop, int64_t step, pyllm_tensor **result) {
    pyllm_tensor view;
    TRY(start_view("slice", x, &view));
    REQUIRE(has_axis(x, axis), "slice: %s has no such fixed axis", describe(&x->layout).text);
    REQUIRE(0 <= start && start < stop && stop <= x->layout.shape[axis] && step >= 1,
            "slice: %" PRId64 ":%" PRId64 ":%" PRId64 " is empty, backwards or outside %s", start, stop, step,
            describe(&x->layout).text);
    step = smaller(step, stop - start);
    view.view_offset += start * x->strides[axis];
    view.layout.shape[axis] = divide_up(stop - start, step);
    view.strides[axis] *= step;
    return graph_append(x->graph, &view, result);
}

pyllm_status pyllm_reinterpret(pyllm_tensor *x, pyllm_type type, pyllm_tensor **result) {
    pyllm_tensor view;
    TRY(start_view("reinterpret", x, &view));
    REQUIRE(type == PYLLM_F32 || type == PYLLM_I32, "reinterpret: the new type must be F32 or I32");
    view.layout.type = type;
    return graph_append(x->graph, &view, result);
}
