// Attention over pages, on tensor cores at every batch size.
//
// A block takes 64 queries of one sequence that share a key head, 16 to a warp. Each span of absolute positions gets a
// softmax of its own, and the spans are merged in order. With many queries, a block merges as it goes, in its rows of
// the result, so heads can have any size. With few, the spans go to different blocks, and a second kernel merges them
// with the same arithmetic.
#include "cuda/kernels/attention_chunks.cuh"

namespace {

constexpr int WARP_QUERIES = 16, BLOCK_QUERIES = ATTENTION_THREADS / WARP * WARP_QUERIES, PAIRS = SPAN / 16;
constexpr int MOST_MERGING_THREADS = 512;

// Not yet divided by its total, which is 0 if it is over no positions.
struct Softmax {
    float peak, total;
};

// What becomes of the sums so far, and of the next span's.
struct Merger {
    float kept, added;

    DEVICE float operator()(float merged, float next) const { return fmaf(next, added, merged * kept); }
};

DEVICE Merger merge(Softmax &merged, Softmax next) {
    if (next.total == 0)
        return {1, 0};
    float peak = merged.total == 0 ? next.peak : fmaxf(merged.peak, next.peak);
    Merger merger = {merged.total == 0 ? 0 : expf(merged.peak - peak), expf(next.peak - peak)};
    merged = {peak, merger(merged.total, next.total)};
    return merger;
}

// A sink is a span of its own, with one position and a value of zeros.
DEVICE Softmax start_merging(const Attention &attention, int head) {
    return attention.sinks ? Softmax{attention.sinks[head], 1} : Softmax{0, 0};
}

// A zero's sign would depend on whether empty spans were merged.
DEVICE float conclude(float sum, Softmax merged) { return sum * (1 / merged.total) + 0.0f; }

DEVICE range visible_to(const Attention &attention, const Sequence &sequence, int row) {
    if (attention.layer.is_in_source)
        return {0, sequence.source_length};
    return visible_from(&attention.layer, sequence.length + row - sequence.first_row,
                        sequence.floors[attention.layer.pool], sequence.length + sequence.token_count);
}

DEVICE float *partial_of(const Step &step, const Attention &attention, int row, int head, int span) {
    const Sequence &sequence = sequence_of(step, row);
    int64_t slot = sequence.partials.first + (row - sequence.first_row) * sequence.partials.spans + span;
    return step.partials + (slot * attention.heads + head) * partial_floats(attention.layer);
}

// The queries of one sequence for one key head, by token and then by head. Each sequence's blocks start at a number
// that follows from its first row, and a few blocks between them stay idle.
struct Queries {
    const Attention &attention;
    const Sequence *sequence;
    int group, first, count;

    DEVICE Queries(const Step &step, const Attention &of) : attention(of), group(of.heads / of.layer.heads) {
        auto first_block = [&](int index) -> int {
            return int64_t(step.sequences[index].first_row) * group / BLOCK_QUERIES + index;
        };
        int block = gridDim.x - 1 - blockIdx.x, index = 0; // the longest first
        for (int end = step.sequence_count; end - index > 1;) {
            int middle = (index + end) / 2;
            (first_block(middle) <= block ? index : end) = middle;
        }
        sequence = &step.sequences[index];
        first = (block - first_block(index)) * BLOCK_QUERIES;
        count = min(BLOCK_QUERIES, sequence->token_count * group - first);
    }

    DEVICE int row(int query) const { return sequence->first_row + (first + query) / group; }
    DEVICE int head(int query) const { return blockIdx.y * group + (first + query) % group; }

    // What any of some queries sees.
    DEVICE range visible(int query, int several) const {
        if (query >= count)
            return {0, 0};
        return {visible_to(attention, *sequence, row(query)).first,
                visible_to(attention, *sequence, row(min(query + several, count) - 1)).end};
    }
};

// One of the two queries that a lane has a part in. If the block has too few, it sees nothing.
struct Query {
    int row, head;
    range visible;
    const float *values;
    float magnifier; // a power of two that puts the values high in the range of halves
    Softmax merged;

    DEVICE Query(const Queries &queries, int index)
        : row(queries.row(min(index, queries.count - 1))), head(queries.head(min(index, queries.count - 1))),
          visible(queries.visible(index, 1)), merged(start_merging(queries.attention, head)) {
        int size = queries.attention.layer.key_size, largest = 0;
        values = queries.attention.queries.at(row) + head * size;
        for (int column = fragment_pair(); column < size && visible.end; column += 4)
            largest = max(largest, __float_as_int(fabsf(values[column])));
        int exponent = (across_lanes(largest, Larger(), 4) >> 23) - 127;
        magnifier = __int_as_float((127 + max(-100, min(14 - exponent, 100))) << 23);
    }
};

// Inlined for every score, its loads would crowd the registers.
__device__ __noinline__ float bias_at(const Attention &attention, int head, int distance) {
    int reach = attention.reach, side = distance < 0 ? -1 : 1, beyond = side * distance - reach;
    const float *centre = attention.bias + int64_t(head) * (2 * reach + 1) + reach;
    if (beyond <= 0)
        return centre[distance];
    return fmaf(beyond, centre[side * reach] - centre[side * (reach - 1)], centre[side * reach]);
}

// A warp's work on one span.
struct Span {
    const Attention &attention;
    int origin;
    range seen; // by any of the warp's queries
    TilePair scores[PAIRS] = {};

