// Attention for many queries at once, on the tiles of the linear layers. Queries are the panels,
// one to a lane, so the softmax needs no sum or maximum across lanes. The caller brings the keys
// and values, a block at a time.
#pragma once

#include "cache.h"
#include "pool.h"
#include "tile.h"

namespace {

constexpr Int BLOCK_KEYS = 96;
// Panels of queries that share the cost of reading each block of keys and values.
constexpr Int QUERY_PANELS = 8;

// A step's queries, and where their results go.
struct Queries {
    Heads q;
    void* out;
    Number dtype;
    const int32_t* starts;
    Int sequences, heads, kv_heads, head_size;
    Int padded_size;  // Of a row of values, in whole vectors of words.
    float scale, soft_cap;
    const float* sinks;

    Int group() const { return heads / kv_heads; }
    Int tokens_of(Int sequence) const { return starts[sequence + 1] - starts[sequence]; }
};

// Query rows [first, end) of one sequence and KV head. Row r is head r % group of token r / group.
struct QueryRows {
    Int sequence, kv_head, first, end;
};

// The first and last key that a query sees. Neither falls from one token to the next.
struct Sight {
    Int oldest, newest;
};

template <bool PAIRS>
class QueryPanels {
    struct QueryPanel {
        alignas(64) int32_t oldest[PANEL], newest[PANEL];
        float highest[PANEL], weight[PANEL];
        uint32_t* q;    // [step][PANEL]
        float* totals;  // [element][PANEL]
    };

  public:
    static constexpr Int PER_WORD = PAIRS ? 2 : 1;
    // A vector of keys may be written from any key on.
    static constexpr Int KEY_STRIDE = BLOCK_KEYS + STRIP;

    // sight_of(token) gives the Sight of one of the step's tokens.
    template <class SightOf>
    QueryPanels(const Queries& queries, const QueryRows& rows, const SightOf& sight_of)
        : queries(queries),
          rows(rows),
          size(queries.padded_size),
          steps(size / PER_WORD),
          panel_count(ceil_div(rows.end - rows.first, PANEL)) {
        const Int key_words = steps * KEY_STRIDE;
        const Int panel_words = (steps + size) * PANEL;
        uint32_t* memory = scratch<uint32_t>(
            Scratch::task, key_words + BLOCK_KEYS * steps + 2 * size + panel_count * panel_words);
        keys = memory;
        values = memory + key_words;
        row = reinterpret_cast<float*>(values + BLOCK_KEYS * steps);
        memory = reinterpret_cast<uint32_t*>(row + 2 * size);
        std::memset(row, 0, (2 * size + panel_count * panel_words) * 4);
        fetch_queries(rows.first);
        for (Int p = 0; p < panel_count; p++, memory += panel_words) {
            fetch_queries(rows.first + (p + 1) * PANEL);
            panels[p].q = memory;
            panels[p].totals = reinterpret_cast<float*>(memory + steps * PANEL);
            read_queries(panels[p], rows.first + p * PANEL, sight_of);
        }
    }

    // read_block(first, count) fills in those keys, and calls `set_values`. fetch() is called often
    // during the arithmetic.
    template <class ReadBlock, class Fetch>
    void run(const ReadBlock& read_block, const Fetch& fetch) {
        const Int end = panels[panel_count - 1].newest[PANEL - 1] + 1;
        for (Int first = panels[0].oldest[0]; first < end; first += BLOCK_KEYS) {
            const Int count = least(BLOCK_KEYS, end - first);
            read_block(first, count);
            for (QueryPanel* panel = panels; panel < panels + panel_count; panel++) {
                const Int visible = least(count, panel->newest[PANEL - 1] + 1 - first);
                if (visible > 0 && first + count > panel->oldest[0])
                    attend(*panel, first, visible, fetch);
            }
        }
        for (Int p = 0; p < panel_count; p++) write_results(panels[p], rows.first + p * PANEL);
    }

    // Where a key's first word goes. Its steps lie KEY_STRIDE apart.
    INLINE uint32_t* key_at(Int key) const { return keys + key; }

    // Values become [step][element], with zeros to fill four steps. read(key, out) gives a padded
    // row as floats.
    template <class Read>
    INLINE void set_values(Int count, const Read& read) const {
        const Int size = this->size;
        uint32_t* out = values;
        for (Int step = 0; step < steps_for(count); step++, out += size) {
            float* const floats = PAIRS ? row : reinterpret_cast<float*>(out);
            for (Int i = 0, key = step * PER_WORD; i < PER_WORD; i++, key++) {
                if (key < count) read(key, floats + i * size);
                else std::memset(floats + i * size, 0, size * sizeof(float));
            }
            if constexpr (PAIRS)
                for (Int i = 0; i < size; i += LANES)
                    store(out + i, to_words(load<Floats>(row + i), load<Floats>(row + size + i)));
        }
    }

