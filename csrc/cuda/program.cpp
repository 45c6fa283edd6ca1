#include "cuda/program.hpp"

#include <cstdlib>
#include <utility>

// With more tokens than this, launching costs little beside the work, and attention has enough to do without a split.
constexpr int FEW_TOKENS = 64;
constexpr size_t MOST_REPLAYED_SHAPES = 64;
constexpr int64_t MOST_PARTIAL_BYTES = 256 << 20;

program::program(queue &on, const stage *all, int count)
    : owner(on), stages(count), ops(on, "a plan"), description(on, "a step's page tables"), partials(on, "attention"),
      samplings(on, "sampling") {
    const char *graphs = getenv("PYLLM_CUDA_GRAPHS");
    captures = !graphs || strcmp(graphs, "0");
    std::vector<RowOp> row_ops;
    std::vector<std::pair<int, Chain>> chains;
    for (int number = 0; number < count; number++) {
        const stage &from = all[number];
        if (from.device != owner.device || from.kind == OP_TRANSFER)
            continue;
        if (from.kind == OP_BY_ROW)
            chains.emplace_back(number, describe_chain(owner, from, row_ops));
        else
            stages[number].launches = describe_wide_stage(owner, from);
        for (const kernel *each = from.kernels; each < from.kernels + from.count; each++) {
            const pyllm_tensor *node = each->node;
            if (node->op == PYLLM_OP_SAMPLE)
                stages[number].sampler = each;
            if (node->op == PYLLM_OP_ATTENTION || node->op == PYLLM_OP_EXPANDED_ATTENTION)
                partial_floats_per_span =
                    larger(partial_floats_per_span, row_vectors(node) * partial_floats(node->cache_layer));
        }
    }
    size_t bytes = row_ops.size() * sizeof(RowOp);
    char *memory = ops.reserve(bytes);
    owner.upload(memory, {reinterpret_cast<char *>(row_ops.data()), bytes, 0, 1});
    const RowOp *next = reinterpret_cast<RowOp *>(memory);
    for (auto &[number, chain] : chains) {
        chain.ops = std::exchange(next, next + chain.count);
        stages[number].launches = {[own = chain](Target target, const Step &step) { launch_chain(target, step, own); }};
    }
}

// Splitting attention over its spans changes no bits, so it is simply left out where there is no room for it.
program::Splits program::choose_splits(const step &host) {
    Splits splits = {std::vector<Partials>(host.sequence_count)};
    int64_t used = 0, slot_bytes = partial_floats_per_span * sizeof(float);
    for (int index = 0; index < host.sequence_count && slot_bytes; index++) {
        const pyllm_sequence *memory = host.sequences[index].memory;
        int64_t tokens = host.sequences[index].token_count;
        int spans = divide_up(larger(memory->length + tokens, memory->source ? memory->source->length : 0), SPAN);
        if (spans == 1 || tokens > FEW_TOKENS || (used + tokens * spans) * slot_bytes > MOST_PARTIAL_BYTES)
            continue;
        splits.of_sequences[index] = {int(used), spans};
        used += tokens * spans;
        splits.count++;
        while (splits.most_spans < spans) // in powers of two, so that a replay lasts
            splits.most_spans *= 2;
    }
    try {
        splits.memory = reinterpret_cast<float *>(partials.reserve(used * slot_bytes));
    } catch (const Failure &failure) {
        if (failure.status != PYLLM_OUT_OF_MEMORY)
            throw;
        return {std::vector<Partials>(host.sequence_count)};
    }
    return splits;
}

// A shape is captured when it comes a second time, because many never do.
void program::choose_replays() {
    const int *rows = current.row_counts;
    current_replays = nullptr;
    if (rows[PYLLM_ROWS_TOKENS] > FEW_TOKENS || !captures)
        return;
    Key key = {rows[PYLLM_ROWS_TOKENS], rows[PYLLM_ROWS_OUTPUTS],   current.sequence_count,
               current.cache_type.keys, current.cache_type.values,  current.split_count,
               current.most_spans,      intptr_t(current.partials), intptr_t(current.sequences)};
    if (auto known = replays.find(key); known != replays.end()) {
        current_replays = &known->second;
        return;
    }
    if (replays.size() == MOST_REPLAYED_SHAPES)
        replays.clear();
    replays[key];
}

void program::begin_step(const step &host) {
    const Splits splits = choose_splits(host);
    current = send_step(owner, host, splits.of_sequences, parcel, description);
    current.split_count = splits.count;
    current.most_spans = splits.most_spans;
    current.partials = splits.memory;
    choose_replays();
}

void program::launch(int first_stage, int end_stage) {
    for (int number = first_stage; number < end_stage; number++)
        for (const Launch &each : stages[number].launches)
            each(owner.target(), current);
}

void program::capture(int first_stage, int end_stage, Replay &replay) {
    Owned<cudaGraph_t, cudaGraphDestroy> graph;
    cudaStream_t stream = owner.target().stream;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "start capturing a graph");
    try {
        launch(first_stage, end_stage);
    } catch (...) {
        tolerate(cudaStreamEndCapture(stream, &graph.handle));
        throw;
    }
    check(cudaStreamEndCapture(stream, &graph.handle), "capture a graph");
    check(cudaGraphInstantiate(&replay.handle, graph, 0), "prepare a graph");
}

void program::run(int first_stage, int end_stage, const step &host) {
    const kernel *sampler = stages[first_stage].sampler;
    if (current_replays && !sampler) {
        Replay &replay = (*current_replays)[first_stage];
        try {
            if (!replay && captures)
                capture(first_stage, end_stage, replay);
        } catch (const Failure &) { // Graphs only save time. If the fault is the device's, plain launches meet it too.
            captures = false;
        }
        if (replay)
            return check(cudaGraphLaunch(replay, owner.target().stream), "replay a graph");
    }
    launch(first_stage, end_stage);
    if (sampler)
        sample(owner, *sampler, host, parcel, samplings);
}
