/* An eval callback that finds the largest value in the residual stream. callback.py attaches it to a context. */
#include <math.h>
#include <pyllm.h>
#include <stdio.h>
#include <string.h>

struct peak {
    float value;
    int32_t position;
    char name[64];
};

bool find_peak(void *user, pyllm_eval_phase phase, pyllm_node *node) {
    if (phase == PYLLM_EVAL_ASK) {
        const char *ending = strrchr(node->name, '.');
        return ending && strcmp(ending, ".out") == 0;
    }
    struct peak *peak = user;
    for (int64_t row = 0; row < node->rows; row++) {
        const float *values = (const float *)node->data + row * node->row_stride;
        for (int64_t i = 0; i < node->layout.shape[0]; i++) {
            float size = fabsf(values[i * node->strides[0]]);
            if (isnan(size))
                return false; /* stops the step, which is then undone */
            if (size > peak->value) {
                *peak = (struct peak){size, node->positions[row], ""};
                snprintf(peak->name, sizeof peak->name, "%s", node->name);
            }
        }
    }
    return true;
}
