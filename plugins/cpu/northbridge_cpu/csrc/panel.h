// One panel of a weight matrix, in any encoding, times some tokens. There are four ways:
//   - floats and bfloat16 pairs go to the tiles as they are stored;
//   - for a few tokens, other elements are decoded in registers;
//   - for more, a chunk at a time is decoded into the first cache, and goes to the tiles;
//   - integer elements and rounded inputs are multiplied as integers.
#pragma once

#include "inputs.h"
#include "pool.h"

namespace {

constexpr int DECODING_TOKENS = VECTORS == 2 ? 4 : 2;
constexpr int ROUNDED_TOKENS = VECTORS == 2 ? 6 : 2;
// How far ahead of the arithmetic weights are fetched, at least.
constexpr Int LOOKAHEAD_BYTES = 4096;

bool has_plain_scales(const Matrix& matrix) {
    return !matrix.zero_points && !matrix.row_scales && !matrix.group_index &&
           matrix.group_size % BLOCK == 0 && bits_of(matrix.scale_type) >= 16;
}

Form form_for(const Matrix& matrix, Number dtype, Int tokens) {
    const bool integers = matrix.element == Number::i8 || matrix.element == Number::i4;
    if (matrix.may_round_inputs && integers && WIDEST_DOT_CODE && has_plain_scales(matrix))
        return Form::rounded;
    const bool repays = matrix.element == Number::bf16 || tokens > DECODING_TOKENS;
    return MULTIPLIES_PAIRS && dtype == Number::bf16 && repays ? Form::pairs : Form::floats;
}

struct Panel {
    Array stored_scales;
    const Byte* codes;
    const int32_t* group_index;
    uint32_t group_size;
    // Both are [group][PANEL], and `zero_stride` is 0 where all groups share one row of zeros.
    // Rounded inputs need neither.
    const float *scales, *zeros;
    Int zero_stride;

    Panel(const Matrix& matrix, const Byte* bytes, Form form)
        : stored_scales(bytes, matrix.scale_type) {
        const Int columns = round_up(matrix.columns, BLOCK), count = matrix.groups * PANEL;
        codes = bytes + matrix.panel_bytes - columns * PANEL * bits_of(matrix.element) / 8;
        group_index = matrix.group_index, group_size = matrix.group_size;
        zero_stride = matrix.zero_points ? PANEL : 0;
        scales = zeros = nullptr;
        if (!count || form == Form::rounded) return;

        // Columns of padding may fall in groups past the last, whose scale is zero.
        const Int padded = count + BLOCK / 8 * PANEL;
        float *scale = scratch<float>(Scratch::scales, 2 * padded), *zero = scale + padded;
        scales = scale, zeros = zero;
        const Byte* stored_zeros = bytes + count * bytes_of(matrix.scale_type);
        const Byte* row_scales = stored_zeros + (matrix.zero_points ? count : 0);
        Floats factors[VECTORS];
        for (int v = 0; v < VECTORS; v++) {
            factors[v] = matrix.row_scales ? load<Floats>(row_scales + v * LANES * 4) : splat(1);
            if (matrix.element == Number::e4m3) factors[v] *= E4M3_SHORTFALL;
            if (matrix.scale_type == Number::e4m3) factors[v] *= E4M3_SHORTFALL;
        }
        using N = Number;
        choose<N::f32, N::f16, N::bf16, N::e4m3, N::e8m0>(matrix.scale_type, [&](auto type) {
            for (Int i = 0; i < count; i += PANEL)
        UNROLL for (int v = 0; v < VECTORS; v++) {
                    const Int at = i + v * LANES;
                    store(scale + at, load_floats<type>(bytes + at * bytes_of(type)) * factors[v]);
                }
        });
        for (Int i = count; i < padded; i += LANES) {
            store(scale + i, Floats{});
            if (matrix.zero_points) store(zero + i, Floats{});
        }
        // int8 codes are stored with 128 added.
        const float lift = matrix.element == Number::i8 ? 128 : 0;
        if (matrix.zero_points)
            for (Int i = 0; i < count; i += LANES)
                store(zero + i, load_floats<Number::i8>(stored_zeros + i) + lift);
        else
            for (Int i = 0; i < PANEL; i += LANES)
                store(zero + i, splat(matrix.element == Number::i4 ? 8 : lift));
    }
};

// Follows the groups along a row, without a division at every step.
struct GroupCursor {
    uint32_t size, group, left;

