// The calls that Python makes. Every field is one 64-bit word, in the order that Python sends.
// Strides count elements.
#pragma once

#include <cstdint>

using Int = int64_t;
using Byte = uint8_t;

// In the order of NUMBERS in native.py.
enum class Number : Int { f32, f16, bf16, e4m3, e5m2, i8, i4, fp4, e8m0, i32, i64 };
enum class Activation : Int { silu, gelu, gelu_tanh, relu2 };

// Weights in panels: see panels.py for the layout.
struct Matrix {
    const Byte* panels;
    const int32_t* group_index;  // Null where groups are runs of `group_size` columns.
    Int rows, columns;
    Number element, scale_type;
    Int groups, group_size;  // No groups means dense.
    Int zero_points, row_scales, leading_scales, may_round_inputs;
    Int panel_bytes;
};

struct LinearCall {
    const void* x;
    Int x_stride, tokens;
    void* out;
    Number dtype;
    const void* bias;
    Matrix weight;
};

struct RowsCall {
    const int64_t* indices;
    Int count;
    void* out;
    Number dtype;
    Matrix weight;
};

struct MoECall {
    const void* x;
    Int x_stride, tokens;
    const int32_t* expert_ids;
    Int ids_stride;
    const float* expert_weights;
    Int weights_stride;
    void* out;
    Number dtype;
    Activation activation;
    Int experts, top_k, gated, weighs_inputs;
    double limit, steepness;  // Those of a clamp. A limit of zero means that there is none.
    const void *gate_bias, *up_bias, *down_bias;
    Matrix gate, up, down;
};

// [tokens, heads, size]
struct Heads {
    const void* data;
    Int token_stride, head_stride;
};

struct AttentionCall {
    Heads q, k, v;
    Int tokens;
    void* out;
    Byte* cache;
    Int page_stride;
    const int32_t *query_starts, *lengths, *page_table;
    const int64_t* slots;
    Int sequences, table_stride;
    Number dtype, cache_type;
    Int heads, kv_heads, head_size, page_size, strip_tokens, window, chunked;
    double scale, soft_cap;
    const float* sinks;
    const int32_t* ahead;  // Null where attention is causal.
};

struct EncoderAttentionCall {
    Heads q, k, v;
    const int32_t* starts;
    Int segments;
    void* out;
    Number dtype;
    Int heads, kv_heads, head_size;
    double scale;
};

struct AdapterCall {
    const void* x;
    Int x_stride, tokens;
    void* result;
    const int32_t* token_slots;
    Int slots_stride;
    const void *down, *up;
    const int32_t* ranks;
    Number dtype;
    Int inputs, rank, slots, projections;
    const int64_t* widths;
};

struct NormCall {
    Heads x;
    Int tokens, heads;
    const void* residual;
    Int residual_stride;
    const float *weight, *bias;
    void *out, *total;
    Number dtype;
    Int width, centered;
    double eps, input_scale;
};

struct RotaryCall {
    Heads q, k;
    Int tokens, q_heads, k_heads;
    const float *cos, *sin;
    Int cos_stride, sin_stride;
    void *q_out, *k_out;
    Number dtype;
    Int head_size, rotary_size, interleaved;
};

struct ActivationCall {
    const void *gate, *up;
    Int gate_stride, up_stride, tokens;
    void* out;
    Number dtype;
    Activation activation;
    Int width;
};

struct RoutingCall {
    const void* scores;
    Int scores_stride, tokens;
    const float* bias;
    int32_t* expert_ids;
    float* expert_weights;
    Number dtype;
    Int experts, top_k, renormalize, sigmoid, groups, top_groups;
    double scale;
};

struct ArgmaxCall {
    const void* logits;
    Int logits_stride, rows, width;
    int64_t* tokens;
    Number dtype;
};

struct ConvolutionCall {
    const void* x;
    Int x_stride, tokens;
    const float *weight, *bias;
    void* history;
    const int32_t* query_starts;
    const int64_t* slots;
    Int sequences;
    void* out;
    Number dtype;
    Int activates;
    Activation activation;
    Int channels, width;
};

// What the delta rule and the state space have in common.
struct MatrixStateCall {
    Heads q, k, v;
    Int tokens;
    const void* decay;
    Int decay_stride;
    const float *decay_bias, *rates;
    float* state;
    const int32_t* query_starts;
    const int64_t* slots;
    Int sequences;
    void* out;
    Number dtype;
    Int key_heads, value_heads, key_size, value_size;
};

struct DeltaNetCall : MatrixStateCall {
    const void* write;
    Int write_stride;
};

struct StateSpaceCall : MatrixStateCall {
    const float* skip;
};

// A step's sequences, in a cache that has one row for each token.
struct PagedRows {
    Byte* cache;
    Int row_bytes, page_size;
    const int32_t *query_starts, *lengths, *page_table;
    const int64_t* slots;
    Int tokens, sequences, table_stride;
};

struct LatentAttentionCall {
    Heads q, q_rotary;
    const void *latent, *k_rotary;
    Int latent_stride, k_rotary_stride;
    const int32_t* chosen;  // Null unless attention is sparse.
    Int chosen_stride, top_k;
    const void* weight;
    PagedRows paged;
    void* out;
    Number dtype, cache_type;
    Int heads, latent_size, key_size, rotary_size, value_size;
    double scale;
};

struct IndexerCall {
    Heads q;
    const void *k, *weights;
    Int k_stride, weights_stride;
    PagedRows paged;
    int32_t* out;
    Number dtype;
    Int heads, head_size, top_k;
};

// The kernels of one instruction set.
struct Kernels {
    void (*linear)(const LinearCall&);
    void (*rows)(const RowsCall&);
    void (*moe)(const MoECall&);
    void (*attention)(const AttentionCall&);
    void (*norm)(const NormCall&);
    void (*rotary)(const RotaryCall&);
    void (*activation)(const ActivationCall&);
    void (*routing)(const RoutingCall&);
    void (*argmax)(const ArgmaxCall&);
    void (*convolution)(const ConvolutionCall&);
    void (*delta_net)(const DeltaNetCall&);
    void (*state_space)(const StateSpaceCall&);
    void (*latent_attention)(const LatentAttentionCall&);
    void (*indexer)(const IndexerCall&);
    void (*encoder_attention)(const EncoderAttentionCall&);
    void (*adapters)(const AdapterCall&);
    // Adds `parts` arrays that lie `stride` bytes apart, in order.
    void (*sum)(Number dtype, const Byte* first, Int stride, Int parts, Int count, void* out);
    // Multiplies in registers alone and returns the operations done, to measure the peak rate.
    Int (*spin_arithmetic)(Number inputs, Int rounds);
    // Reads memory in order, to measure its bandwidth.
    void (*read_memory)(const Byte* data, Int bytes);
};

// A failure that Python raises as an exception.
struct Failure {
    char message[200];
};
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

constexpr Int bits_of(Number type) {
    switch (type) {
        case Number::i64: return 64;
        case Number::f32:
        case Number::i32: return 32;
        case Number::f16:
        case Number::bf16: return 16;
        case Number::i4:
        case Number::fp4: return 4;
        default: return 8;
    }
}
constexpr Int bytes_of(Number type) { return bits_of(type) / 8; }
constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }
constexpr Int least(Int a, Int b) { return a < b ? a : b; }
constexpr Int most(Int a, Int b) { return a > b ? a : b; }
