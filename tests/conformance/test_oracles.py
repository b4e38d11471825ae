"""The reference and the suite's formulas against other people's implementations.

The suite then holds the reference to those formulas in every case; see test_standin.py.
"""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional
from transformers import GptOssConfig, MixtralConfig, NemotronHConfig, Qwen3MoeConfig
from transformers.activations import ACT2FN
from transformers.generation import logits_process
from transformers.models.glm4 import modeling_glm4
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama import modeling_llama
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from northbridge.backend import (
    AdapterSpec,
    AdapterWeights,
    AttentionBatch,
    AttentionSpec,
    Clamp,
    EncoderAttentionSpec,
    Encoding,
    GatedActivationSpec,
    Hardware,
    MoESpec,
    NormSpec,
    PackedWeight,
    RotarySpec,
    RoutingSpec,
)
from northbridge.reference.adapters import ReferenceAdapter
from northbridge.reference.attention import ReferenceAttention
from northbridge.reference.encoder import ReferenceEncoderAttention
from northbridge.reference.linear import ReferenceMoE
from northbridge.reference.ops import ReferenceGatedActivation, ReferenceNorm, ReferenceRotary
from northbridge.reference.routing import ReferenceRouting
from northbridge_conformance.kernels import (
    adapters,
    encoder_attention,
    gated_activation,
    moe,
    norm,
    rotary,
    routing,
    sampling,
)
from northbridge_conformance.kernels.attention import rig as attention

