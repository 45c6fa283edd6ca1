// Streams a key head's pages through shared memory: for each span the chunks of its keys, then those of its values.
#pragma once

#include "cuda/kernels/attention_tiles.cuh"

// With heads of 128 halves, a whole span is in flight at once.
constexpr int CHUNKS_IN_FLIGHT = 4, ATTENTION_THREADS = 128;

DEVICE int chunk_columns(pyllm_type type) {
    return type == PYLLM_Q4_0 ? 2 * CHUNK_WIDTH : CHUNK_WIDTH / cell_bytes(type);
}

class ChunkStream {
  public:
    const pyllm_cache_type types;

    // Of the positions outside `wanted`, which may have no page or stale data, it gives cells of zeros.
    DEVICE ChunkStream(const cache_layer &from, pyllm_cache_type of, char *const *table, range wanted, int first_span,
                       int span_step)
        : types(of), layer(from), pages(table), positions(wanted), span(first_span), step(span_step) {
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
    range positions;
    int span, step, column = 0; // of the next chunk to fetch
    bool is_value = false;
    unsigned fetched = 0;

    static DEVICE char *buffer(unsigned number) { return shared_memory() + number % CHUNKS_IN_FLIGHT * CHUNK_BYTES; }

    DEVICE void fetch() {
        if (int64_t(span) * SPAN < positions.end) {
            const sheet from = sheet_of(&layer, types, blockIdx.y, is_value);
            copy_chunk(from, buffer(fetched));
            if (is_quantized(from.type))
                copy_scales(from, buffer(fetched));
            if ((column += chunk_columns(from.type)) >= (is_value ? layer.value_size : layer.key_size)) {
                span += is_value ? step : 0;
                is_value = !is_value;
                column = 0;
            }
        }
        commit_copies();
        fetched++;
    }

    // One that is wanted, in place of one that may not exist.
    DEVICE const char *page_of(int position) const {
        return pages[max(min(position, positions.end - 1), positions.first) / PAGE_TOKENS];
    }

    DEVICE void copy_chunk(const sheet &from, char *chunk) const {
        constexpr int PIECES = CHUNK_WIDTH / 16;
        int piece = thread_number() % PIECES, byte = column / chunk_columns(from.type) * CHUNK_WIDTH + 16 * piece;
        int stride = cell_count(from) * cell_bytes(from.type);
        if (byte >= stride)
            return;
        UNROLLED
        for (int row = 0; row < SPAN; row += PAGE_TOKENS) {
            int first = span * SPAN + row;
            const char *cells = page_of(first) + from.offset + byte;
            UNROLLED
            for (int done = 0; done < PAGE_TOKENS; done += ATTENTION_THREADS / PIECES) {
                int slot = done + thread_number() / PIECES;
                copy_async<16>(chunk + (row + slot) * CHUNK_STRIDE + 16 * piece, cells + slot * stride,
                               first + slot >= positions.first && first + slot < positions.end);
            }
        }
    }

    // A thread fills one gap.
    DEVICE void copy_scales(const sheet &from, char *chunk) const {
        static_assert(ATTENTION_THREADS == SPAN);
        int own = 8 * thread_number() / SPAN * CACHE_BLOCK, position = span * SPAN + 8 * thread_number() % SPAN;
        if (own < chunk_columns(from.type) && column + own < from.width)
            copy_async<16>(chunk + thread_number() * CHUNK_STRIDE + CHUNK_WIDTH,
                           page_of(position) +
                               scale_offset(from, (column + own) / CACHE_BLOCK, position % PAGE_TOKENS));
    }
};
