/* Builds relu(weight @ x), and runs it on two rows, with no Python at all. A callback prints the product. */
#include <pyllm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(pyllm_status status) {
    if (status != PYLLM_OK) {
        fprintf(stderr, "%s\n", pyllm_last_error());
        exit(1);
    }
}

static bool print_product(void *user, pyllm_eval_phase phase, pyllm_node *node) {
    if (phase == PYLLM_EVAL_SHOW)
        pyllm_print_node(node);
    return strcmp(node->name, user) == 0;
}

int main(void) {
    const float matrix[2][3] = {{1, 2, 3}, {-1, 0, 1}}, inputs[2][3] = {{1, 1, 1}, {4, 0, 1}};
    float results[2][2];

    pyllm_backend *backend;
    pyllm_weight *weight;
    check(pyllm_cpu_backend_create(NULL, 0, &backend));
    check(pyllm_weight_create(PYLLM_F32, 2, (int64_t[]){2, 3}, &weight));
    check(pyllm_weight_pack(weight, backend, matrix, sizeof matrix));

    pyllm_graph *graph;
    pyllm_tensor *operands[2], *y;
    check(pyllm_graph_create(&graph));
    check(pyllm_use_weight(graph, weight, &operands[0]));
    check(pyllm_input(graph, &(pyllm_layout){PYLLM_F32, PYLLM_ROWS_TOKENS, 1, {3}}, &operands[1]));
    check(pyllm_apply(PYLLM_OP_MATMUL, operands, 2, NULL, &y));
    check(pyllm_name(y, "product", &y));
    check(pyllm_apply(PYLLM_OP_RELU, &y, 1, NULL, &y));

    pyllm_plan *plan;
    pyllm_cache *cache;
    pyllm_sequence *sequence;
    pyllm_plan_options options = {2, &y, 1, .on_eval = print_product, .user = "product"};
    check(pyllm_plan_create(graph, backend, &options, &plan));
    check(pyllm_cache_create(graph, backend, (pyllm_cache_type){PYLLM_F16, PYLLM_F16}, 1 << 20, &cache));
    check(pyllm_sequence_create(cache, &sequence));

    pyllm_batch batch = {1, &sequence, (int32_t[]){2}, .inputs = (const void *[]){inputs},
                         .outputs = (void *[]){results}};
    check(pyllm_plan_run(plan, &batch, NULL));
    printf("relu: %g %g, %g %g\n", results[0][0], results[0][1], results[1][0], results[1][1]);

    pyllm_sequence_free(sequence);
    pyllm_cache_free(cache);
    pyllm_plan_free(plan);
    pyllm_graph_free(graph);
    pyllm_weight_free(weight);
    pyllm_backend_free(backend);
    return 0;
}
