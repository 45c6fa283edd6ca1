// Streams a key head's pages through shared memory: for each span the chunks of its keys, then those of its values.
#pragma once

#include "cuda/kernels/attention_tiles.cuh"

// With heads of 128 halves, a whole span is in flight at once.
constexpr int CHUNKS_IN_FLIGHT = 4, ATTENTION_THREADS = 128;

template <typename Element> class ChunkStream {
  public:
    static constexpr int COLUMNS = CHUNK_WIDTH / sizeof(Element);

    // Of the positions outside `wanted`, which may have no page or stale data, it gives zeros.
    DEVICE ChunkStream(const cache_layer &from, char *const *table, int head, range wanted, int first_span,
                       int span_step)
        : layer(from), pages(table), key_head(head), positions(wanted), span(first_span), step(span_step) {
        while (fetched < CHUNKS_IN_FLIGHT - 1)
            fetch();
    }

    // All of a block's threads call this together. The chunk stays until they do so again.
    DEVICE const char *next() {
        wait_for_copies<CHUNKS_IN_FLIGHT - 2>();
        __syncthreads();
        fetch();
        return buffer(fetched);
    }

  private:
    const cache_layer &layer;
    char *const *pages;
    int key_head;
    range positions;
    int span, step, column = 0; // of the next chunk to fetch
    bool is_value = false;
    unsigned fetched = 0;

    static DEVICE char *buffer(unsigned number) { return shared_memory() + number % CHUNKS_IN_FLIGHT * CHUNK_BYTES; }

    DEVICE void fetch() {
        if (int64_t(span) * SPAN < positions.end) {
            copy_chunk(buffer(fetched));
            if ((column += COLUMNS) >= (is_value ? layer.value_size : layer.key_size)) {
                span += is_value ? step : 0;
                is_value = !is_value;
                column = 0;
            }
        }
        commit_copies();
        fetched++;
    }

    DEVICE void copy_chunk(char *chunk) const {
        constexpr int PIECES = CHUNK_WIDTH / 16;
        int piece = thread_number() % PIECES, own_column = column + piece * (COLUMNS / PIECES);
        int stride = is_value ? value_stride(&layer) : key_stride(&layer);
        int64_t offset = own_column + (is_value ? value_offset(&layer, key_head, 0) : key_offset(&layer, key_head, 0));
        if (own_column >= stride)
            return;
        UNROLLED
        for (int row = 0; row < SPAN; row += PAGE_TOKENS) {
            int first = span * SPAN + row, number = max(min(first, positions.end - 1), positions.first) / PAGE_TOKENS;
            const Element *page = reinterpret_cast<const Element *>(pages[number]) + offset;
            UNROLLED
            for (int done = 0; done < PAGE_TOKENS; done += ATTENTION_THREADS / PIECES) {
                int slot = done + thread_number() / PIECES;
                copy_async<16>(chunk + (row + slot) * CHUNK_STRIDE + 16 * piece, page + slot * stride,
                               first + slot >= positions.first && first + slot < positions.end);
            }
        }
    }
};
