// Describes a batch to a GPU: its sequences, their pages there, and each token's place.
#include "cuda/program.hpp"

static float *state_on(int device, const page *state) {
    return state ? reinterpret_cast<float *>(state->parts[device]) : nullptr;
}

// Appends to the parcel, whose pages start at `start`.
static void add_tables(const pyllm_sequence &memory, int device, Parcel &parcel, size_t start,
                       int (&tables)[MAX_POOLS]) {
    for (int pool = 0; pool < memory.cache->layout.pool_count; pool++) {
        const struct page_table &table = memory.tables[pool];
        if (!memory.cache->layout.pools[pool].parts[device].keys.blocks)
            continue;
        size_t offset = parcel.add<char *>(nullptr, table.end - table.first);
        tables[pool] = int((offset - start) / sizeof(char *)) - table.first;
        for (int index = table.first; index < table.end; index++, offset += sizeof(char *))
            parcel.at<char *>(offset) = table.pages[index]->parts[device];
    }
}

// The page tables come last, so that where anything starts follows from the counts.
Step send_step(queue &owner, const step &host, const std::vector<Partials> &partials, Parcel &parcel, Buffer &buffer) {
    int tokens = host.row_counts[PYLLM_ROWS_TOKENS], outputs = host.row_counts[PYLLM_ROWS_OUTPUTS];
    parcel.clear();
    parcel.add<Sequence>(nullptr, host.sequence_count);
    size_t positions = parcel.add(host.positions, tokens), owners = parcel.add(host.sequence_of, tokens);
    size_t output_rows = parcel.add(host.output_rows, outputs);
    int stateful = tokens && host.sequences[0].memory->cache->layout.state_floats[owner.device] ? tokens : 0;
    size_t states = parcel.add<float *>(nullptr, stateful + 1), pages = parcel.add<char *>(nullptr, 0);
    for (int row = 0; row < stateful; row++)
        parcel.at<float *>(states + row * sizeof(float *)) = state_on(owner.device, host.states[row]);
    for (int index = 0; index < host.sequence_count; index++) {
        const pyllm_sequence &memory = *host.sequences[index].memory;
        Sequence sequence = {host.sequences[index].first_row, host.sequences[index].token_count, memory.length};
        sequence.partials = partials[index];
        sequence.old_state = state_on(owner.device, memory.state);
        for (int pool = 0; pool < MAX_POOLS; pool++)
            sequence.floors[pool] = memory.tables[pool].floor;
        add_tables(memory, owner.device, parcel, pages, sequence.tables[0]);
        if (memory.source) {
            sequence.source_length = memory.source->length;
            add_tables(*memory.source, owner.device, parcel, pages, sequence.tables[1]);
        }
        parcel.at<Sequence>(index * sizeof sequence) = sequence;
    }
    char *memory = buffer.reserve(parcel.size());
    parcel.send(owner, memory);

    Step sent = {{1, tokens, outputs}, host.sequence_count, host.cache_type};
    sent.sequences = reinterpret_cast<Sequence *>(memory);
    sent.positions = reinterpret_cast<int *>(memory + positions);
    sent.sequence_of = reinterpret_cast<int *>(memory + owners);
    sent.output_rows = reinterpret_cast<int *>(memory + output_rows);
    sent.states = reinterpret_cast<float **>(memory + states);
    sent.pages = reinterpret_cast<char **>(memory + pages);
    return sent;
}
