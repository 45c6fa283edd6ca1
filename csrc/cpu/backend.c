/* The tuned CPU backend: chooses an instruction set, and packs weights for it. */
#include <string.h>

#include "base/machine.h"
#include "base/status.h"
#include "cpu/instruction_set.h"

extern const struct instruction_set avx512_kernels, avx_vnni_kernels, avx2_kernels, neon_kernels, portable_kernels;
extern const struct instruction_set avx512_emulated_kernels, avx_vnni_emulated_kernels;

static bool always(void) { return true; }

/* Best first. */
static const struct choice {
    const char *name;
    bool (*is_available)(void);
    const struct instruction_set *kernels;
} choices[] = {
#ifdef HAVE_avx512
    {"avx512", machine_has_avx512_vnni, &avx512_kernels},
#endif
#ifdef HAVE_avx_vnni
    {"avx_vnni", machine_has_avx_vnni, &avx_vnni_kernels},
#endif
#ifdef HAVE_neon
    {"neon", machine_has_neon_dot, &neon_kernels},
#endif
#ifdef HAVE_avx2
    {"avx2", machine_has_avx2, &avx2_kernels},
#endif
    {"portable", always, &portable_kernels},
#ifdef HAVE_avx512_emulated
    {"avx512_emulated", machine_has_avx2, &avx512_emulated_kernels},
    {"avx_vnni_emulated", machine_has_avx2, &avx_vnni_emulated_kernels},
#endif
};

static const struct choice *available_choice(int index) {
    for (size_t position = 0; position < sizeof choices / sizeof *choices; position++)
        if (choices[position].is_available() && index-- == 0)
            return &choices[position];
    return NULL;
}

const char *pyllm_instruction_set(int index) {
    const struct choice *choice = available_choice(index);
    return choice ? choice->name : NULL;
}

static pyllm_status resolve(const pyllm_backend *backend, struct kernel *kernel, int64_t max_rows) {
    const struct instruction_set *kernels = backend->details;
    const pyllm_tensor *node = kernel->node;
    if (node->op == PYLLM_OP_MATMUL || node->op == PYLLM_OP_EXPERT_MATMUL) {
        int height = node->inputs[0]->weight->panel_height;
        REQUIRE(!height || height == kernels->panel_height, "%s: the weight was packed for another instruction set",
                pyllm_op_name(node->op));
    }
    kernels->resolve(kernel, max_rows);
    return PYLLM_OK;
}

struct packing {
    const struct instruction_set *kernels;
    const pyllm_weight *weight;
    const char *source;
    char *panels;
};

static void pack_panel(void *context, int64_t index, UNUSED int thread) {
    const struct packing *packing = context;
    const pyllm_weight *weight = packing->weight;
    int height = packing->kernels->panel_height;
    int64_t matrix = index / panels_per_matrix(weight, height),
            row = index % panels_per_matrix(weight, height) * height;
    size_t offset = (matrix * weight->rows + row) * pyllm_row_bytes(weight->layout.type, weight->columns);
    char *panel = packing->panels + index * panel_bytes(weight->layout.type, weight->columns, height);
    packing->kernels->interleave(weight, packing->source + offset, smaller(height, weight->rows - row), panel);
}

static pyllm_status pack(pyllm_backend *backend, pyllm_weight *weight, const void *data, UNUSED size_t bytes) {
    const struct instruction_set *kernels = backend->details;
    int height = kernels->panel_height;
    int64_t count = weight->matrices * panels_per_matrix(weight, height);
    char *panels = arena_allocate(&backend->weights, count * panel_bytes(weight->layout.type, weight->columns, height));
    if (!panels)
        return FAIL_NO_MEMORY("a weight; repack=False runs a model from its file");
    pool_run(backend->pool, pack_panel, &(struct packing){kernels, weight, data, panels}, count);
    weight->data = panels;
    weight->panel_height = height;
    return PYLLM_OK;
}

pyllm_status pyllm_cpu_backend_create(const char *instruction_set, int threads, pyllm_backend **backend) {
    static const struct backend_interface interface = {resolve, run_on_host, pack};
    const struct choice *choice;
    for (int index = 0; (choice = available_choice(index)); index++)
        if (!instruction_set || strcmp(instruction_set, choice->name) == 0)
            break;
    if (!choice)
        return FAIL(PYLLM_UNSUPPORTED, "the instruction set '%s' is unknown, or this processor lacks it",
                    instruction_set);
    TRY(backend_create(&interface, choice->name, threads ? threads : pyllm_default_threads(), backend));
    (*backend)->details = choice->kernels;
    (*backend)->selection = choice->kernels->selection;
    (*backend)->search = choice->kernels->search;
    return PYLLM_OK;
}
