// Attention for several new tokens, on the tiles of the linear layers. Queries are the panels, one
// to a lane, so the softmax needs no sum or maximum across lanes.
#pragma once

#include "cache.h"
#include "inputs.h"
#include "pool.h"

namespace {

constexpr Int PREFILL_KEYS = 96;
// Panels of queries that share the cost of decoding each block of the cache.
constexpr Int QUERY_PANELS = 8;

// Query rows [first, end) of one sequence and KV head. Row r is head r % group of token r / group.
struct QueryRows {
    Int sequence, kv_head, first, end;
};

template <bool PAIRS>
class Prefill {
    static constexpr Int PER_WORD = PAIRS ? 2 : 1;
    static constexpr Form FORM = PAIRS ? Form::pairs : Form::floats;

    struct QueryPanel {
        alignas(64) int32_t positions[PANEL];
        float highest[PANEL], weight[PANEL];
        uint32_t* q;    // [step][PANEL]
        float* totals;  // [element][PANEL]
    };

  public:
    Prefill(const AttentionCall& call, const QueryRows& rows)
        : call(call),
          rows(rows),
          group(call.heads / call.kv_heads),
          size(round_up(call.head_size, BLOCK)),
          steps(size / PER_WORD),
          panel_count(ceil_div(rows.end - rows.first, PANEL)) {
        const Int key_words = PREFILL_KEYS * Inputs::words_per_token(FORM, size);
        const Int panel_words = (steps + size) * PANEL;
        uint32_t* memory = scratch<uint32_t>(
            Scratch::task, key_words + PREFILL_KEYS * steps + 2 * size + panel_count * panel_words);
        keys = {memory, PREFILL_KEYS, FORM};
        values = memory + key_words;
        row = reinterpret_cast<float*>(values + PREFILL_KEYS * steps);
        memory = reinterpret_cast<uint32_t*>(row + 2 * size);
        std::memset(row, 0, (2 * size + panel_count * panel_words) * 4);
        for (Int p = 0; p < panel_count; p++, memory += panel_words) {
            panels[p].q = memory;
            panels[p].totals = reinterpret_cast<float*>(memory + steps * PANEL);
            read_queries(panels[p], rows.first + p * PANEL);
        }
    }

    void run() {
        const Int end = panels[panel_count - 1].positions[PANEL - 1] + 1;
        for (Int first = window_start(call, panels[0].positions[0]); first < end;
             first += PREFILL_KEYS) {
            const Int count = least(PREFILL_KEYS, end - first);
            choose_cache(call.cache_type, [&](auto type) { read_cache<type>(first, count); });
            for (QueryPanel* panel = panels; panel < panels + panel_count; panel++) {
                const Int visible = least(count, panel->positions[PANEL - 1] + 1 - first);
                if (visible > 0 && first + count > window_start(call, panel->positions[0]))
                    attend(*panel, first, visible);
            }
        }
        for (Int p = 0; p < panel_count; p++) write_results(panels[p], rows.first + p * PANEL);
    }

  private:
    // Lanes past the last row keep a zero query at the last row's position.
    void read_queries(QueryPanel& panel, Int first) {
        const Int start = call.query_starts[rows.sequence];
        const Int cached =
            call.lengths[rows.sequence] - (call.query_starts[rows.sequence + 1] - start);
        for (Int lane = 0; lane < PANEL; lane++) {
            const Int r = least(first + lane, rows.end - 1);
            panel.positions[lane] = cached + r / group;
            panel.highest[lane] = UNSEEN, panel.weight[lane] = 0;
            if (r != first + lane) continue;
            Array q =
                head_of(call.q, call.dtype, start + r / group, rows.kv_head * group + r % group);
            Array words(values, PAIRS ? Number::bf16 : Number::f32);
            for (Int i = 0; i < size; i += LANES) words.set(i, q.get(i, call.head_size));
            for (Int step = 0, end = steps; step < end; step++)
                panel.q[step * PANEL + lane] = values[step];
        }
    }

    // Keys become inputs, and values [step][element], with zeros up to a multiple of four steps.
    template <Number TYPE>
    void read_cache(Int first, Int count) {
        const Byte* found[PREFILL_KEYS];
        find_rows(call, rows.sequence, rows.kv_head, first, first + count, found);
        const Int stored = padded_head(TYPE, call.head_size), row_bytes = call.row_bytes;
        for (Int key = 0; key < count; key++) {
            CacheRow<TYPE>::read(found[key], row_bytes, stored, row);
            keys.set(key, Array(row, Number::f32), call.head_size);
        }
        for (Int step = 0; step < round_up(ceil_div(count, PER_WORD), 4); step++) {
            for (Int i = 0, key = step * PER_WORD; i < PER_WORD; i++, key++) {
                if (key >= count)
                    std::memset(row + i * size, 0, size * sizeof(float));
                else
                    CacheRow<TYPE>::read(found[key] + value_offset(call), row_bytes, stored,
                                         row + i * size);
            }
            for (Int i = 0; i < size; i += LANES) {
                Floats value = load<Floats>(row + i);
                store(values + step * size + i,
                      PAIRS ? make_pairs(value, load<Floats>(row + size + i)) : Words(value));
            }
        }
    }