    INLINE GroupCursor(const Panel& panel, uint32_t column)
        : size(panel.group_size), group(size ? column / size : 0),
          left(size ? size - column % size : ~0u) {}
    INLINE void advance(uint32_t columns) {
        if (!(left -= columns)) group++, left = size;
    }
};

// Column j of the eight at `codes`, for the outputs of vector v, before scaling.
template <Number ELEMENT>
INLINE Floats element_at(const Byte* codes, int j, int v) {
    auto words = [&](int step) INLINED {
        return load<Words>(codes + (step * PANEL + v * LANES) * 4);
    };
    if constexpr (ELEMENT == Number::bf16)
        return Floats(j % 2 ? words(j / 2) & 0xFFFF0000 : words(j / 2) << 16);
    else if constexpr (ELEMENT == Number::i8)
        return to_floats(Ints(words(j / 4) >> (j % 4 * 8) & 255));
    else if constexpr (ELEMENT == Number::i4)
        return from_nibble(words(0) >> (j * 4));
    else if constexpr (ELEMENT == Number::fp4)
        return from_fp4(words(0) >> (j * 4));
    else
        return load_floats<ELEMENT>(codes + (j * PANEL + v * LANES) * bytes_of(ELEMENT));
}

// Fetches to make for every eight columns: enough for their codes and their share of the scales.
constexpr int fetches_for(Number element) { return bits_of(element) / 2 + (bits_of(element) < 16); }

// Calls use(k, v, values, scale) for k = 0, 8, ...: vector v of column k + j is values[j] * scale.
template <Number ELEMENT, bool INDEXED, class Use>
INLINE void decode_columns(const Panel panel, Int first, Int columns, Lookahead ahead,
                           const Use& use) {
    constexpr bool INTEGERS = ELEMENT == Number::i8 || ELEMENT == Number::i4;
    constexpr Int EIGHT_COLUMNS = PANEL * bits_of(ELEMENT);
    const Byte* codes = panel.codes + first / 8 * EIGHT_COLUMNS;
    GroupCursor cursor(panel, first);
    for (Int k = 0; k < columns; k += 8, codes += EIGHT_COLUMNS, cursor.advance(8)) {
        ahead.fetch<fetches_for(ELEMENT)>();
        UNROLL for (int v = 0; v < VECTORS; v++) {
            auto scale_of = [&](Int group) INLINED {
                return load<Floats>(panel.scales + group * PANEL + v * LANES);
            };
            Floats values[8];
            UNROLL for (int j = 0; j < 8; j++) {
                const Int group = INDEXED ? panel.group_index[first + k + j] : cursor.group;
                values[j] = element_at<ELEMENT>(codes, j, v);
                if constexpr (INTEGERS)
                    values[j] -= load<Floats>(panel.zeros + group * panel.zero_stride + v * LANES);
                if constexpr (INDEXED) values[j] *= scale_of(group);
            }
            constexpr bool SCALED = INDEXED || bits_of(ELEMENT) == 16;
            use(k, v, values, SCALED ? splat(1) : scale_of(cursor.group));
        }
    }
}

template <Number ELEMENT, bool INDEXED, int TOKENS>
OUTLINED void decoding_tile(const Panel& panel, Int first, Int columns, const float* x, float* out,
                            Lookahead ahead) {
    Sums<TOKENS, 1> sums(out, first > 0);
    auto add = [&](Int k, int v, const Floats* values, Floats scale) INLINED {
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const float* inputs = x + t * CHUNK + k;
            Floats even = values[0] * inputs[0], odd = values[1] * inputs[1];
            UNROLL for (int j = 2; j < 8; j += 2)
                even += values[j] * inputs[j], odd += values[j + 1] * inputs[j + 1];
            sums.at[0][t][v] += (even + odd) * scale;
        }
    };
    decode_columns<ELEMENT, INDEXED>(panel, first, columns, ahead, add);
    sums.write(out);
}

