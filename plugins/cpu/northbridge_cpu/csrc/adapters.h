// Low-rank adapters. Tokens are sorted by slot, so that each adapter is read once for many of them.
// Their inputs go down to the adapter's rank, and from there up into the result.
#pragma once

#include "pool.h"
#include "tile.h"

namespace {

// Tokens that pass an adapter together. Their inputs should stay in the second cache.
constexpr Int COHORT_TOKENS = 96;
// Going down, a tile is this many rows of an adapter by this many tokens.
constexpr int DOWN_ROWS = 4, DOWN_TOKENS = REGISTERS * 3 / 4 / DOWN_ROWS;
// Going up, a task is this many columns.
constexpr Int UP_COLUMNS = 8 * PANEL;

// Some tokens of one slot.
struct Cohort {
    Int slot, count;
    const int32_t* tokens;
    float* inner;  // [projection][row, padded to DOWN_ROWS][token]
};

// Adapters are rewritten in place and so are not in panels: these sums are added across lanes.
// Writes out[row * out_stride + token], and fetches from `later` as many bytes as the rows have.
template <Number TYPE, int TOKENS>
OUTLINED void down_tile(const Byte* const* rows, const Byte* const* x, Int columns, float* out,
                        Int out_stride, Lookahead later) {
    constexpr bool PAIRS = MULTIPLIES_PAIRS && TYPE == Number::bf16;
    constexpr Int STEP = PAIRS ? 2 * LANES : LANES;
    Floats sums[DOWN_ROWS][TOKENS] = {};
    auto add = [&](auto words) INLINED {
        Words inputs[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) inputs[t] = words(Array(x[t], TYPE));
        UNROLL for (int r = 0; r < DOWN_ROWS; r++) {
            const Words weights = in_register(words(Array(rows[r], TYPE)));
            UNROLL for (int t = 0; t < TOKENS; t++)
                sums[r][t] = multiply_add<PAIRS>(sums[r][t], weights, inputs[t]);
        }
    };
    // The ragged end goes first, so that no call comes between the loop and its sums.
    const Int whole = columns / STEP * STEP;
    if (whole < columns)
        add([&](Array row) INLINED {
            return PAIRS ? row.pairs(whole, columns) : Words(row.get(whole, columns));
        });
    for (Int i = 0; i < whole; i += STEP) {
        later.fetch<ceil_div(DOWN_ROWS * STEP * bytes_of(TYPE), 64)>();
        add([&](Array row) INLINED {
            return PAIRS ? load<Words>((row + i).data) : Words(row.get(i));
        });
    }
    UNROLL for (int r = 0; r < DOWN_ROWS; r++)
        UNROLL for (int t = 0; t < TOKENS; t++) out[r * out_stride + t] = lane_sum(sums[r][t]);
}

class Adapters {
  public:
    explicit Adapters(const AdapterCall& call)
        : call(call), padded_rank(round_up(call.rank, DOWN_ROWS)) {
        for (Int p = 0; p < call.projections; p++)
            outputs += call.widths[p], strips += ceil_div(call.widths[p], UP_COLUMNS);
        form_cohorts();
    }

    void run() const {
        const Int tiles = padded_rank / DOWN_ROWS, down_tasks = call.projections * tiles;
        parallel(cohort_count * down_tasks, work * call.inputs / LANES, [&](Int task) {
            const Int part = task % down_tasks;
            go_down(cohorts[task / down_tasks], part / tiles, part % tiles * DOWN_ROWS);
        });
        parallel(cohort_count * strips, work * outputs / call.projections / LANES, [&](Int task) {
            Int projection = 0, start = 0, offset = task % strips * UP_COLUMNS;
            while (offset >= call.widths[projection]) {
                offset -= round_up(call.widths[projection], UP_COLUMNS);
                start += call.widths[projection++];
            }
            const Int columns = least(UP_COLUMNS, call.widths[projection] - offset);
            go_up(cohorts[task / strips], projection, start + offset, columns);
        });
    }

  private:
    Int rank_of(Int slot, Int projection) const {
        return call.ranks[slot * call.projections + projection];
    }

    float* inner_of(const Cohort& cohort, Int projection) const {
        return cohort.inner + projection * padded_rank * cohort.count;
    }

    // Over all projections.
    Int rows_of(Int slot) const {
        Int rows = 0;
        for (Int p = 0; p < call.projections; p++) {
            const Int rank = rank_of(slot, p);
            if (rank < 0 || rank > call.rank) fail("an adapter cannot have rank %d", int(rank));
            rows += rank;
        }
        return rows;
    }