    void attend(QueryPanel& panel, Int first, Int count) {
        alignas(64) float scores[PREFILL_KEYS * PANEL];
        for (Int step = 0; step < steps; step += CHUNK)
            multiply_tiles<PAIRS, CHUNK>(panel.q + step * PANEL, keys.at(step / CHUNK, 0), 1,
                                         least(CHUNK, steps - step), count, scores, step > 0,
                                         (const Byte*)scores, 0);
        const Int share_steps = round_up(ceil_div(count, PER_WORD), 4);
        for (Int i = count * PANEL; i < share_steps * PER_WORD * PANEL; i += LANES)
            store(scores + i, splat(-__builtin_inff()));
        for (Int lane = 0; lane < PANEL; lane += LANES)
            weigh(panel, lane, first, count, share_steps, scores + lane);
        multiply_tiles<PAIRS, 1>((const uint32_t*)scores, values, size, share_steps, call.head_size,
                                 panel.totals, true, nullptr, 0);
    }

    // Replaces one vector of queries' scores with their shares, as a panel.
    void weigh(QueryPanel& panel, Int lane, Int first, Int count, Int share_steps, float* scores) {
        const float scale = call.scale, soft_cap = call.soft_cap;
        const Ints positions = load<Ints>(panel.positions + lane);
        const uint32_t window = call.window ? least(call.window, INT32_MAX) : INT32_MAX;
        const Floats before = load<Floats>(panel.highest + lane);
        Floats highest = before, weight{};
        for (Int key = 0; key < count; key++) {
            Floats score = cap_scores(load<Floats>(scores + key * PANEL) * scale, soft_cap);
            // A later key's distance wraps around, and so is outside any window too.
            score =
                Words(positions - int32_t(first + key)) < window ? score : splat(-__builtin_inff());
            store(scores + key * PANEL, score);
            highest = larger(highest, score);
        }
        for (Int step = 0; step < share_steps; step++) {
            Floats shares[PER_WORD];
        UNROLL for (Int i = 0; i < PER_WORD; i++)
                shares[i] = exponential(load<Floats>(scores + (step * PER_WORD + i) * PANEL) - highest);
            weight += PAIRS ? shares[0] + shares[PER_WORD - 1] : shares[0];
            store(scores + step * PANEL, PAIRS ? make_pairs(shares[0], shares[PER_WORD - 1]) : Words(shares[0]));
        }
        const Floats decay = exponential(before - highest);
        store(panel.highest + lane, highest);
        store(panel.weight + lane, load<Floats>(panel.weight + lane) * decay + weight);
        for (float *total = panel.totals + lane, *end = total + call.head_size * PANEL; total < end; total += PANEL)
            store(total, load<Floats>(total) * decay);
    }

    void write_results(const QueryPanel& panel, Int first) {
        const Int head_size = call.head_size;
        for (Int lane = 0, r = first; lane < PANEL && r < rows.end; lane++, r++) {
            const Int token = call.query_starts[rows.sequence] + r / group;
            const Int head = rows.kv_head * group + r % group;
            Array out = Array(call.out, call.dtype) + (token * call.heads + head) * head_size;
            const float factor = 1 / panel.weight[lane];
            for (Int i = 0; i < head_size; i += LANES) {
                Floats total;
                UNROLL for (int j = 0; j < LANES; j++) total[j] = panel.totals[(i + j) * PANEL + lane];
                out.set(i, head_size, total * factor);
            }
        }
    }

    const AttentionCall& call;
    const QueryRows rows;
    const Int group, size, steps, panel_count;
    QueryPanel panels[QUERY_PANELS];
    Inputs keys;
    uint32_t* values;
    float* row;  // Two rows of the cache, decoded.
};

void attend_prefills(const AttentionCall& call) {
    const Int group = call.heads / call.kv_heads, rows = call.tokens * call.heads;
    const Int panels = most(1, least(QUERY_PANELS, rows / (4 * thread_count() * PANEL)));
    QueryRows* tasks = scratch<QueryRows>(Scratch::schedule, call.sequences * call.kv_heads + rows / PANEL);
    Int count = 0, cycles = 0;
    for (Int sequence = 0; sequence < call.sequences; sequence++) {
        const Int tokens = call.query_starts[sequence + 1] - call.query_starts[sequence];
        if (tokens == 1) continue;
        cycles += tokens * call.heads * call.head_size * (2 + call.lengths[sequence] / 32);
        for (Int kv_head = 0; kv_head < call.kv_heads; kv_head++)
            for (Int end = tokens * group; end > 0; end -= panels * PANEL)
                tasks[count++] = {sequence, kv_head, most(0, end - panels * PANEL), end};
    }
    parallel(count, cycles, [&](Int task) {
        if constexpr (MULTIPLIES_PAIRS)
            if (call.dtype == Number::bf16) return Prefill<true>(call, tasks[task]).run();
        Prefill<false>(call, tasks[task]).run();
    });
}

}  // namespace
