// Takes each row's samplers to the GPU, and brings back only what was asked for.
#include <cstddef>
#include <utility>

#include "cuda/program.hpp"

namespace {

// Builds a parcel whose pointers are right once it is at `base`. It runs twice, first to find its size.
struct Packer {
    Parcel &parcel;
    uintptr_t base;
    size_t room = 0; // for results, after the parcel, which is `size` long
    size_t size = 0;

    template <typename Item> Item *add(const Item *items, int64_t count) {
        return items && count > 0 ? reinterpret_cast<Item *>(base + parcel.add(items, count)) : nullptr;
    }

    template <typename Item> Item *add_room(const Item *wanted, int64_t count) {
        return wanted ? reinterpret_cast<Item *>(base + size + std::exchange(room, room + count * sizeof(Item)))
                      : nullptr;
    }

    // Also notes how much of the history it looks at.
    pyllm_sampler add_sampler(pyllm_sampler sampler, int vocabulary_size, int &window) {
        if (sampler.kind == PYLLM_SAMPLER_MASK)
            sampler.mask = add(sampler.mask, divide_up(vocabulary_size, 32));
        if (sampler.kind == PYLLM_SAMPLER_BIAS)
            sampler.bias = {sampler.bias.count, add(sampler.bias.tokens, sampler.bias.count),
                            add(sampler.bias.values, sampler.bias.count)};
        if (sampler.kind == PYLLM_SAMPLER_PENALTIES)
            window = larger(window, sampler.penalties.window);
        if (sampler.kind == PYLLM_SAMPLER_DRY) {
            window = larger(window, sampler.dry.window);
            sampler.dry.breakers =
                add(sampler.dry.breakers, int64_t(sampler.dry.breaker_count) * sampler.dry.breaker_width);
        }
        return sampler;
    }

    pyllm_sampling add_sampling(const pyllm_sampling &host) {
        pyllm_sampling sampling = host;
        int window = 0, vocabulary_size = host.vocabulary_size;
        size_t samplers = parcel.add(host.samplers, host.sampler_count);
        sampling.samplers = reinterpret_cast<pyllm_sampler *>(base + samplers);
        for (int index = 0; index < host.sampler_count; index++) {
            pyllm_sampler sampler = add_sampler(host.samplers[index], vocabulary_size, window);
            parcel.at<pyllm_sampler>(samplers + index * sizeof sampler) = sampler;
        }
        sampling.history_length = smaller(window, host.history_length);
        sampling.history = add(host.history + host.history_length - sampling.history_length, sampling.history_length);
        sampling.scored_tokens = add(host.scored_tokens, host.score_count);
        sampling.scores = add(host.scores, host.score_count);
        sampling.all_scores = add_room(host.all_scores, vocabulary_size);
        sampling.candidate_tokens = add_room(host.candidate_tokens, vocabulary_size);
        sampling.candidate_logits = add_room(host.candidate_logits, vocabulary_size);
        return sampling;
    }

    void add_all(pyllm_sampling *const *samplings, int count) {
        parcel.clear();
        parcel.add<pyllm_sampling>(nullptr, count);
        for (int row = 0; row < count; row++) {
            pyllm_sampling sampling = add_sampling(*samplings[row]);
            parcel.at<pyllm_sampling>(row * sizeof sampling) = sampling;
        }
    }
};

template <typename Item> void fetch(queue &owner, Item *target, const Item *source, size_t count) {
    if (source)
        owner.download({reinterpret_cast<char *>(target), count * sizeof(Item), 0, 1},
                       reinterpret_cast<const char *>(source));
}

} // namespace

void sample(queue &owner, const kernel &sampler, const step &host, Parcel &parcel, Buffer &buffer) {
    int count = host.row_counts[PYLLM_ROWS_OUTPUTS], vocabulary_size = last_size(sampler.node->inputs[0]);
    if (count == 0)
        return;
    Packer measured = {parcel, 0};
    measured.add_all(host.samplings, count);
    size_t size = round_up(parcel.size(), 16);
    char *memory = buffer.reserve(size + measured.room);
    Packer{parcel, uintptr_t(memory), 0, size}.add_all(host.samplings, count);
    parcel.send(owner, memory);

    launch_sampler(owner.target(),
                   {vocabulary_size, rows_of(sampler.node->inputs[0]), rows_of(sampler.node),
                    static_cast<char *>(sampler.workspace)},
                   reinterpret_cast<pyllm_sampling *>(memory), count);

    constexpr size_t RESULTS = offsetof(pyllm_sampling, fault); // and all that follows it
    for (int row = 0; row < count; row++) {
        pyllm_sampling &target = *host.samplings[row], &sent = parcel.at<pyllm_sampling>(row * sizeof sent);
        fetch(owner, reinterpret_cast<char *>(&target) + RESULTS, memory + row * sizeof sent + RESULTS,
              sizeof sent - RESULTS);
        fetch(owner, target.scored_tokens, sent.scored_tokens, sent.score_count);
        fetch(owner, target.scores, sent.scores, sent.score_count);
        fetch(owner, target.all_scores, sent.all_scores, vocabulary_size);
        fetch(owner, target.candidate_tokens, sent.candidate_tokens, vocabulary_size);
        fetch(owner, target.candidate_logits, sent.candidate_logits, vocabulary_size);
    }
}