    // Writes up to LANES heads side by side as out[step * stride + lane]. The last fills the rest.
    void spread_heads(const Byte* const* heads, Int count, uint32_t* out, Int stride) const {
        const Int head_size = queries.head_size;
        const Number dtype = queries.dtype;
        for (Int step = 0; step < steps_for(head_size); step += LANES) {
            Words square[LANES];
            UNROLL for (int lane = 0; lane < LANES; lane++) {
                const Array head(heads[least(lane, count - 1)], dtype);
                if constexpr (PAIRS) square[lane] = head.pairs(2 * step, head_size);
                else square[lane] = Words(head.get(step, head_size));
            }
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++)
                if (step + i < steps) store(out + (step + i) * stride, square[i]);
        }
    }

    static INLINE Words to_words(Floats first, Floats second) {
        return PAIRS ? make_pairs(first, second) : Words(first);
    }

  private:
    // Tiles take steps in fours.
    static constexpr Int steps_for(Int count) { return round_up(ceil_div(count, PER_WORD), 4); }

    INLINE Int lanes_from(Int first) const { return least(PANEL, rows.end - first); }

    // Calls use(lane, token, head) for the rows of the panel that starts at row `first`.
    template <class Use>
    INLINE void each_lane(Int first, const Use& use) const {
        const Int group = queries.group();
        Int token = queries.starts[rows.sequence] + first / group, head = first % group;
        for (Int lane = 0; lane < lanes_from(first); lane++) {
            use(lane, token, rows.kv_head * group + head);
            if (++head == group) token++, head = 0;
        }
    }

    void fetch_queries(Int first) const {
        each_lane(first, [&](Int, Int token, Int head) {
            head_of(queries.q, queries.dtype, token, head).fetch(queries.head_size);
        });
    }

    // Lanes past the last row see what it does, and their results are dropped.
    template <class SightOf>
    void read_queries(QueryPanel& panel, Int first, const SightOf& sight_of) {
        for (Int i = 0; i < PANEL; i++) panel.highest[i] = UNSEEN, panel.weight[i] = 0;
        const Byte* heads[PANEL];
        Sight sight{};
        each_lane(first, [&](Int lane, Int token, Int head) {
            heads[lane] = head_of(queries.q, queries.dtype, token, head).data;
            sight = sight_of(token);
            panel.oldest[lane] = sight.oldest, panel.newest[lane] = sight.newest;
            if (queries.sinks) panel.highest[lane] = queries.sinks[head], panel.weight[lane] = 1;
        });
        const Int lanes = lanes_from(first);
        for (Int lane = lanes; lane < PANEL; lane++)
            panel.oldest[lane] = sight.oldest, panel.newest[lane] = sight.newest;
        for (Int lane = 0; lane < lanes; lane += LANES)
            spread_heads(heads + lane, least(LANES, lanes - lane), panel.q + lane, PANEL);
    }

    template <class Fetch>
    void attend(QueryPanel& panel, Int first, Int count, const Fetch& fetch) {
        alignas(64) float scores[BLOCK_KEYS * PANEL];
        const Int head_size = queries.head_size, share_steps = steps_for(count);
        multiply_rows<PAIRS>(panel.q, keys, KEY_STRIDE, steps_for(head_size), count, scores, false,
                             fetch);
        for (Int i = count * PANEL; i < share_steps * PER_WORD * PANEL; i += LANES)
            store(scores + i, splat(-__builtin_inff()));
        for (Int lane = 0; lane < PANEL; lane += LANES)
            weigh(panel, lane, first, count, share_steps, scores + lane);
        multiply_rows<PAIRS>((const uint32_t*)scores, values, size, share_steps, head_size,
                             panel.totals, true, fetch);
    }

