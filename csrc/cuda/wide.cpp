// Describes the ops that have kernels of their own.
#include <algorithm>

#include "cuda/program.hpp"

// The queries in the latent space, and then the results there.
static int64_t latent_row_bytes(const pyllm_tensor *node, bool with_results) {
    const cache_layer &layer = node->cache_layer;
    return row_vectors(node) * (layer.key_size + with_results * layer.value_size) * sizeof(float);
}

size_t workspace_bytes(const kernel *kernel, int64_t max_rows) {
    const pyllm_tensor *node = kernel->node, *first = node->inputs[0];
    switch (node->op) {
    case PYLLM_OP_MOE_ROUTE: return max_rows * ROUTING_LISTS * row_bytes(first);
    case PYLLM_OP_EXPERT_MATMUL: return grouping_bytes(first->weight->matrices, max_rows * row_vectors(node));
    case PYLLM_OP_EXPANDED_ATTENTION: return max_rows * latent_row_bytes(node, true);
    case PYLLM_OP_SAMPLE: return smaller(max_rows, MOST_SAMPLING_BLOCKS) * sampling_scratch_bytes(last_size(first));
    default: return 0;
    }
}

static Product describe_product(queue &owner, const kernel &from) {
    const pyllm_tensor *node = from.node, *x = node->inputs[1];
    const pyllm_weight *weight = node->inputs[0]->weight;
    bool is_chosen = node->op == PYLLM_OP_EXPERT_MATMUL;
    return {is_chosen                  ? Product::BY_CHOICE
            : weight->layout.rank == 3 ? Product::BY_HEAD
                                       : Product::ONE_MATRIX,
            matrices_of(weight),
            node->layout.rows,
            int(row_vectors(node)),
            rows_of(x),
            rows_of(node),
            rows_of(node->inputs[2]),
            row_vectors(x) > 1 ? int64_t(pyllm_row_bytes(x->layout.type, weight->columns)) : 0,
            is_chosen ? owner.alarm_for(node) : Alarm{},
            static_cast<char *>(from.workspace)};
}

static bool can_share_launch(const Product &a, const Product &b) {
    return a.kind == b.kind && a.weights.type == b.weights.type && a.weights.count == b.weights.count &&
           a.rows == b.rows && a.vectors == b.vectors && a.choices.data == b.choices.data;
}

static Attention describe_attention(const pyllm_tensor *node) {
    Attention attention = {node->cache_layer, node->options.scores, int(row_vectors(node))};
    attention.queries = rows_of(node->inputs[0]);
    attention.result = rows_of(node);
    if (node->op == PYLLM_OP_ATTENTION) {
        attention.sinks = reinterpret_cast<float *>(rows_of(node->inputs[2]).data);
        attention.bias = reinterpret_cast<float *>(rows_of(node->inputs[3]).data);
        attention.reach = node->inputs[3] ? last_size(node->inputs[3]) / 2 : 0;
    }
    return attention;
}

static ExpandedAttention describe_expanded_attention(const kernel &from) {
    const pyllm_tensor *node = from.node;
    ExpandedAttention attention = {describe_attention(node), matrices_of(node->inputs[2]->weight),
                                   matrices_of(node->inputs[3]->weight), rows_of(node->inputs[0]), rows_of(node)};
    char *workspace = static_cast<char *>(from.workspace);
    attention.latent.queries = {workspace, latent_row_bytes(node, true)};
    attention.latent.result = {workspace + latent_row_bytes(node, false), latent_row_bytes(node, true)};
    return attention;
}

static Scan describe_scan(const pyllm_tensor *node) {
    const pyllm_tensor *keys = scan_keys(node);
    Scan scan = {node->op,
                 node->op == PYLLM_OP_LINEAR_ATTENTION && node->options.read_first,
                 int(row_vectors(node)),
                 int(last_size(node)),
                 int(last_size(keys)),
                 int(row_vectors(node) / row_vectors(keys)),
                 int(last_size(node->inputs[3])),
                 node->state_offset};
    std::transform(node->inputs, node->inputs + MAX_INPUTS, scan.inputs, rows_of);
    scan.result = rows_of(node);
    return scan;
}

static GroupNorm describe_group_norm(const pyllm_tensor *node) {
    return {int(row_vectors(node)), int(last_size(node)), node->options.epsilon, rows_of(node->inputs[0]),
            rows_of(node)};
}

template <typename Description>
static Launch launcher(void (*launch)(Target, const Step &, const Description &), Description description) {
    return [=](Target target, const Step &step) { launch(target, step, description); };
}

std::vector<Launch> describe_wide_stage(queue &owner, const stage &wide) {
    std::vector<Launch> launches;
    std::vector<std::vector<Product>> sets;
    auto add_product = [&](const Product &product) {
        for (std::vector<Product> &set : sets)
            if (set.size() < MOST_PRODUCTS && can_share_launch(set[0], product))
                return set.push_back(product);
        sets.push_back({product});
    };
    for (const kernel *each = wide.kernels; each < wide.kernels + wide.count; each++) {
        const pyllm_tensor *node = each->node;
        switch (node->op) {
        case PYLLM_OP_MATMUL:
        case PYLLM_OP_EXPERT_MATMUL: add_product(describe_product(owner, *each)); break;
        case PYLLM_OP_ATTENTION: launches.push_back(launcher(launch_attention, describe_attention(node))); break;
        case PYLLM_OP_EXPANDED_ATTENTION:
            launches.push_back(launcher(launch_expanded_attention, describe_expanded_attention(*each)));
            break;
        case PYLLM_OP_SSM_SCAN:
        case PYLLM_OP_LINEAR_ATTENTION: launches.push_back(launcher(launch_scan, describe_scan(node))); break;
        case PYLLM_OP_GROUP_NORM: launches.push_back(launcher(launch_group_norm, describe_group_norm(node))); break;
        default: break; // sampling is described in each step
        }
    }
    for (const std::vector<Product> &set : sets)
        launches.push_back(
            [set](Target target, const Step &step) { launch_products(target, step, set.data(), set.size()); });
    return launches;
}
