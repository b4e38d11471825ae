// Reading and writing each number type as floats, and the functions that kernels need of them.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "simd.h"

namespace {

template <auto VALUE>
using Constant = std::integral_constant<decltype(VALUE), VALUE>;

// Calls `use` with whichever of the options equals `value`, as a compile-time constant.
template <auto... OPTIONS, class T, class Use>
INLINE void choose(T value, const Use& use) {
    (void)((value == OPTIONS && (use(Constant<OPTIONS>{}), true)) || ...);
}

// The same for a count of 1 to MAX.
template <int MAX, class Use>
INLINE void choose_count(Int count, const Use& use) {
    if (count == MAX) return use(Constant<MAX>{});
    if constexpr (MAX > 1) choose_count<MAX - 1>(count, use);
}

// e4m3 is read by moving its bits into a float16, which makes it this many times too small.
constexpr float E4M3_SHORTFALL = 256;

template <Number TYPE>
INLINE Floats load_floats(const Byte* from) {
    if constexpr (TYPE == Number::f32) return load<Floats>(from);
    if constexpr (TYPE == Number::f16) return from_f16(load<Halves>(from));
    if constexpr (TYPE == Number::bf16) return from_bf16(load<Halves>(from));
    if constexpr (TYPE == Number::e4m3) return from_f16(load_bytes_as_halves(from) << 7 & 0xBF80);
    if constexpr (TYPE == Number::e5m2) return from_f16(load_bytes_as_halves(from) << 8);
    if constexpr (TYPE == Number::i8) return to_floats(load_signed_bytes(from));
    if constexpr (TYPE == Number::e8m0) {
        Ints exponent = load_bytes(from);
        return exponent == 0 ? splat(0x1p-127f) : Floats(exponent << 23);
    }
}

// An array of activations: float32, float16 or bfloat16.
struct Array {
    Byte* data;
    Number type;

    Array(const void* data, Number type) : data((Byte*)data), type(type) {}
    INLINE Int item_bytes() const { return type == Number::f32 ? 4 : 2; }
    INLINE Array operator+(Int offset) const { return {data + offset * item_bytes(), type}; }

    INLINE Floats get(Int index) const {
        if (type == Number::bf16) return load_floats<Number::bf16>(data + 2 * index);
        if (type == Number::f32) return load_floats<Number::f32>(data + 4 * index);
        return load_floats<Number::f16>(data + 2 * index);
    }
    INLINE void set(Int index, Floats value) const {
        if (type == Number::bf16) return store(data + 2 * index, to_bf16(value));
        if (type == Number::f32) return store(data + 4 * index, value);
        store(data + 2 * index, to_f16(value));
    }

    // These touch nothing from `end` on, which reads as zero.
    INLINE Floats get(Int index, Int end) const {
        return __builtin_expect(index + LANES <= end, 1) ? get(index) : get_tail(*this, index, end);
    }
    INLINE void set(Int index, Int end, Floats value) const {
        if (__builtin_expect(index + LANES <= end, 1)) return set(index, value);
        set_tail(*this, index, end, value);
    }
    INLINE float one(Int index) const { return get_tail(*this, index, index + 1)[0]; }
    // Twice LANES bfloat16 elements, as they are stored.
    INLINE Words pairs(Int index, Int end) const {
        if (__builtin_expect(index + 2 * LANES <= end, 1)) return load<Words>(data + 2 * index);
        Words held{};
        if (index < end) std::memcpy(&held, data + 2 * index, 2 * (end - index));
        return held;
    }

    INLINE void fetch(Int count) const {
        const Byte* end = data + count * item_bytes();
        for (const Byte* line = data - uintptr_t(data) % 64; line < end; line += 64) prefetch(line);
    }

  private:
    OUTLINED static Floats get_tail(Array array, Int index, Int end) {
        Floats held{};
        if (index < end)
            std::memcpy(&held, (array + index).data, (end - index) * array.item_bytes());
        return Array(&held, array.type).get(0);
    }
    OUTLINED static void set_tail(Array array, Int index, Int end, Floats value) {
        Floats held;
        Array(&held, array.type).set(0, value);
        if (index < end)
            std::memcpy((array + index).data, &held, (end - index) * array.item_bytes());
    }
};

INLINE Array head_of(const Heads& heads, Number type, Int token, Int head) {
    return Array(heads.data, type) + (token * heads.token_stride + head * heads.head_stride);
}

// x * factor as floats in `out`, with zeros to the end of the last vector.
INLINE const float* scaled(Array x, Int size, float factor, float* out) {
    for (Int i = 0; i < size; i += LANES) store(out + i, x.get(i, size) * factor);
    return out;
}

constexpr float LOG2_E = 1.44269504f;

// Exactly zero below -87, so that masked scores weigh nothing. NaN stays NaN.
INLINE Floats exponential(Floats x) {
    Floats held = smaller(splat(88), larger(splat(-87), x));
    Ints power = nearest(held * LOG2_E);
    Floats whole = to_floats(power), r = held - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats series = splat(1.f / 720);
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
    return x < -87.f ? Floats{} : series * Floats((power + 127) << 23);
}

// 2 to the power x <= 0, about as exact as `exponential` and in fewer operations.
// Exactly zero from -127 down. NaN stays NaN.
INLINE Floats power_of_two(Floats x) {
    // Adding this leaves the result's exponent, with its bias, in the low bits.
    constexpr float ROUNDER = 0x1.8p23f + 127;
    x = larger(splat(-127), x);
    Floats whole = x + ROUNDER, r = x - (whole - ROUNDER);
    Floats series = (0.00132647271f * r + 0.00967151265f) * r + 0.0555073374f;
    series = ((series * r + 0.240222421f) * r + 0.693146978f) * r + 1.f;
    return series * Floats(Words(whole) << 23);
}

// 2 to the power x <= 0, within 0.02%: enough for a result that becomes a bfloat16.
// Exactly zero from -127 down.
INLINE Floats rough_power_of_two(Floats x) {
    constexpr float ROUNDER = 0x1.8p23f;
    x = larger(splat(-127), x);
    Floats whole = x + ROUNDER, r = x - (whole - ROUNDER);
    Floats series = ((0.05500893f * r + 0.24221096f) * r + 0.69328293f) * r + 1.f;
    return Floats(Words(series) + (Words(whole) << 23));
}

INLINE Floats hyperbolic_tangent(Floats x) { return 1.f - 2.f / (exponential(x + x) + 1.f); }

}  // namespace
