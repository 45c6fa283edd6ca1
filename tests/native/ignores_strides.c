/* A GPU backend with a planted fault, for `pyllm diff` to find: its copy kernel takes every input to have no gaps. */
#include <dlfcn.h>

#include "graph/backend.h"

static struct gpu_interface sound, faulty;

static pyllm_status compile(struct queue *queue, const struct stage *stages, int count, struct program **program) {
    for (const struct stage *stage = stages; stage < stages + count; stage++) {
        for (int index = 0; stage->device != PYLLM_CPU && index < stage->count; index++) {
            pyllm_tensor *input = stage->kernels[index].node->inputs[0];
            for (int axis = 0; stage->kernels[index].node->op == PYLLM_OP_COPY && axis < input->layout.rank; axis++)
                input->strides[axis] = product(input->layout.shape + axis + 1, input->layout.rank - axis - 1);
        }
    }
    return sound.compile(queue, stages, count, program);
}

const struct gpu_interface *pyllm_cuda_interface(void) {
    gpu_entry *entry = (gpu_entry *)dlsym(dlopen(EMULATOR, RTLD_NOW), "pyllm_cuda_interface");
    sound = faulty = *entry();
    faulty.compile = compile;
    return &faulty;
}