    // Replaces one vector of queries' scores with their shares, as a panel.
    void weigh(QueryPanel& panel, Int lane, Int first, Int count, Int share_steps, float* scores) {
        const Floats before = load<Floats>(panel.highest + lane);
        const bool all_seen =
            first + count <= panel.newest[lane] + 1 && first >= panel.oldest[lane + LANES - 1];
        // Most blocks need no mask or cap, and are scaled on their way into the exponential.
        const bool plain = all_seen && !queries.soft_cap && queries.scale > 0;
        const float scale = plain ? queries.scale : 1;
        if (!plain) mask(panel, lane, first, count, scores);
        Floats peaks[4] = {splat(UNSEEN), splat(UNSEEN), splat(UNSEEN), splat(UNSEEN)};
        for (Int key = 0; key < count; key += 4)
            UNROLL for (int i = 0; i < 4; i++)
                peaks[i] = larger(peaks[i], load<Floats>(scores + (key + i) * PANEL));
        const Floats peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
        const Floats highest = larger(before, peak * scale);

        const Floats offset = highest * LOG2_E;
        const bool rough = PAIRS || queries.dtype == Number::bf16;
        auto share = [&](Int key) INLINED {
            Floats score = load<Floats>(scores + key * PANEL);
            return rough ? rough_power_of_two(score * (scale * LOG2_E) - offset)
                         : power_of_two((score * scale - highest) * LOG2_E);
        };
        Floats weight{};
        for (Int step = 0; step < share_steps; step++) {
            Floats a = share(step * PER_WORD), b = PAIRS ? share(step * PER_WORD + 1) : a;
            weight += PAIRS ? a + b : a;
            store(scores + step * PANEL, to_words(a, b));
        }
        const Floats decay = exponential(before - highest);
        store(panel.highest + lane, highest);
        store(panel.weight + lane, load<Floats>(panel.weight + lane) * decay + weight);
        float* const end = panel.totals + queries.head_size * PANEL;
        for (float* total = panel.totals + lane; total < end; total += PANEL)
            store(total, load<Floats>(total) * decay);
    }

    // Scales and caps scores, and hides those that a query may not see.
    void mask(const QueryPanel& panel, Int lane, Int first, Int count, float* scores) const {
        const float scale = queries.scale, soft_cap = queries.soft_cap;
        const Words newest = load<Words>(panel.newest + lane);
        const Words reach = newest - load<Words>(panel.oldest + lane);
        for (Int key = 0; key < count; key++, scores += PANEL) {
            Floats score = cap_scores(load<Floats>(scores) * scale, soft_cap);
            // A later key's distance wraps around, and so is out of reach too.
            Words distance = newest - uint32_t(first + key);
            store(scores, distance <= reach ? score : splat(-__builtin_inff()));
        }
    }

    void write_results(const QueryPanel& panel, Int first) const {
        const Int head_size = queries.head_size, lanes = lanes_from(first);
        const Array out(queries.out, queries.dtype);
        Int places[PANEL];
        each_lane(first, [&](Int lane, Int token, Int head) {
            places[lane] = (token * queries.heads + head) * head_size;
        });
        for (Int lane = 0; lane < lanes; lane += LANES) {
            const Floats factor = 1.f / load<Floats>(panel.weight + lane);
            for (Int element = 0; element < head_size; element += LANES) {
                const float* totals = panel.totals + element * PANEL + lane;
                Words square[LANES];
                UNROLL for (int i = 0; i < LANES; i++)
                    square[i] = Words(load<Floats>(totals + i * PANEL) * factor);
                transpose(square);
                for (Int i = 0; i < least(LANES, lanes - lane); i++)
                    (out + places[lane + i]).set(element, head_size, Floats(square[i]));
            }
        }
    }

    const Queries queries;
    const QueryRows rows;
    const Int size, steps, panel_count;
    QueryPanel panels[QUERY_PANELS];
    uint32_t *keys, *values;
    float* row;  // Two rows of values, on their way to being pairs.
};

// Shares out the queries of sequences that have at least `fewest` of them, and calls
// attend(whether products are of pairs, rows). lengths(sequence) is roughly how many keys they see.
template <class Lengths, class Attend>
void share_out_queries(const Queries& queries, Int fewest, const Lengths& lengths,
                       const Attend& attend) {
    const Int rows = queries.starts[queries.sequences] * queries.heads;
    const Int panels = most(1, least(QUERY_PANELS, rows / (4 * thread_count() * PANEL)));
    const Int most_tasks = queries.sequences * queries.kv_heads + rows / PANEL;
    QueryRows* tasks = scratch<QueryRows>(Scratch::schedule, most_tasks);
    Int count = 0, cycles = 0;
    for (Int sequence = 0; sequence < queries.sequences; sequence++) {
        const Int tokens = queries.tokens_of(sequence);
        if (tokens < fewest) continue;
        cycles += tokens * queries.heads * queries.head_size * (2 + lengths(sequence) / 32);
        for (Int kv_head = 0; kv_head < queries.kv_heads; kv_head++)
            for (Int end = tokens * queries.group(); end > 0; end -= panels * PANEL)
                tasks[count++] = {sequence, kv_head, most(0, end - panels * PANEL), end};
    }
    parallel(count, cycles, [&](Int task) {
        if constexpr (MULTIPLIES_PAIRS)
            if (queries.dtype == Number::bf16) return attend(Constant<true>{}, tasks[task]);
        attend(Constant<false>{}, tasks[task]);
    });
}

}  // namespace
