// The KV cache. A page is [kv head][keys, values][token] rows. A row holds a head's elements,
// padded to whole vectors, and then its scale (int8), or its scale and lowest value (int4).
#pragma once

#include "numbers.h"

namespace {

constexpr Int padded_head(Number cache_type, Int head_size) {
    return round_up(head_size, cache_type == Number::i4 ? 32 : 16);
}

template <class Use>
INLINE void choose_cache(Number type, const Use& use) {
    using N = Number;
    choose<N::bf16, N::f32, N::f16, N::e4m3, N::e5m2, N::i8, N::i4>(type, use);
}

// A row's value is element * scale + lowest.
template <Number TYPE>
struct CacheRow {
    static constexpr bool SCALED = TYPE == Number::i8 || TYPE == Number::i4 || TYPE == Number::e4m3;
    static constexpr bool SHIFTED = TYPE == Number::i4;

    static INLINE Floats elements(const Byte* row, Int index) {
        // In each 32 four-bit elements, the first 16 are the low nibbles.
        if constexpr (TYPE == Number::i4)
            return from_nibble(Words(load_bytes(row + index / 32 * 16 + index % 16)) >>
                               (index & 16) / 4);
        else
            return load_floats<TYPE>(row + index * bytes_of(TYPE));
    }
    static INLINE float scale(const Byte* row, Int row_bytes) {
        if constexpr (TYPE == Number::i8) return load<float>(row + row_bytes - 4);
        if constexpr (TYPE == Number::i4) return halves(row + row_bytes - 4)[0];
        return TYPE == Number::e4m3 ? E4M3_SHORTFALL : 1;
    }
    static INLINE float lowest(const Byte* row, Int row_bytes) {
        return SHIFTED ? halves(row + row_bytes - 4)[1] : 0;
    }
    static INLINE void read(const Byte* row, Int row_bytes, Int size, float* out) {
        const float factor = scale(row, row_bytes), shift = lowest(row, row_bytes);
        for (Int i = 0; i < size; i += LANES)
            store(out + i, SCALED ? elements(row, i) * factor + shift : elements(row, i));
    }

  private:
    static INLINE Floats halves(const Byte* from) {
        return from_f16(Halves{load<uint16_t>(from), load<uint16_t>(from + 2)});
    }
};

INLINE Floats clamp(Floats value, float limit) {
    return larger(smaller(value, splat(limit)), splat(-limit));
}

void write_int8_row(Array x, Int size, Int padded, Byte* row) {
    Floats peak = splat(1e-20f);
    for (Int i = 0; i < size; i += LANES) peak = larger(peak, magnitude(x.get(i, size)));
    const float scale = lane_max(peak) / 127;
    for (Int i = 0; i < padded; i += LANES)
        store(row + i, low_bytes(Words(nearest(x.get(i, size) / scale))));
    store(row + padded, scale);
}

void write_int4_row(Array x, Int size, Int padded, Byte* row) {
    constexpr float LIMIT = 65504;
    Floats high = splat(-LIMIT), low = splat(LIMIT);
    for (Int i = 0; i < size; i += LANES) {
        Floats value = clamp(x.get(i, size), LIMIT);
        Ints real = lane_numbers() < int32_t(size - i);
        high = real ? larger(high, value) : high, low = real ? smaller(low, value) : low;
    }
    const Halves lowest = to_f16(splat(-lane_max(-low)));
    const Halves scale = to_f16(larger((lane_max(high) - from_f16(lowest)) / 15.f, splat(1e-7f)));
    auto codes = [&](Int i) {
        Floats steps = (x.get(i, size) - from_f16(lowest)) / from_f16(scale);
        return Words(nearest(larger(smaller(steps, splat(15)), Floats{})));
    };
    for (Int first = 0; first < padded; first += 32)
        for (Int i = 0; i < 16; i += LANES)
            store(row + first / 2 + i, low_bytes(codes(first + i) | codes(first + 16 + i) << 4));
    store(row + padded / 2, uint16_t(scale[0]));
    store(row + padded / 2 + 2, uint16_t(lowest[0]));
}

void write_row(Number type, Array x, Int size, Byte* row) {
    const Int padded = padded_head(type, size);
    if (type == Number::i8) return write_int8_row(x, size, padded, row);
    if (type == Number::i4) return write_int4_row(x, size, padded, row);
    for (Int i = 0; i < padded; i += LANES) {
        Floats value = x.get(i, size);
        if (type == Number::e4m3)
            store(row + i, low_bytes(narrow_float<4, 3>(clamp(value, 448))));
        else if (type == Number::e5m2)
            store(row + i, low_bytes(narrow_float<5, 2>(clamp(value, 57344))));
        else
            Array(row, type).set(i, value);
    }
}

// Bytes from a token's key to its value.
INLINE Int value_offset(const AttentionCall& call) { return call.page_size * call.row_bytes; }

INLINE Byte* key_row(const AttentionCall& call, Int page, Int kv_head, Int token) {
    return call.cache + page * call.page_stride + kv_head * 2 * value_offset(call) +
           token * call.row_bytes;
}

// The key rows of a sequence's positions [first, end).
INLINE void find_rows(const AttentionCall& call, Int sequence, Int kv_head, Int first, Int end,
                      const Byte** rows) {
    const int32_t* page = call.page_table + sequence * call.table_stride + first / call.page_size;
    const Int row_bytes = call.row_bytes;
    for (Int token = first % call.page_size; first < end; page++, token = 0) {
        const Byte* row = key_row(call, *page, kv_head, token);
        const Int count = least(call.page_size - token, end - first);
        for (Int i = 0; i < count; i++) *rows++ = row + i * row_bytes;
        first += count;
    }
}

// The first position that a query at `position` sees.
INLINE Int window_start(const AttentionCall& call, Int position) {
    return call.window ? most(0, position + 1 - call.window) : 0;
}

// A hidden score. It is finite, so that a query which has seen nothing yet computes no inf - inf.
constexpr float UNSEEN = -1e30f;

INLINE Floats cap_scores(Floats scores, float soft_cap) {
    return soft_cap ? soft_cap * hyperbolic_tangent(scores * (1 / soft_cap)) : scores;
}

}  // namespace
