/* Replays a plan on a batch: check, reserve pages, compute, then commit or undo. */
#include "base/machine.h"
#include "base/status.h"
#include "graph/ops.h"
#include "sample/host.h"
#include "sched/plan.h"

static const double SECONDS_BETWEEN_POLLS = 0.1;

static pyllm_status check_sequence(const pyllm_graph *graph, const pyllm_sequence *sequence) {
    int32_t block = graph->memory.block;
    REQUIRE(layouts_agree(&sequence->cache->layout, &graph->memory), "batch: the cache was made for another graph");
    if (graph->source_memory.pool_count)
        REQUIRE(sequence->source && layouts_agree(&sequence->source->cache->layout, &graph->source_memory),
                "batch: a sequence lacks the source that the graph attends to");
    REQUIRE(block < PYLLM_WHOLE_SEQUENCE || !sequence->length,
            "batch: each token sees all of its sequence, so a sequence cannot be continued");
    REQUIRE(sequence->length % block == 0,
            "batch: each token sees all of its block of %d, so a sequence of %d tokens cannot be continued", block,
            sequence->length);
    return PYLLM_OK;
}

static pyllm_status check_batch(const pyllm_plan *plan, const pyllm_batch *batch) {
    int64_t tokens = 0;
    REQUIRE(batch->sequence_count >= 0, "batch: the sequence count is negative");
    for (int index = 0; index < batch->sequence_count; index++) {
        REQUIRE(batch->sequences[index]->cache == batch->sequences[0]->cache,
                "batch: the sequences belong to different caches");
        const struct queues *queues = batch->sequences[index]->cache->queues;
        REQUIRE(!queues || queues == &plan->backend->queues, "batch: the cache was made for another backend");
        TRY(check_sequence(plan->graph, batch->sequences[index]));
        REQUIRE(batch->token_counts[index] >= 1, "batch: a sequence has no tokens");
        tokens += batch->token_counts[index];
    }
    REQUIRE(tokens <= plan->max_tokens, "batch: the plan takes at most %d tokens", plan->max_tokens);
    REQUIRE(batch->output_row_count >= 0 && batch->output_row_count <= plan->max_outputs,
            "batch: the plan gives at most %d output rows", plan->max_outputs);
    for (int index = 0; index < batch->output_row_count; index++)
        REQUIRE(batch->output_rows[index] >= 0 && batch->output_rows[index] < tokens,
                "batch: output row %d is not one of its tokens", batch->output_rows[index]);
    for (int index = 0; index < batch->mark_count; index++)
        REQUIRE(batch->marks[index] > (index ? batch->marks[index - 1] : -1) && batch->marks[index] < tokens,
                "batch: the marks must be some of its tokens, in ascending order");
    for (int index = 0; plan->sampled && index < batch->output_row_count; index++) {
        const pyllm_sampling *sampling = batch->samplings ? batch->samplings[index] : NULL;
        REQUIRE(sampling && sampling->vocabulary_size == last_size(plan->sampled->inputs[0]),
                "batch: output row %d has no sampling for this vocabulary", index);
        TRY(check_sampling(sampling));
    }
    return PYLLM_OK;
}

static pyllm_status claim_sequences(const pyllm_batch *batch) {
    for (int index = 0; index < batch->sequence_count; index++) {
        if (batch->sequences[index]->in_step) {
            while (index-- > 0)
                batch->sequences[index]->in_step = false;
            return FAIL(PYLLM_INVALID_ARGUMENT, "batch: a sequence appears twice, or is in a step already");
        }
        batch->sequences[index]->in_step = true;
    }
    return PYLLM_OK;
}

static void bind(pyllm_tensor *tensor, const void *data) {
    if (tensor)
        tensor->storage = (struct storage){(char *)data, .row_stride = tensor->layout.rows ? row_bytes(tensor) : 0};
}

static pyllm_status reserve_states(const pyllm_batch *batch, struct step *step) {
    const int32_t *mark = batch->marks;
    for (int32_t row = 0, first = 0, marks_left = batch->mark_count; row < step->row_counts[PYLLM_ROWS_TOKENS]; row++) {
        const struct step_sequence *sequence = sequence_of(step, row);
        bool is_marked = marks_left > 0 && *mark == row;
        if (is_marked)
            mark++, marks_left--;
        if (!is_marked && row + 1 < sequence->first_row + sequence->token_count)
            continue;
        struct page *state;
        TRY(sequence_reserve_state(batch->sequences[step->sequence_of[row]], step->positions[row] + 1, &state));
        while (first <= row)
            step->states[first++] = state;
    }
    return PYLLM_OK;
}