template <Number ELEMENT, bool INDEXED, bool PAIRS>
OUTLINED void decode_chunk(const Panel& panel, Int first, Int columns, uint32_t* out) {
    auto write = [&](Int k, int v, const Floats* values, Floats scale) INLINED {
        uint32_t* to = out + (PAIRS ? k / 2 : k) * PANEL + v * LANES;
        UNROLL for (int j = 0; j < 8; j += 2) {
            const Floats a = values[j] * scale, b = values[j + 1] * scale;
            if constexpr (PAIRS) store(to + j / 2 * PANEL, make_pairs(a, b));
            else store(to + j * PANEL, a), store(to + (j + 1) * PANEL, b);
        }
    };
    decode_columns<ELEMENT, INDEXED>(panel, first, columns, {panel.codes, 0}, write);
}

template <int BITS, int TOKENS>
OUTLINED void rounded_tile(const Panel& panel, Int first, Int columns,
                                            const uint32_t* x, float* out, Lookahead ahead) {
    constexpr int FETCHES = fetches_for(BITS == 8 ? Number::i8 : Number::i4);
    Sums<TOKENS, 1> sums(out, first > 0);
    const Byte* codes = panel.codes + first * PANEL * BITS / 8;
    const Array all_scales = panel.stored_scales;
    GroupCursor cursor(panel, first);
    for (Int k = 0; k < columns; k += BLOCK, x += sizeof(RoundedBlock) / 4, cursor.advance(BLOCK)) {
        auto block = [&](int t) INLINED { return (const RoundedBlock*)(x + t * CHUNK); };
        // Codes too wide for the dot product take two passes, over their high and low halves.
        constexpr int WIDTH = least(BITS, WIDEST_DOT_CODE);
        auto pass = [&](int shift) INLINED {
            auto offset = [&](int t) INLINED {
                return shift ? Ints{} : Ints(splat_word(&block(t)->offset));
            };
            Ints dots[TOKENS][VECTORS];
            UNROLL for (int t = 0; t < TOKENS; t++)
                UNROLL for (int v = 0; v < VECTORS; v++) dots[t][v] = start_dots(offset(t));
            UNROLL for (int step = 0; step < BLOCK / 4; step++) {
                if (!shift && step % 2 == 0) ahead.fetch<FETCHES>();
                Words weights[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    weights[v] = load<Words>(codes + (step * BITS / 8 * PANEL + v * LANES) * 4);
                    weights[v] >>= BITS == 4 ? step % 2 * 4 : shift;
                    if constexpr (WIDTH == 4) weights[v] &= 0x0F0F0F0F;
                }
                UNROLL for (int t = 0; t < TOKENS; t++) {
                    Words input = splat_word(block(t)->values + step * 4);
                    UNROLL for (int v = 0; v < VECTORS; v++)
                        dots[t][v] = in_register(dot_bytes(dots[t][v], weights[v], input));
                }
            }
            UNROLL for (int v = 0; v < VECTORS; v++) {
                Floats scales = all_scales.get(cursor.group * PANEL + v * LANES);
                scales *= float(1 << shift);
                UNROLL for (int t = 0; t < TOKENS; t++)
                    sums.at[0][t][v] +=
                        to_floats(finish_dots(dots[t][v], offset(t))) * (scales * block(t)->scale);
            }
        };
        pass(0);
        if constexpr (WIDTH < BITS) pass(4);
        codes += BLOCK * PANEL * BITS / 8;
    }
    sums.write(out);
}

// The part of a product that one chunk of columns gives.
struct ChunkProduct {
    const Panel& panel;
    Int first, columns;
    const uint32_t* x;
    Int tokens;
    float* sums;
    const Byte* later;  // Weights to fetch meanwhile.
    Int later_bytes;

