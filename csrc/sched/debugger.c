/* What a debugger stops at, and what it calls. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "graph/ops.h"

enum { CORNER = 3 };

__attribute__((noinline)) void pyllm_breakpoint(const char *name, pyllm_node *node) {
    __asm__ volatile("" : : "r"(name), "r"(node) : "memory"); /* keeps the call, and lets a debugger change values */
}

/* Element `index` of a row, counted as if the row had no gaps. */
static double element(const pyllm_node *node, int64_t row, int64_t index) {
    int64_t offset = row * node->row_stride;
    for (int axis = node->layout.rank - 1; axis >= 0; index /= node->layout.shape[axis--])
        offset += index % node->layout.shape[axis] * node->strides[axis];
    return node->layout.type == PYLLM_I32 ? (double)((int32_t *)node->data)[offset] : ((float *)node->data)[offset];
}

static void print_statistics(const pyllm_node *node, int64_t size) {
    double least = INFINITY, most = -INFINITY, sum = 0, squares = 0;
    int64_t finite = 0;
    for (int64_t index = 0; index < node->rows * size; index++) {
        double value = element(node, index / size, index % size);
        if (!isfinite(value))
            continue;
        least = value < least ? value : least;
        most = value > most ? value : most;
        sum += value, squares += value * value, finite++;
    }
    printf("  min %.6g, max %.6g, mean %.6g, rms %.6g, %" PRId64 " not finite\n", least, most, sum / finite,
           sqrt(squares / finite), node->rows * size - finite);
}

/* The index after `index` among the first and the last few of `count`. It prints `gap` for those between. */
static int64_t next_corner(int64_t index, int64_t count, const char *gap) {
    if (index + 1 != CORNER || count <= 2 * CORNER)
        return index + 1;
    fputs(gap, stdout);
    return count - CORNER;
}

void pyllm_print_node(const pyllm_node *node) {
    printf("%s = %s(", node->name, op_table[node->tensor->op].name);
    EACH_INPUT(index, node->tensor) {
        const pyllm_tensor *input = root_of(node->tensor->inputs[index]);
        printf("%s%s", index ? ", " : "", pyllm_tensor_name(input) ?: describe(&input->layout).text);
    }
    printf("): %s\n", describe(&node->layout).text);
    int64_t size = product(node->layout.shape, node->layout.rank);
    if (node->data)
        print_statistics(node, size);
    for (int64_t row = 0; row < node->rows; row = next_corner(row, node->rows, "  ...\n")) {
        if (node->layout.rows)
            printf("  sequence %" PRId64 ", position %d:", node->sequences[row], node->positions[row]);
        for (int64_t index = 0; index < size; index = next_corner(index, size, " ..."))
            printf(" %.6g", element(node, row, index));
        putchar('\n');
    }
    fflush(stdout);
}