    DEVICE bool sees(int first, int count) const {
        return origin + first < seen.end && origin + first + count > seen.first;
    }

    // Two pairs at a time, so that their products overlap.
    template <typename Action> DEVICE void each_seen_pair(Action act) const {
        UNROLLED
        for (int pair = 0; pair < PAIRS; pair += 2)
            if (sees(16 * pair, 32))
                act(pair), act(pair + 1);
    }

    template <typename Tiles> DEVICE void score(ChunkStream &stream, pyllm_type type, const Query (&queries)[2]) {
        const char *chunk = nullptr;
        ROLLED
        for (int column = 0, size = attention.layer.key_size; column < size; column += 16) {
            if (column % chunk_columns(type) == 0)
                chunk = stream.next();
            if (!sees(0, SPAN))
                continue;
            TilePair left;
            UNROLLED
            for (int index = 0; index < 8; index++) {
                const Query &query = queries[index % 4 / 2];
                int own = column + index / 4 * 8 + 2 * fragment_pair() + index % 2;
                left[index / 4][index % 4] = own < size ? query.values[own] * query.magnifier : 0;
            }
            const Tiles tiles(left);
            int inner = column % chunk_columns(type);
            each_seen_pair([&](int pair) { tiles.times_keys({chunk, 16 * pair, inner}, type, scores[pair]); });
        }
    }

    // Visits the lane's scores for one of its queries, with their positions.
    template <typename Action> DEVICE void each_score(int half, Action act) {
        UNROLLED
        for (int index = 0; index < 4 * PAIRS; index++)
            act(scores[index / 4][index / 2 % 2][2 * half + index % 2],
                origin + index / 2 * 8 + 2 * fragment_pair() + index % 2);
    }

    // Turns one query's scores into weights.
    DEVICE Softmax exponentiate(int half, const Query &query, int own_position) {
        float scale = attention.scores.scale, softcap = attention.scores.softcap, shrink = 1 / query.magnifier;
        each_score(half, [&](float &score, int) { score = score * shrink * scale; });
        if (softcap)
            each_score(half, [&](float &score, int) { score = softcap * tanhf(score * (1 / softcap)); });
        if (attention.bias)
            each_score(half, [&](float &score, int position) {
                score += bias_at(attention, query.head, position - own_position);
            });
        float peak = -INFINITY, total = 0;
        each_score(half, [&](float &score, int position) {
            score = position >= query.visible.first && position < query.visible.end ? score : -INFINITY;
            peak = fmaxf(peak, score);
        });
        peak = across_lanes(peak, Larger(), 4);
        peak = peak == -INFINITY ? 0 : peak;
        each_score(half, [&](float &score, int) {
            score = expf(score - peak);
            total += score;
            score *= WEIGHT_SCALE;
        });
        return {peak, across_lanes(total, Add(), 4)};
    }

    // `take(half, column, earlier, sum)` gets the weighted sums of the values. `earlier(half, column)` is asked for
    // first, so that a load in it overlaps the products, and is passed on.
    template <typename Tiles, typename Earlier, typename Take>
    DEVICE void weigh(ChunkStream &stream, pyllm_type type, Earlier earlier, Take take) const {
        Tiles weights[PAIRS];
        UNROLLED
        for (int pair = 0; pair < PAIRS; pair++)
            weights[pair] = Tiles(scores[pair]);
        const char *chunk = nullptr;
        ROLLED
        for (int column = 0, size = attention.layer.value_size; column < size; column += 16) {
            if (column % chunk_columns(type) == 0)
                chunk = stream.next();
            if (!sees(0, SPAN))
                continue;
            auto each_sum = [&](auto act) {
                UNROLLED
                for (int index = 0; index < 8; index++)
                    if (int own = column + index / 4 * 8 + 2 * fragment_pair() + index % 2; own < size)
                        act(index / 4, index % 4, own);
            };
            TilePair sums = {}, before = {};
            each_sum([&](int tile, int index, int own) { before[tile][index] = earlier(index / 2, own); });
            int inner = column % chunk_columns(type);
            each_seen_pair([&](int pair) { weights[pair].times_values({chunk, 16 * pair, inner}, type, sums); });
            each_sum([&](int tile, int index, int own) {
                take(index / 2, own, before[tile][index], sums[tile][index] * (1 / WEIGHT_SCALE));
            });
        }
    }
};

// Where one query's sums of a span go: into its result so far, or into a partial. Nowhere if it sees none of the span.
struct Destination {
    float *sums = nullptr;
    bool is_continued = false, is_last = false;
    Merger merger = {0, 1};