    template <int BITS>
    void rounded() const {
        const Int share = ceil_div(later_bytes, ceil_div(tokens, ROUNDED_TOKENS));
        const Int fetches = columns / 8 * fetches_for(BITS == 8 ? Number::i8 : Number::i4);
        const Int stride = Lookahead::over(later, share, fetches).stride;
        each_tile<ROUNDED_TOKENS>(tokens, [&](auto count, Int token, Int index) {
            rounded_tile<BITS, count>(panel, first, columns, x + token * CHUNK,
                                      sums + token * PANEL, {later + index * share, stride});
        });
    }

    template <bool PAIRS>
    void plain(const uint32_t* words) const {
        multiply_tiles<PAIRS, CHUNK>(words, x, 1, PAIRS ? columns / 2 : columns, tokens, sums,
                                     first > 0, later, later_bytes);
    }

    template <Number ELEMENT, bool INDEXED>
    void decoded(Form form) const {
        alignas(64) uint32_t words[CHUNK * PANEL];
        if constexpr (MULTIPLIES_PAIRS && bits_of(ELEMENT) < 16) {
            if (form == Form::pairs) {
                decode_chunk<ELEMENT, INDEXED, true>(panel, first, columns, words);
                return plain<true>(words);
            }
        }
        if (tokens > DECODING_TOKENS) {
            decode_chunk<ELEMENT, INDEXED, false>(panel, first, columns, words);
            return plain<false>(words);
        }
        auto ahead = Lookahead::over(later, later_bytes, columns / 8 * fetches_for(ELEMENT));
        choose_count<DECODING_TOKENS>(tokens, [&](auto count) {
            decoding_tile<ELEMENT, INDEXED, count>(panel, first, columns, (const float*)x, sums,
                                                   ahead);
        });
    }

    void run(Number element, Form form) const {
        using N = Number;
        auto stored = reinterpret_cast<const uint32_t*>(panel.codes);
        if (form == Form::rounded) {
            if constexpr (WIDEST_DOT_CODE > 0) element == N::i8 ? rounded<8>() : rounded<4>();
        } else if (element == N::f32) {
            plain<false>(stored + first * PANEL);
        } else if (element == N::bf16) {
            if constexpr (MULTIPLIES_PAIRS) plain<true>(stored + first / 2 * PANEL);
            else decoded<N::bf16, false>(form);
        } else if (element == N::f16) {
            decoded<N::f16, false>(form);
        } else {
            choose<N::i8, N::i4, N::e4m3, N::e5m2, N::fp4>(element, [&](auto type) {
                panel.group_index ? decoded<type, true>(form) : decoded<type, false>(form);
            });
        }
    }
};

// sums[token][PANEL] = the panel at `bytes` times tokens [token, token + tokens) of `inputs`.
// `following` is the panel that this thread will probably want next.
void multiply_panel(const Matrix& matrix, const Byte* bytes, const Byte* following,
                    const Inputs& inputs, Int token, Int tokens, float* sums) {
    const Panel panel(matrix, bytes, inputs.form);
    const Int columns = round_up(matrix.columns, BLOCK), step = chunk_columns(inputs.form);
    const Int bytes_per_block = ceil_div(matrix.panel_bytes, columns / BLOCK);
    // The first of several tiles reads a whole chunk, so all of it must have come by then.
    const Int chunk_bytes = step / BLOCK * bytes_per_block;
    Int fetched = panel.codes - bytes + LOOKAHEAD_BYTES;
    if (tokens > DECODING_TOKENS) fetched = least(fetched + chunk_bytes, matrix.panel_bytes);
    for (Int chunk = 0, first = 0; first < columns; chunk++, first += step) {
        const Int width = least(step, columns - first), share = width / BLOCK * bytes_per_block;
        const bool beyond = fetched + share / 2 > matrix.panel_bytes;
        const Byte* later = beyond ? following + (fetched - matrix.panel_bytes) : bytes + fetched;
        ChunkProduct{panel, first, width, inputs.at(chunk, token), tokens, sums, later, share}.run(
            matrix.element, inputs.form);
        fetched += share;
    }
}

// Roughly what a panel costs, for deciding whether to share the work.
Int panel_cycles(const Matrix& matrix, Int tokens) { return matrix.columns * (4 + tokens / 2); }

}  // namespace
