// Compiled once for each instruction set, with KERNELS naming the table that results.
#include "activation.h"
#include "adapters.h"
#include "argmax.h"
#include "attention_decode.h"
#include "attention_encoder.h"
#include "attention_prefill.h"
#include "convolution.h"
#include "indexer.h"
#include "latent_attention.h"
#include "linear.h"
#include "matrix_state.h"
#include "moe.h"
#include "norm.h"
#include "probes.h"
#include "rotary.h"
#include "routing.h"
#include "rows.h"

namespace {

void attention(const AttentionCall& call) {
    const Cache cache(call);
    const Int cycles = call.tokens * call.kv_heads * call.head_size * 4;
    parallel(call.tokens, cycles, [&](Int token) { cache.write(token); });
    attend_decodes(cache);
    if (call.tokens > call.sequences) attend_prefills(call);
}

template <class T>
void sum_integers(const Byte* first, Int stride, Int parts, Int count, T* out) {
    for (Int i = 0; i < count; i++) {
        out[i] = 0;
        for (Int part = 0; part < parts; part++)
            out[i] += load<T>(first + part * stride + i * sizeof(T));
    }
}

void sum(Number dtype, const Byte* first, Int stride, Int parts, Int count, void* out) {
    if (dtype == Number::i32) return sum_integers(first, stride, parts, count, (uint32_t*)out);
    if (dtype == Number::i64) return sum_integers(first, stride, parts, count, (uint64_t*)out);
    for (Int i = 0; i < count; i += LANES) {
        Floats total{};
        for (Int part = 0; part < parts; part++)
            total += Array(first + part * stride, dtype).get(i, count);
        Array(out, dtype).set(i, count, total);
    }
}

}  // namespace

extern const Kernels KERNELS;
const Kernels KERNELS = {
    linear, rows, moe, attention, norm, rotary, gated_activation,
    routing, argmax, convolution, delta_net, state_space, latent_attention, indexer,
    encoder_attention, adapters, sum, spin_arithmetic, read_memory,
};