    DEVICE Destination(const Step &step, const Attention &attention, Query &query, int span, Softmax softmax) {
        int first = query.visible.first / SPAN, last = (query.visible.end - 1) / SPAN;
        if (!query.visible.end || span < first || span > last)
            return;
        if (sequence_of(step, query.row).partials.spans) {
            sums = partial_of(step, attention, query.row, query.head, span - first) + 2;
            if (fragment_pair() == 0)
                sums[-2] = softmax.peak, sums[-1] = softmax.total;
            return;
        }
        sums = attention.result.at(query.row) + query.head * attention.layer.value_size;
        is_continued = span > first;
        is_last = span == last;
        merger = merge(query.merged, softmax);
    }
};

// Calls `act` with blank tiles for a type.
template <typename Action> DEVICE void with_tiles(pyllm_type type, Action act) {
    if (type == PYLLM_F16)
        act(HalfTiles(), PYLLM_F16);
    else if (type == PYLLM_F32)
        act(FloatTiles(), PYLLM_F32);
    else
        act(CodeTiles(), type);
}

// The usual cache has a kernel of its own, which needs fewer registers.
template <bool IS_F16>
__global__ __launch_bounds__(ATTENTION_THREADS) void attend(const __grid_constant__ Step step,
                                                            const __grid_constant__ Attention attention) {
    const Queries block(step, attention);
    const range all = block.visible(0, BLOCK_QUERIES);
    int span = all.first / SPAN + blockIdx.z, first_query = warp_number() * WARP_QUERIES;
    int stride = block.sequence->partials.spans ? gridDim.z : 1;
    if (int(blockIdx.z) >= stride || int64_t(span) * SPAN >= all.end)
        return;
    ChunkStream stream(attention.layer, IS_F16 ? pyllm_cache_type{PYLLM_F16, PYLLM_F16} : step.cache_type,
                       page_table(step, *block.sequence, attention.layer), all, span, stride);
    const range seen = block.visible(first_query, WARP_QUERIES);
    Query queries[] = {{block, first_query + fragment_row()}, {block, first_query + fragment_row() + 8}};
    int position_of_row_0 = block.sequence->length - block.sequence->first_row;

    for (; int64_t(span) * SPAN < all.end; span += stride) {
        Span work = {attention, span * SPAN, seen};
        with_tiles(stream.types.keys,
                   [&](auto tiles, pyllm_type type) { work.score<decltype(tiles)>(stream, type, queries); });
        auto destination = [&](int half) {
            Query &query = queries[half];
            Softmax softmax =
                work.sees(0, SPAN) ? work.exponentiate(half, query, position_of_row_0 + query.row) : Softmax{};
            return Destination(step, attention, query, span, softmax);
        };
        const Destination to[] = {destination(0), destination(1)};
        auto earlier = [&](int half, int column) { return to[half].is_continued ? to[half].sums[column] : 0; };
        auto take = [&](int half, int column, float before, float sum) {
            sum = to[half].merger(before, sum);
            if (to[half].sums)
                to[half].sums[column] = to[half].is_last ? conclude(sum, queries[half].merged) : sum;
        };
        with_tiles(stream.types.values,
                   [&](auto tiles, pyllm_type type) { work.weigh<decltype(tiles)>(stream, type, earlier, take); });
    }
}

// A block takes one query.
__global__ __launch_bounds__(MOST_MERGING_THREADS, 2) void merge_spans(const __grid_constant__ Step step,
                                                                       const __grid_constant__ Attention attention) {
    int row = blockIdx.x / attention.heads, head = blockIdx.x % attention.heads, size = attention.layer.value_size;
    if (!sequence_of(step, row).partials.spans)
        return;
    range visible = visible_to(attention, sequence_of(step, row), row);
    int spans = (visible.end - 1) / SPAN - visible.first / SPAN + 1;
    IN_PARALLEL(column, size) {
        Softmax merged = start_merging(attention, head);
        float sum = 0;
#pragma unroll 8
        for (int span = 0; span < spans; span++) {
            const float *partial = partial_of(step, attention, row, head, span);
            sum = merge(merged, {partial[0], partial[1]})(sum, partial[2 + column]);
        }
        attention.result.at(row)[head * size + column] = conclude(sum, merged);
    }
}

} // namespace

void launch_attention(Target target, const Step &step, const Attention &attention) {
    int64_t tokens = step.row_counts[PYLLM_ROWS_TOKENS], key_heads = attention.layer.heads;
    if (tokens == 0)
        return;
    int64_t blocks = (tokens * (attention.heads / key_heads) - 1) / BLOCK_QUERIES + step.sequence_count;
    int sharing = 1;
    if (step.split_count)
        sharing = smaller(divide_up(2 * target.multiprocessors, step.split_count * key_heads), step.most_spans);
    bool is_f16 = step.cache_type.keys == PYLLM_F16 && step.cache_type.values == PYLLM_F16;
    launch(target, {blocks, ATTENTION_THREADS, CHUNKS_IN_FLIGHT * CHUNK_BYTES, int(key_heads), sharing},
           is_f16 ? attend<true> : attend<false>, step, attention);
    if (!step.split_count)
        return;
    int threads = smaller(round_up(attention.layer.value_size, WARP), MOST_MERGING_THREADS);
    launch(target, {tokens * attention.heads, threads}, merge_spans, step, attention);
}
