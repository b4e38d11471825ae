// Attention in which each token sees all of its segment. Keys and values are read where they lie.
#pragma once

#include "query_panels.h"

namespace {

template <bool PAIRS>
void attend_segment(const EncoderAttentionCall& call, const Queries& queries,
                    const QueryRows& rows) {
    const Int start = call.starts[rows.sequence], end = call.starts[rows.sequence + 1];
    const Int head_size = call.head_size;
    auto row = [&](const Heads& heads, Int token) INLINED {
        return head_of(heads, call.dtype, token, rows.kv_head);
    };
    // A head's rows lie too far apart for the processor to foresee them.
    Int fetched = start, wanted = least(end, start + BLOCK_KEYS);
    auto fetch = [&]() INLINED {
        if (fetched == wanted) return;
        row(call.k, fetched).fetch(head_size);
        row(call.v, fetched).fetch(head_size);
        fetched++;
    };

    QueryPanels<PAIRS> panels(queries, rows, [&](Int) { return Sight{start, end - 1}; });
    auto read_block = [&](Int first, Int count) {
        while (fetched < wanted) fetch();
        wanted = least(end, wanted + BLOCK_KEYS);
        for (Int key = 0; key < count; key += LANES) {
            const Int lanes = least(LANES, count - key);
            const Byte* keys[LANES];
            for (Int lane = 0; lane < lanes; lane++)
                keys[lane] = row(call.k, first + key + lane).data;
            panels.spread_heads(keys, lanes, panels.key_at(key), panels.KEY_STRIDE);
        }
        panels.set_values(count, [&](Int key, float* out) INLINED {
            const Array value = row(call.v, first + key);
            for (Int i = 0; i < head_size; i += LANES) store(out + i, value.get(i, head_size));
        });
    };
    panels.run(read_block, fetch);
}

void encoder_attention(const EncoderAttentionCall& call) {
    const Queries queries{call.q, call.out, call.dtype, call.starts, call.segments,
                          call.heads, call.kv_heads, call.head_size,
                          padded_head(call.dtype, call.head_size),
                          float(call.scale), 0, nullptr};
    share_out_queries(
        queries, 1, [&](Int segment) { return queries.tokens_of(segment); },
        [&](auto pairs, const QueryRows& rows) { attend_segment<pairs>(call, queries, rows); });
}

}  // namespace
