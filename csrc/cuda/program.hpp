// The stages of a plan on one GPU, as launches.
#pragma once

#include <array>
#include <functional>
#include <map>

#include "cuda/queue.hpp"

using Launch = std::function<void(Target, const Step &)>;

struct program {
    program(queue &on, const stage *stages, int count);

    queue &owner;

    void begin_step(const step &host);
    void run(int first_stage, int end_stage, const step &host);

  private:
    // All that a launch's arguments and shape depend on.
    using Key = std::array<intptr_t, 9>;
    using Replay = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

    struct Stage {
        std::vector<Launch> launches;
        const kernel *sampler = nullptr;
    };

    struct Splits {
        std::vector<Partials> of_sequences;
        int count = 0, most_spans = 1;
        float *memory = nullptr;
    };

    std::vector<Stage> stages;
    int64_t partial_floats_per_span = 0; // for one token, in the largest layer
    Buffer ops, description, partials, samplings;
    Parcel parcel;
    Step current = {};
    std::map<Key, std::map<int, Replay>> replays; // and then by the first stage
    std::map<int, Replay> *current_replays = nullptr;
    bool captures;

    Splits choose_splits(const step &host);
    void choose_replays();
    void launch(int first_stage, int end_stage);
    void capture(int first_stage, int end_stage, Replay &replay);
};

// chains.cpp: appends the stage's ops, and describes all but where they will be.
Chain describe_chain(queue &owner, const stage &chain, std::vector<RowOp> &ops);

// wide.cpp
size_t workspace_bytes(const kernel *kernel, int64_t max_rows);
std::vector<Launch> describe_wide_stage(queue &owner, const stage &wide);

// step.cpp: sends the batch to the GPU.
Step send_step(queue &owner, const step &host, const std::vector<Partials> &partials, Parcel &parcel, Buffer &buffer);

// sampling.cpp: sends each row's samplers, runs them, and asks for their results.
void sample(queue &owner, const kernel &sampler, const step &host, Parcel &parcel, Buffer &buffer);
