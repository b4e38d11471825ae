// The residual sum, then RMSNorm or LayerNorm.
#pragma once

#include "numbers.h"
#include "pool.h"

namespace {

void norm_row(const NormCall call, Int row) {
    const Int width = call.width;
    Array x = head_of(call.x, call.dtype, row / call.heads, row % call.heads);
    if (call.residual) {
        Array residual = Array(call.residual, call.dtype) + row * call.residual_stride;
        Array total = Array(call.total, call.dtype) + row * width;
        const float input_scale = call.input_scale;
        for (Int i = 0; i < width; i += LANES)
            total.set(i, width, residual.get(i, width) + x.get(i, width) * input_scale);
        x = total;
    }
    float mean = 0;
    if (call.centered) {
        Floats sum{};
        for (Int i = 0; i < width; i += LANES) sum += x.get(i, width);
        mean = lane_sum(sum) / width;
    }
    Floats squares{};
    for (Int i = 0; i < width; i += LANES) {
        Floats value = lane_numbers() < int32_t(width - i) ? x.get(i, width) - mean : Floats{};
        squares += value * value;
    }
    const float factor = 1 / __builtin_sqrtf(lane_sum(squares) / width + float(call.eps));
    Array out = Array(call.out, call.dtype) + row * width;
    for (Int i = 0; i < width; i += LANES) {
        Floats value = (x.get(i, width) - mean) * factor;
        if (call.weight) value *= Array(call.weight, Number::f32).get(i, width);
        if (call.bias) value += Array(call.bias, Number::f32).get(i, width);
        out.set(i, width, value);
    }
}

void norm(const NormCall& call) {
    const Int rows = call.tokens * call.heads;
    parallel(rows, rows * call.width, [&](Int row) { norm_row(call, row); });
}

}  // namespace
