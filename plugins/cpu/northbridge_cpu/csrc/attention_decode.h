// Attention for one new token: a single pass over the cache, decoded in registers.
#pragma once

#include "cache.h"
#include "pool.h"

namespace {

constexpr int DECODE_KEYS = 32;  // Between two updates of the softmax.
constexpr int DECODE_HEADS = LANES == 16 ? 4 : LANES == 8 ? 3 : 2;

// Some keys of one KV head, and the rows to fetch while working on them.
struct KeyBlock {
    const Byte* const* rows;
    const Byte* const* later;
    Int count, size, value_offset;
};

// folds[head][key / 4] = `fold_four` of the products of q[head] with four keys' elements.
template <Number TYPE, int HEADS>
OUTLINED void score_keys(const KeyBlock block, const float* q, Floats* folds) {
    constexpr int STEP = padded_head(TYPE, 1);
    for (Int key = 0; key < block.count; key += 4) {
        Floats sums[HEADS][4] = {};
        auto add = [&](Int first, int index) INLINED {
            UNROLL for (int t = 0; t < 4; t++) {
                Floats elements = row_elements<TYPE>(block.rows[key + t], first, index);
                UNROLL for (int h = 0; h < HEADS; h++)
                    sums[h][t] += elements * load<Floats>(q + h * block.size + first + index);
            }
        };
        for (Int first = 0; first < block.size; first += STEP) {
            const Int offset = uint64_t(first) * bits_of(TYPE) / 8;
            if (offset % 64 == 0) {
                UNROLL for (int t = 0; t < 4; t++) prefetch(block.later[key + t] + offset);
            }
            if constexpr (STEP > LANES) {
                UNROLL for (int i = 0; i < STEP; i += LANES) add(first, i);
            } else {
                add(first, 0);
            }
        }
        UNROLL for (int h = 0; h < HEADS; h++)
            folds[(h * DECODE_KEYS + key) / 4] =
                fold_four(sums[h][0], sums[h][1], sums[h][2], sums[h][3]);
    }
}

// totals[head] += shares[head][key] * the values' elements, for WIDTH vectors from element `first`.
template <Number TYPE, int HEADS, int WIDTH>
OUTLINED void mix_values(const KeyBlock block, Int first, const float* shares,
                                          float* totals) {
    Floats sums[HEADS][WIDTH];
    UNROLL for (int h = 0; h < HEADS; h++)
        UNROLL for (int v = 0; v < WIDTH; v++)
            sums[h][v] = load<Floats>(totals + h * block.size + first + v * LANES);
    for (Int key = 0; key < block.count; key++) {
        const Byte* later = block.later[key] + block.value_offset + first * bits_of(TYPE) / 8;
        for (Int i = 0; i < WIDTH * LANES * bits_of(TYPE) / 8; i += 64) prefetch(later + i);
        const Byte* row = block.rows[key] + block.value_offset;
        UNROLL for (int v = 0; v < WIDTH; v++) {
            Floats elements = row_elements<TYPE>(row, first, v * LANES);
            UNROLL for (int h = 0; h < HEADS; h++)
                sums[h][v] += elements * shares[h * DECODE_KEYS + key];
        }
    }
    UNROLL for (int h = 0; h < HEADS; h++)
        UNROLL for (int v = 0; v < WIDTH; v++)
            store(totals + h * block.size + first + v * LANES, sums[h][v]);
}

// One query head's softmax so far.
struct Softmax {
    Floats weight{}, shift{};  // By lane: the shares, and the shares times their rows' lowest.
    float highest = UNSEEN, q_sum = 0;
};

// Of a block's keys, and of its values.
using BlockScales = RowScales[2][DECODE_KEYS / LANES];

// Turns each head's folded products into the shares of its values' elements.
template <bool SCALED>
OUTLINED void weigh_keys(const KeyBlock block, Int heads, const Floats* folds,
                         const BlockScales& scales, float soft_cap, Softmax* softmaxes,
                         float* shares, float* totals) {
    for (Int h = 0; h < heads; h++, shares += DECODE_KEYS, totals += block.size) {
        Softmax softmax = softmaxes[h];
        Floats scores[DECODE_KEYS / LANES], peak = splat(softmax.highest);
        UNROLL for (int key = 0; key < DECODE_KEYS; key += LANES) {
            Floats score = join_folds(folds + (h * DECODE_KEYS + key) / 4);
            const RowScales& by = scales[0][key / LANES];
            if constexpr (SCALED) score = score * by.scale + softmax.q_sum * by.lowest;
            score = cap_scores(score, soft_cap);
            score = lane_numbers() + key < int32_t(block.count) ? score : splat(UNSEEN);
            scores[key / LANES] = score, peak = larger(peak, score);
        }
        if (const float highest = lane_max(peak); highest > softmax.highest) {
            const Floats decay = exponential(splat(softmax.highest - highest));
            for (Int i = 0; i < block.size; i += LANES)
                store(totals + i, load<Floats>(totals + i) * decay);
            softmax.weight *= decay, softmax.shift *= decay, softmax.highest = highest;
        }
        UNROLL for (int key = 0; key < DECODE_KEYS; key += LANES) {
            Floats share = exponential(scores[key / LANES] - softmax.highest);
            softmax.weight += share;
            const RowScales& by = scales[1][key / LANES];
            if constexpr (SCALED) softmax.shift += share * by.lowest, share *= by.scale;
            store(shares + key, share);
        }
        softmaxes[h] = softmax;
    }
}

template <Number TYPE>
void attend_block(const KeyBlock& block, const uint32_t* stored_scales, Int heads, float soft_cap,
                  const float* q, Softmax* softmax, float* totals) {
    constexpr bool SCALED = has_scales(TYPE) || TYPE == Number::e4m3;
    BlockScales scales;
    for (int i = 0; SCALED && i < 2 * DECODE_KEYS; i += LANES)
        scales[i / DECODE_KEYS][i % DECODE_KEYS / LANES] =
            RowScales::of(TYPE, load<Words>(stored_scales + i));
    for (Int head = 0; head < heads; head += DECODE_HEADS)
        choose_count<DECODE_HEADS>(least(DECODE_HEADS, heads - head), [&](auto count) {
            Floats folds[count * DECODE_KEYS / 4];
            alignas(64) float shares[count * DECODE_KEYS];
            float* sums = totals + head * block.size;
            if (block.count < DECODE_KEYS) std::memset(folds, 0, sizeof folds);
            score_keys<TYPE, count>(block, q + head * block.size, folds);
            weigh_keys<SCALED>(block, count, folds, scales, soft_cap, softmax + head, shares, sums);
            constexpr int NARROW = padded_head(TYPE, 1) / LANES, WIDE = most(4, NARROW);
            Int first = 0;
            for (; first + WIDE * LANES <= block.size; first += WIDE * LANES)
                mix_values<TYPE, count, WIDE>(block, first, shares, sums);
            for (; first < block.size; first += NARROW * LANES)
                mix_values<TYPE, count, NARROW>(block, first, shares, sums);
        });
}

// What a span of keys gives one query head: `size` unnormalized totals, then these two.
enum { PARTIAL_HIGHEST, PARTIAL_WEIGHT, PARTIAL_EXTRAS };

// Attends positions [first, end) for the query heads of one KV head.
void attend_span(const AttentionCall& call, Int sequence, Int kv_head, Int first, Int end,
                 float* partials) {
    const Cache cache(call);
    const Int heads = call.heads / call.kv_heads;
    const Int size = padded_head(call.cache_type, call.head_size);
    Byte* memory = scratch<Byte>(Scratch::task, heads * (sizeof(Softmax) + 2 * size * 4));
    Softmax* softmax = reinterpret_cast<Softmax*>(memory);
    float *q = reinterpret_cast<float*>(softmax + heads), *totals = q + heads * size;
    for (Int h = 0; h < heads; h++) {
        Array query = head_of(call.q, call.dtype, call.query_starts[sequence], kv_head * heads + h);
        Floats sum{};
        for (Int i = 0; i < size; i += LANES) {
            Floats scaled = query.get(i, call.head_size) * float(call.scale);
            store(q + h * size + i, scaled), store(totals + h * size + i, Floats{});
            sum += scaled;
        }
        softmax[h] = Softmax{Floats{}, Floats{}, UNSEEN, lane_sum(sum)};
    }

    // A short block repeats its last row, so that nothing unwritten is ever read.
    const Byte* rows[2][DECODE_KEYS];
    auto find_block = [&](Int head, Int start, const Byte** found) {
        const Int count = least(DECODE_KEYS, end - start);
        cache.find_rows(sequence, head, start, start + count, found);
        for (Int i = count; i < DECODE_KEYS; i++) found[i] = found[count - 1];
    };
    const Int start = first;
    find_block(kv_head, start, rows[0]);
    alignas(64) uint32_t scales[2 * DECODE_KEYS] = {};
    for (Int now = 0; first < end; first += DECODE_KEYS, now ^= 1) {
        // After the last block, this thread will probably go on to the next head.
        if (first + DECODE_KEYS < end) find_block(kv_head, first + DECODE_KEYS, rows[now ^ 1]);
        else find_block(least(kv_head + 1, call.kv_heads - 1), start, rows[now ^ 1]);
        const Int count = least(DECODE_KEYS, end - first);
        cache.read_scales(sequence, kv_head, first, first + count, scales, scales + DECODE_KEYS);
        const KeyBlock block{rows[now], rows[now ^ 1], count, size, cache.side_bytes};
        choose_cache(call.cache_type, [&](auto type) {
            attend_block<type>(block, scales, heads, call.soft_cap, q, softmax, totals);
        });
    }
    for (Int h = 0; h < heads; h++, partials += size + PARTIAL_EXTRAS) {
        const float shift = lane_sum(softmax[h].shift);
        for (Int i = 0; i < size; i += LANES)
            store(partials + i, load<Floats>(totals + h * size + i) + shift);
        partials[size + PARTIAL_HIGHEST] = softmax[h].highest;
        partials[size + PARTIAL_WEIGHT] = lane_sum(softmax[h].weight);
    }
}

// Joins one query head's spans, which lie `stride` floats apart.
void join_spans(const AttentionCall& call, float* partials, Int spans, Int stride, Array out) {
    const Int size = padded_head(call.cache_type, call.head_size);
    float highest = UNSEEN, weight = 0;
    for (float* p = partials + size; p < partials + spans * stride; p += stride)
        highest = p[PARTIAL_HIGHEST] > highest ? p[PARTIAL_HIGHEST] : highest;
    for (float* p = partials + size; p < partials + spans * stride; p += stride) {
        p[PARTIAL_HIGHEST] = exponential(splat(p[PARTIAL_HIGHEST] - highest))[0];
        weight += p[PARTIAL_HIGHEST] * p[PARTIAL_WEIGHT];
    }
    for (Int i = 0; i < call.head_size; i += LANES) {
        Floats total{};
        for (float* p = partials; p < partials + spans * stride; p += stride)
            total += load<Floats>(p + i) * p[size + PARTIAL_HIGHEST];
        out.set(i, call.head_size, total / weight);
    }
}

// Long contexts are cut into spans, so that few sequences and heads still keep all threads busy.
void attend_decodes(const AttentionCall& call) {
    constexpr Int SHORTEST_SPAN = 256, SPANS_PER_THREAD = 8;
    auto seen = [&](Int sequence) {
        const bool decodes = call.query_starts[sequence + 1] - call.query_starts[sequence] == 1;
        const Int length = call.lengths[sequence];
        return decodes ? length - window_start(call, length - 1) : 0;
    };
    Int keys = 0;
    for (Int sequence = 0; sequence < call.sequences; sequence++) keys += seen(sequence);
    const Int even = ceil_div(keys * call.kv_heads, SPANS_PER_THREAD * thread_count());
    const Int span = round_up(most(SHORTEST_SPAN, even), DECODE_KEYS);

    struct Span {
        Int sequence, first, end, siblings;  // Only a sequence's first span counts its siblings.
    };
    Span* spans = scratch<Span>(Scratch::schedule, call.sequences + keys / span);
    Int count = 0;
    for (Int sequence = 0; sequence < call.sequences; sequence++) {
        const Int end = call.lengths[sequence], start = end - seen(sequence);
        for (Int first = start; first < end; first += span)
            spans[count++] = {sequence, first, least(end, first + span),
                              first == start ? ceil_div(end - start, span) : 0};
    }

    const Int group = call.heads / call.kv_heads;
    const Int stride = padded_head(call.cache_type, call.head_size) + PARTIAL_EXTRAS;
    float* partials = scratch<float>(Scratch::hidden, count * call.heads * stride);
    auto join = [&](Int task) {
        const Span& first = spans[task / call.kv_heads];
        const Int token = call.query_starts[first.sequence], head = task % call.kv_heads * group;
        Array out = Array(call.out, call.dtype) + (token * call.heads + head) * call.head_size;
        for (Int h = 0; h < group; h++)
            join_spans(call, partials + (task * group + h) * stride, first.siblings,
                       call.heads * stride, out + h * call.head_size);
    };
    parallel(count * call.kv_heads, keys * call.kv_heads * call.head_size, [&](Int task) {
        const Span& mine = spans[task / call.kv_heads];
        attend_span(call, mine.sequence, task % call.kv_heads, mine.first, mine.end,
                    partials + task * group * stride);
        if (mine.siblings == 1) join(task);
    });
    for (Int task = 0; task < count * call.kv_heads; task++)
        if (spans[task / call.kv_heads].siblings > 1) join(task);
}

}  // namespace