static pyllm_status prepare_step(pyllm_plan *plan, const pyllm_batch *batch) {
    struct step *step = &plan->step;
    int32_t row = 0;
    for (int index = 0; index < batch->sequence_count; index++) {
        pyllm_sequence *sequence = batch->sequences[index];
        int32_t count = batch->token_counts[index];
        TRY(sequence_reserve(sequence, count));
        step->cache_type = sequence->cache->type;
        plan->sequences[index] = (struct step_sequence){row, count, sequence};
        for (int32_t offset = 0; offset < count; offset++, row++) {
            plan->positions[row] = sequence->length + offset;
            plan->sequence_of[row] = index;
        }
    }
    step->sequence_count = batch->sequence_count;
    step->row_counts[PYLLM_ROWS_NONE] = 1;
    step->row_counts[PYLLM_ROWS_TOKENS] = row;
    step->row_counts[PYLLM_ROWS_OUTPUTS] = batch->output_row_count;
    step->output_rows = batch->output_rows;
    step->samplings = batch->samplings;
    step->bad_index = NULL;
    for (int index = 0; index < plan->input_count; index++)
        bind(plan->inputs[index], batch->inputs[index]);
    for (int index = 0; index < plan->output_count; index++)
        bind(plan->outputs[index], batch->outputs[index]);
    return row && batch->sequences[0]->cache->page_bytes[STATE_POOL] ? reserve_states(batch, step) : PYLLM_OK;
}

/* A GPU is given as many stages at once as it can replay together. */
static int end_of_run(const pyllm_plan *plan, int first, int sampling_stage) {
    const struct stage *stages = plan->stages;
    int end = first + 1;
    if (stages[first].device == PYLLM_CPU || stages[first].kind == OP_TRANSFER || first == sampling_stage ||
        plan->times)
        return end;
    while (end < plan->stage_count && end != sampling_stage && stages[end].device == stages[first].device &&
           stages[end].kind != OP_TRANSFER)
        end++;
    return end;
}

static pyllm_status run_stages(pyllm_plan *plan, int first, int end) {
    const struct stage *stage = &plan->stages[first];
    if (stage->kind == OP_TRANSFER)
        return run_transfers(plan, stage);
    if (stage->device != PYLLM_CPU)
        return gpu->run(plan->programs[stage->device], first, end, &plan->step);
    plan->backend->interface->run(plan->backend, stage, &plan->step);
    const pyllm_tensor *failed = plan->step.bad_index;
    REQUIRE(!failed, "%s", pyllm_describe_bad_index(failed).text);
    return PYLLM_OK;
}

static pyllm_status time_stage(pyllm_plan *plan, int stage) {
    plan->times[stage][0] = monotonic_seconds();
    pyllm_status status = finish_on_gpus(plan, run_stages(plan, stage, stage + 1));
    plan->times[stage][1] = monotonic_seconds();
    return status;
}

static pyllm_status compute(pyllm_plan *plan, const pyllm_batch *batch, const pyllm_hooks *hooks) {
    int shown = batch->unobserved && plan->on_eval ? plan->watch_count : 0; /* a debugger sees every step */
    if (shown < plan->watch_count)
        label_rows(plan, batch);
    double last_poll = monotonic_seconds();
    int sampling_stage = plan->sampled ? plan->notes[plan->sampled->index].stage : -1;
    TRY(begin_on_gpus(plan));
    for (int stage = 0, end; stage < plan->stage_count; stage = end) {
        if (stage == sampling_stage && hooks->before_sampling && !hooks->before_sampling(hooks->user))
            return FAIL(PYLLM_CANCELLED, "the step was stopped before sampling");
        end = end_of_run(plan, stage, sampling_stage);
        TRY(plan->times ? time_stage(plan, stage) : run_stages(plan, stage, end));
        for (; shown < plan->watch_count && plan->watches[shown].stage < end; shown++)
            TRY(show_watch(plan, &plan->watches[shown]));
        if (hooks->keep_going && monotonic_seconds() - last_poll > SECONDS_BETWEEN_POLLS) {
            if (!hooks->keep_going(hooks->user))
                return FAIL(PYLLM_CANCELLED, "the step was interrupted");
            last_poll = monotonic_seconds();
        }
    }
    return PYLLM_OK;
}

pyllm_status pyllm_plan_run(pyllm_plan *plan, const pyllm_batch *batch, const pyllm_hooks *hooks) {
    TRY(check_batch(plan, batch));
    TRY(claim_sequences(batch));
    pyllm_status status = prepare_step(plan, batch);
    if (status == PYLLM_OK)
        status = compute(plan, batch, hooks ? hooks : &(pyllm_hooks){0});
    if (status != PYLLM_OK || !batch->more_follows || batch->output_row_count)
        status = finish_on_gpus(plan, status);
    for (int index = 0; index < batch->sequence_count; index++)
        sequence_commit(batch->sequences[index], status == PYLLM_OK ? batch->token_counts[index] : 0);
    return status;
}
