// Rotary position embedding.
#pragma once

#include "numbers.h"
#include "pool.h"

namespace {

INLINE void rotate_halves(Array x, Array out, Array cos, Array sin, Int half) {
    for (Int i = 0; i < half; i += LANES) {
        Floats a = x.get(i, half), b = (x + half).get(i, half);
        Floats c = cos.get(i, half), s = sin.get(i, half);
        out.set(i, half, a * c - b * s);
        (out + half).set(i, half, b * c + a * s);
    }
}

// Here cos and sin hold a value for each element, with the sign that it needs.
INLINE void rotate_neighbours(Array x, Array out, Array cos, Array sin, Int size) {
    for (Int i = 0; i < size; i += LANES) {
        Floats value = x.get(i, size);
        out.set(i, size, value * cos.get(i, size) + swap_neighbours(value) * sin.get(i, size));
    }
}

void rotate_token(const RotaryCall call, Int token) {
    const Int size = call.rotary_size;
    const float *cos = call.cos + token * call.cos_stride,
                *sin = call.sin + token * call.sin_stride;
    if (call.interleaved) {
        float* spread = scratch<float>(Scratch::task, 2 * size);
        for (Int i = 0; i < size; i++) {
            spread[i] = cos[i / 2];
            spread[size + i] = i % 2 ? sin[i / 2] : -sin[i / 2];
        }
        cos = spread, sin = spread + size;
    }
    auto rotate_heads = [&](const Heads& source, Int heads, void* result) {
        for (Int head = 0; head < heads; head++) {
            Array x = head_of(source, call.dtype, token, head);
            Array out = Array(result, call.dtype) + (token * heads + head) * call.head_size;
            Array c(cos, Number::f32), s(sin, Number::f32);
            if (call.interleaved)
                rotate_neighbours(x, out, c, s, size);
            else
                rotate_halves(x, out, c, s, size / 2);
            if (Int rest = call.head_size - size)
                std::memcpy((out + size).data, (x + size).data, rest * x.item_bytes());
        }
    };
    rotate_heads(call.q, call.q_heads, call.q_out);
    rotate_heads(call.k, call.k_heads, call.k_out);
}

void rotary(const RotaryCall& call) {
    const Int elements = call.tokens * (call.q_heads + call.k_heads) * call.head_size;
    parallel(call.tokens, elements / 2, [&](Int token) { rotate_token(call, token); });
}

}  // namespace