HOST = (Hardware(device="reference", card="host", memory_bytes=1 << 30), torch.device("cpu"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_all_equal(want, *candidates):
    for got in candidates:
        torch.testing.assert_close(got.double(), want.double(), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("window", "cap"), [(None, None), (300, None), (None, 2.0), (5, 2.0)])
def test_attention_is_dense_attention_in_float64(window, cap):
    """Long enough to span several of the reference's tiles of queries and of keys."""
    length, sizes = 1100, {"heads": 6, "kv_heads": 2, "head_size": 8, "page_size": 4}
    spec = AttentionSpec(dtype="float32", scale=0.4, window=window, soft_cap=cap, **sizes)
    q, k, v = (torch.randn(length, heads, 8) for heads in (6, 2, 2))
    wide_q, wide_k, wide_v = (t.double().transpose(0, 1) for t in (q, k, v))
    visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    scores = wide_q @ wide_k.repeat_interleave(3, 0).mT * 0.4
    change = cap * torch.tanh(scores / cap) - scores if cap else torch.zeros_like(scores)
    mask = change.masked_fill(~visible, -torch.inf)
    want = functional.scaled_dot_product_attention(
        wide_q, wide_k, wide_v, mask, scale=0.4, enable_gqa=True
    ).transpose(0, 1)

    pages = 1 + torch.randperm(length // 4, dtype=torch.int32)
    layouts = ReferenceAttention.page_layout(spec)
    cache = {n: page.stacked(1 + len(pages)).empty(HOST[1]) for n, page in layouts.items()}
    batch = AttentionBatch(
        query_starts=torch.tensor([0, length], dtype=torch.int32),
        lengths=torch.tensor([length], dtype=torch.int32),
        page_table=pages[None],
        slots=(pages[:, None] * 4 + torch.arange(4)).flatten(),
        decodes=0,
        host_query_starts=[0, length],
        host_lengths=[length],
    )
    kernel = ReferenceAttention(spec, *HOST)
    formula = attention.exact(spec, q, torch.arange(length), k, v).values
    assert_all_equal(want, kernel.run(q, k, v, cache, kernel.prepare(batch)), formula)


def test_an_image_is_seen_whole_as_in_gemma_3():
    length, window = 600, 40
    sizes = {"heads": 2, "kv_heads": 1, "head_size": 8, "page_size": length}
    spec = AttentionSpec(dtype="float32", scale=0.4, window=window, both_ways=True, **sizes)
    q, k, v = (torch.randn(length, heads, 8) for heads in (2, 1, 1))
    visible = torch.ones(length, length, dtype=torch.bool).tril()
    ahead = torch.zeros(length, dtype=torch.int32)
    for start, end in [(0, 9), (9, 20), (200, 520), (590, 600)]:
        visible[start:end, start:end] = True
        ahead[start:end] = torch.arange(end - start).flip(0)
    want = functional.scaled_dot_product_attention(
        *(t.transpose(0, 1) for t in (q, k, v)), visible.triu(1 - window), scale=0.4
    ).transpose(0, 1)

    layouts = ReferenceAttention.page_layout(spec)
    cache = {name: page.stacked(2).empty(HOST[1]) for name, page in layouts.items()}
    batch = AttentionBatch(
        query_starts=torch.tensor([0, length], dtype=torch.int32),
        lengths=torch.tensor([length], dtype=torch.int32),
        page_table=torch.ones((1, 1), dtype=torch.int32),
        slots=length + torch.arange(length),
        decodes=0,
        host_query_starts=[0, length],
        host_lengths=[length],
        ahead=ahead,
    )
    formula = attention.exact(spec, q, torch.arange(length), k, v, ahead=ahead).values
    assert_all_equal(want, ReferenceAttention(spec, *HOST).run(q, k, v, cache, batch), formula)


def test_encoder_attention_is_dense_attention_within_each_segment():
    spec = EncoderAttentionSpec(dtype="float32", heads=6, kv_heads=2, head_size=8, scale=0.4)
    starts = [0, 1, 1101, 1130]
    q, k, v = (torch.randn(starts[-1], heads, 8) for heads in (6, 2, 2))
    segments = torch.bucketize(torch.arange(starts[-1]), torch.tensor(starts), right=True)
    visible = segments[:, None] == segments
    want = functional.scaled_dot_product_attention(
        *(t.transpose(0, 1) for t in (q, k, v)), visible, scale=0.4, enable_gqa=True
    ).transpose(0, 1)
    result = ReferenceEncoderAttention(spec, *HOST).run(q, k, v, torch.tensor(starts), starts)
    formulas = [
        encoder_attention.exact(spec, q[start:end], k[start:end], v[start:end]).values
        for start, end in pairwise(starts)
    ]
    assert_all_equal(want, result, torch.cat(formulas))


def test_an_adapter_gives_what_its_merged_weight_does():
    spec = AdapterSpec(dtype="float32", inputs=12, outputs=(5, 9), rank=3, slots=2)
    down, up = torch.randn(2, 2, 3, 12) / 3, torch.randn(2, 3, 14)
    pairs = [adapters.Pair(*each) for each in zip(down[1], up[1].split([5, 9], 1), strict=True)]
    x, base = torch.randn(7, 12), torch.randn(14, 12)
    merged = base + torch.cat([pair.up.T @ pair.down for pair in pairs])
    result = x @ base.T
    formula = adapters.exact(x, result, pairs).values
    weights = AdapterWeights(down, up, torch.full((2, 2), 3, dtype=torch.int32))
    ReferenceAdapter(spec, *HOST).run(x, result, weights, torch.ones(7, dtype=torch.int32))
    assert_all_equal(functional.linear(x, merged), result, formula)


@pytest.mark.parametrize("centered", [False, True])
def test_norms(centered):
    spec = NormSpec(dtype="float32", width=24, eps=0.1, centered=centered, input_scale=0.3)
    module = (torch.nn.LayerNorm if centered else modeling_llama.LlamaRMSNorm)(24, eps=0.1)
    for parameter in module.parameters():
        parameter.normal_()
    inputs = (torch.randn(5, 24), torch.randn(5, 24), module.weight, getattr(module, "bias", None))
    total = inputs[1] + 0.3 * inputs[0]
    results, formulas = ReferenceNorm(spec, *HOST).run(*inputs), norm.exact(spec, *inputs)
    for want, result, formula in zip((module(total), total), results, formulas, strict=True):
        assert_all_equal(want, result, formula.values)


@pytest.mark.parametrize(("family", "turned"), [(modeling_llama, 16), (modeling_glm4, 8)])
def test_rotary(family, turned):
    spec = RotarySpec(dtype="float32", head_size=16, rotary_size=turned, interleaved=turned == 8)
    q, k, angles = torch.randn(5, 3, 16), torch.randn(5, 1, 16), torch.randn(5, turned // 2)
    cos, sin = angles.cos(), angles.sin()
    tables = (table.repeat(1, 2)[None] for table in (cos, sin))
    wanted = family.apply_rotary_pos_emb(q[None], k[None], *tables, unsqueeze_dim=2)
    results = ReferenceRotary(spec, *HOST).run(q, k, cos, sin)
    for want, result, x in zip(wanted, results, (q, k), strict=True):
        assert_all_equal(want[0], result, rotary.exact(spec, x, cos, sin).values)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("silu", "silu"), ("gelu", "gelu"), ("gelu_tanh", "gelu_new")]
)
def test_gated_activations(ours, theirs):
    gate, up = 3 * torch.randn(5, 40), torch.randn(5, 40)
    spec = GatedActivationSpec(dtype="float32", width=40, activation=ours)
    result = ReferenceGatedActivation(spec, *HOST).run(gate, up)
    assert_all_equal(
        ACT2FN[theirs](gate) * up, result, gated_activation.exact(gate, up, ours).values
    )


def with_random_weights(module):
    for parameter in module.parameters():
        parameter.normal_(std=0.2)
    return module


def assert_experts_agree(module, matrices, biases=None, **fields):
    stacks = [PackedWeight(Encoding(), each.shape[-1], each.contiguous()) for each in matrices]
    sizes = {"experts": 5, "top_k": 2, "hidden_size": 32, "width": 24}
    encodings = {"gate_up_encoding": Encoding(), "down_encoding": Encoding()}
    spec = MoESpec(dtype="float32", **sizes, **encodings, **fields)
    kernel = ReferenceMoE(spec, *HOST)
    kernel.load(stacks[0] if spec.gated else None, *stacks[-2:])
    if biases:
        kernel.load_biases(biases)
    x, (weights, ids) = torch.randn(9, 32), torch.rand(9, 5).topk(2)
    experts = {index: [stack.expert(index) for stack in stacks] for index in range(5)}
    formula = moe.exact(spec, x, ids, weights, experts, biases or {}).values
    assert_all_equal(module(x, ids, weights), kernel.run(x, ids.int(), weights), formula)


def test_experts():
    config = MixtralConfig(hidden_size=32, intermediate_size=24, num_local_experts=5)
    module = with_random_weights(MixtralExperts(config))
    matrices = (*module.gate_up_proj.chunk(2, dim=1), module.down_proj)
    assert_experts_agree(module, matrices, activation="silu")


def test_ungated_experts():
    config = NemotronHConfig(hidden_size=32, moe_intermediate_size=24, n_routed_experts=5)
    module = with_random_weights(NemotronHExperts(config))
    matrices = (module.up_proj, module.down_proj)
    assert_experts_agree(module, matrices, activation="relu2", gated=False)


def test_clamped_experts_with_biases():
    config = GptOssConfig(
        hidden_size=32, intermediate_size=24, num_local_experts=5, swiglu_limit=0.8
    )
    module = with_random_weights(GptOssExperts(config))
    both, bias = module.gate_up_proj.mT, module.gate_up_proj_bias
    matrices = (both[:, ::2], both[:, 1::2], module.down_proj.mT)
    biases = {"gate": bias[:, ::2], "up": bias[:, 1::2], "down": module.down_proj_bias}
    clamp = Clamp(limit=0.8, steepness=1.702)
    assert_experts_agree(module, matrices, biases, activation="silu", clamp=clamp, bias=True)


@pytest.mark.parametrize("renormalize", [False, True])
def test_routing(renormalize):
    sizes = {"hidden_size": 16, "num_experts": 11, "num_experts_per_tok": 3}
    router = Qwen3MoeTopKRouter(Qwen3MoeConfig(norm_topk_prob=renormalize, **sizes))
    router.weight.normal_(std=0.3)
    x = torch.randn(9, 16)
    _, their_weights, their_ids = router(x)
    spec = RoutingSpec(dtype="float32", experts=11, top_k=3, renormalize=renormalize)
    scores = x @ router.weight.T
    ids, weights = ReferenceRouting(spec, *HOST).run(scores)
    weights, order = weights.sort(descending=True)
    assert ids.gather(1, order).tolist() == their_ids.tolist()
    assert_all_equal(their_weights, weights, routing.exact(spec, scores, their_ids).values)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 50, 1, 0), (0.6, 7, 1, 0), (1.5, 50, 0.8, 0), (2.0, 50, 1, 0.2), (1.7, 12, 0.9, 0.15)],
)
def test_the_odds_of_a_draw(temperature, top_k, top_p, min_p):
    logits = 2 * torch.randn(20, 50)
    filters = [
        logits_process.TemperatureLogitsWarper(temperature),
        logits_process.TopKLogitsWarper(top_k),
        logits_process.TopPLogitsWarper(top_p),
        logits_process.MinPLogitsWarper(min_p),
    ]
    want = logits_process.LogitsProcessorList(filters)(None, logits).softmax(-1)
    settings = sampling.Settings(temperature, top_k, top_p, min_p)
    assert_all_equal(want, torch.stack([sampling.exact(row, settings) for row in logits]))