    // Leaves out tokens with no adapter, and those whose adapter skips this layer.
    void form_cohorts() {
        const Int most_cohorts = call.slots + call.tokens / COHORT_TOKENS;
        const Int bytes = most_cohorts * sizeof(Cohort) + (call.slots + call.tokens) * 4;
        cohorts = static_cast<Cohort*>(scratch_bytes(Scratch::schedule, bytes));
        int32_t* const places = reinterpret_cast<int32_t*>(cohorts + most_cohorts);
        int32_t* const sorted = places + call.slots;
        auto slot_of = [&](Int token) { return call.token_slots[token * call.slots_stride]; };

        std::memset(places, 0, call.slots * 4);
        for (Int token = 0; token < call.tokens; token++) {
            if (slot_of(token) >= call.slots) fail("there is no adapter slot %d", slot_of(token));
            if (slot_of(token) >= 0) places[slot_of(token)]++;
        }
        const Int by_token = call.projections * padded_rank;
        float* const inner = scratch<float>(Scratch::hidden, call.tokens * by_token);
        for (Int slot = 0, start = 0; slot < call.slots; slot++) {
            const Int tokens = places[slot], rows = tokens ? rows_of(slot) : 0;
            const Int parts = rows ? ceil_div(tokens, COHORT_TOKENS) : 0;
            for (Int part = 0; part < parts; part++) {
                const Int first = start + tokens * part / parts;
                const Int count = start + tokens * (part + 1) / parts - first;
                cohorts[cohort_count++] = {slot, count, sorted + first, inner + first * by_token};
            }
            // Reading an adapter from memory costs about as much as four tokens do.
            work += rows * (tokens + 4);
            places[slot] = start;
            start += tokens;
        }
        for (Int token = 0; token < call.tokens; token++)
            if (slot_of(token) >= 0) sorted[places[slot_of(token)]++] = token;
    }

    void go_down(const Cohort& cohort, Int projection, Int first_row) const {
        const Int rank = rank_of(cohort.slot, projection), inputs = call.inputs;
        if (first_row >= rank) return;
        const Int matrix = cohort.slot * call.projections + projection;
        const Array down = Array(call.down, call.dtype) + matrix * call.rank * inputs;
        // Rows past the rank repeat the last, and their sums are then cleared.
        const Byte* rows[DOWN_ROWS];
        for (Int r = 0; r < DOWN_ROWS; r++)
            rows[r] = (down + least(first_row + r, rank - 1) * inputs).data;
        const Byte* x[COHORT_TOKENS];
        for (Int t = 0; t < cohort.count; t++)
            x[t] = (Array(call.x, call.dtype) + cohort.tokens[t] * call.x_stride).data;

        float* const out = inner_of(cohort, projection) + first_row * cohort.count;
        const Byte* next_rows = (down + (first_row + DOWN_ROWS) * inputs).data;
        choose<Number::bf16, Number::f32, Number::f16>(call.dtype, [&](auto type) {
            constexpr Number TYPE = type;
            each_tile<DOWN_TOKENS>(cohort.count, [&](auto count, Int first, Int index) {
                const Lookahead later{next_rows, index == 0 ? 64 : 0};
                down_tile<TYPE, count>(rows, x + first, inputs, out + first, cohort.count, later);
            });
        });
        for (Int r = rank - first_row; r < DOWN_ROWS; r++)
            std::memset(out + r * cohort.count, 0, cohort.count * sizeof(float));
    }

    void go_up(const Cohort& cohort, Int projection, Int start, Int columns) const {
        const Int rank = rank_of(cohort.slot, projection), steps = round_up(rank, DOWN_ROWS);
        if (!rank) return;
        const Array up = Array(call.up, call.dtype) + (cohort.slot * call.rank * outputs + start);
        const uint32_t* panels = read_up(up, rank, columns);
        // This thread will probably want the next columns.
        Int fetched = 0;
        auto fetch = [&]() INLINED {
            if (fetched < rank) (up + (fetched++ * outputs + columns)).fetch(UP_COLUMNS);
        };
        const uint32_t* inner = reinterpret_cast<uint32_t*>(inner_of(cohort, projection));
        auto result_of = [&](Int t) INLINED {
            return Array(call.result, call.dtype) + (cohort.tokens[t] * outputs + start);
        };
        for (Int first = 0; first < cohort.count; first += TILE_TOKENS) {
            const Int tokens = least(TILE_TOKENS, cohort.count - first);
            for (Int t = first; t < first + tokens; t++) result_of(t).fetch(columns);
            alignas(64) float sums[UP_COLUMNS / PANEL][TILE_TOKENS * PANEL];
            for (Int p = 0; p * PANEL < columns; p++)
                multiply_rows<false>(panels + p * steps * PANEL, inner + first, cohort.count, steps,
                                     tokens, sums[p], false, fetch);
            for (Int t = 0; t < tokens; t++) {
                const Array result = result_of(first + t);
                for (uint32_t i = 0; i < columns; i += LANES) {
                    const Floats added = load<Floats>(sums[i / PANEL] + t * PANEL + i % PANEL);
                    result.set(i, columns, result.get(i, columns) + added);
                }
            }
        }
        while (fetched < rank) fetch();
    }

    // Some columns of a slot's second matrix as panels of floats, with zeros to fill four steps.
    const uint32_t* read_up(Array up, Int rank, Int columns) const {
        const Int steps = round_up(rank, DOWN_ROWS);
        uint32_t* const panels = scratch<uint32_t>(Scratch::task, steps * UP_COLUMNS);
        for (Int r = 0; r < steps; r++) {
            const Array row = up + r * outputs;
            for (Int first = 0; first < columns; first += PANEL)
                UNROLL for (int i = 0; i < PANEL; i += LANES)
                    store(panels + first * steps + r * PANEL + i,
                          r < rank ? row.get(first + i, columns) : Floats{});
        }
        return panels;
    }

    const AdapterCall& call;
    const Int padded_rank;
    Int outputs = 0, strips = 0;
    Cohort* cohorts;
    Int cohort_count = 0;
    Int work = 0;  // Rows of adapters times their tokens.
};

void adapters(const AdapterCall& call) { Adapters(call).run(); }

}  // namespace
