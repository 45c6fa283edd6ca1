// Describes a stage of by-row ops to kernels/chain.cu.
#include <algorithm>
#include <set>

#include "cuda/program.hpp"

static Operand operand_of(const pyllm_tensor *tensor, const pyllm_tensor *node) {
    const storage &place = root_of(tensor)->storage;
    Operand operand = {};
    if (place.in_scratch)
        operand.scratch_offset =
            place.scratch_offset + (tensor->op == PYLLM_OP_VIEW ? tensor->view_offset * sizeof(float) : 0);
    else
        operand.rows = rows_of(tensor);
    operand.is_plain = is_dense(tensor) && row_elements(tensor) == row_elements(node);
    for (int axis = 0; axis < node->layout.rank && tensor->layout.rank <= node->layout.rank; axis++)
        operand.strides[axis] = broadcast_stride(tensor, node->layout.rank, axis);
    return operand;
}

static RowOp describe_op(queue &owner, const kernel &from) {
    const pyllm_tensor *node = from.node;
    RowOp op = {node->op, node->layout.rows, node->layout.type};
    op.rank = node->layout.rank;
    std::copy_n(node->layout.shape, op.rank, op.shape);
    op.elements = row_elements(node);
    op.options = node->options;
    op.result = operand_of(node, node);
    for (int index = node->op == PYLLM_OP_GATHER; index < 2 && node->inputs[index]; index++) {
        op.inputs[index] = operand_of(node->inputs[index], node);
        op.input_elements[index] = row_elements(node->inputs[index]);
    }
    if (node->op == PYLLM_OP_SUM || node->op == PYLLM_OP_CONCAT) {
        const pyllm_layout &input = node->inputs[0]->layout;
        int axis = node->options.axis;
        op.axis_size = input.shape[axis];
        op.inner = product(input.shape + axis + 1, input.rank - axis - 1);
    }
    if (node->op == PYLLM_OP_CACHE_WRITE)
        op.layer = node->cache_layer;
    if (node->op == PYLLM_OP_NEIGHBOURS)
        op.state_offset = node->state_offset;
    if (node->op == PYLLM_OP_MOE_ROUTE)
        op.workspace = {static_cast<char *>(from.workspace), int64_t(workspace_bytes(&from, 1))};
    if (node->op == PYLLM_OP_GATHER)
        op.lookup = {matrices_of(node->inputs[0]->weight), owner.alarm_for(node)};
    return op;
}

static bool is_elementwise(pyllm_op op) {
    return (op >= PYLLM_OP_ADD && op <= PYLLM_OP_GELU) || op == PYLLM_OP_COPY || op == PYLLM_OP_TO_FLOAT ||
           op == PYLLM_OP_ROUND;
}

Chain describe_chain(queue &owner, const stage &from, std::vector<RowOp> &ops) {
    Chain chain = {nullptr, from.count};
    chain.is_sliceable = true;
    std::set<const pyllm_tensor *> written, written_since_barrier;
    for (const kernel *each = from.kernels; each < from.kernels + from.count; each++) {
        const pyllm_tensor *node = each->node;
        RowOp op = describe_op(owner, *each);
        chain.is_sliceable &= is_elementwise(op.op);
        EACH_INPUT(index, node) {
            const pyllm_tensor *root = root_of(node->inputs[index]);
            op.waits |= written_since_barrier.count(root);
            chain.is_sliceable &=
                !written.count(root) || (op.inputs[index].is_plain && row_elements(root) == op.elements);
        }
        if (op.waits)
            written_since_barrier.clear();
        written.insert(node);
        written_since_barrier.insert(node);

        // A thread usually takes four elements of a result. These two can use one for each element of their input.
        int width =
            op.op == PYLLM_OP_CACHE_WRITE || op.op == PYLLM_OP_MOE_ROUTE ? 4 * op.input_elements[0] : op.elements;
        chain.widest = larger(chain.widest, width);
        chain.row_kinds |= 1 << op.rows;
        if (node->storage.in_scratch)
            chain.scratch_bytes = larger(chain.scratch_bytes, node->storage.scratch_offset + row_bytes(node));
        ops.push_back(op);
    }
    return chain;
}
