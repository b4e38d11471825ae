// Attention for several new tokens of a sequence, whose keys and values come from the cache.
#pragma once

#include "query_panels.h"

namespace {

// A whole vector of them. The next strip overwrites those that are not this one's.
template <Number TYPE, bool PAIRS>
INLINE void read_cached_keys(const Cache& cache, const Byte* side, Int slot, uint32_t* out) {
    using Panels = QueryPanels<PAIRS>;
    const RowScales by = RowScales::at<TYPE>(side + cache.scales_offset + 4 * slot);
    const Int pair_bytes = key_pair_bytes(TYPE, cache.strip_tokens);
    const Int pairs = padded_head(TYPE, cache.call.head_size) / 2;
    const Byte* pair = side + slot * key_step_bytes(TYPE);
    for (Int i = 0; i < pairs; i++, pair += pair_bytes) {
        auto element = [&](bool second) INLINED {
            const Floats stored = key_elements<TYPE>(pair, pair_bytes, second);
            return bits_of(TYPE) < 16 ? stored * by.scale + by.lowest : stored;
        };
        if constexpr (PAIRS && TYPE == Number::bf16) store(out, load<Words>(pair));
        else store(out, Panels::to_words(element(false), element(true)));
        if constexpr (!PAIRS) store(out + Panels::KEY_STRIDE, element(true));
        out += 2 / Panels::PER_WORD * Panels::KEY_STRIDE;
    }
}

template <Number TYPE, bool PAIRS>
void read_cached_block(const AttentionCall& call, const QueryRows& rows, Int first, Int count,
                       const QueryPanels<PAIRS>& panels) {
    const Cache cache(call);
    const Byte* found[BLOCK_KEYS];
    uint32_t scales[BLOCK_KEYS];
    for (Int key = 0; key < count;) {
        const Strip strip = cache.find(rows.sequence, first + key, first + count);
        const Byte* side = strip.keys + rows.kv_head * cache.head_bytes;
        for (Int slot = strip.first; slot < strip.end; slot += LANES)
            read_cached_keys<TYPE, PAIRS>(cache, side, slot,
                                          panels.key_at(key + slot - strip.first));
        side += cache.side_bytes;
        for (Int i = 0; i < cache.side_bytes; i += 64) prefetch(side + i);
        for (Int slot = strip.first; slot < strip.end; slot++, key++) {
            found[key] = side + slot * cache.row_bytes;
            if (has_scales(TYPE))
                scales[key] = load<uint32_t>(side + cache.scales_offset + 4 * slot);
        }
    }
    const Int size = padded_head(TYPE, call.head_size);
    panels.set_values(count, [&](Int key, float* out) INLINED {
        read_row<TYPE>(found[key], scales + key, size, out);
    });
}

template <bool PAIRS>
void attend_prefill(const AttentionCall& call, const Queries& queries, const QueryRows& rows) {
    const Int cached = call.lengths[rows.sequence] - call.query_starts[rows.sequence + 1];
    QueryPanels<PAIRS> panels(queries, rows, [&](Int token) {
        const Int position = cached + token, ahead = call.ahead ? call.ahead[token] : 0;
        return Sight{window_start(call, position), position + ahead};
    });
    auto read_block = [&](Int first, Int count) {
        choose_cache(call.cache_type, [&](auto type) {
            read_cached_block<type>(call, rows, first, count, panels);
        });
    };
    panels.run(read_block, [] {});
}

void attend_prefills(const AttentionCall& call) {
    const Queries queries{call.q, call.out, call.dtype, call.query_starts, call.sequences,
                          call.heads, call.kv_heads, call.head_size,
                          padded_head(call.cache_type, call.head_size),
                          float(call.scale), float(call.soft_cap), call.sinks};
    // A sequence with one new token is a decode.
    share_out_queries(
        queries, 2, [&](Int sequence) { return call.lengths[sequence]; },
        [&](auto pairs, const QueryRows& rows) { attend_prefill<pairs>(call, queries, rows); });
}

}  // namespace
