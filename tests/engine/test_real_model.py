"""SmolLM2-135M-Instruct's log-probabilities against transformers', on the default device."""

import json

import jsonschema
import llguidance.hf
import pytest
import torch
import transformers

from northbridge import LLM, SamplingParams, StructuredOutputsParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = (
    "The old bridge north of the town was built in 1887 from local granite. Every spring the "
    "river rises almost to its arches, and the ferryman's daughter, who keeps the records, walks "
    "out to measure the water with a knotted rope. Last year she wrote down a number so large "
    "that the council sent two engineers to check it, and both came back with wet boots."
)
SHORT = ["The capital of France is", "def fibonacci(n):\n    ", "Água, 北橋 and 🌉 are", "1, 1, 2,"]
BUDGET = 48


def scoring(tokens=8, **more):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=5, **more)


def load(dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).eval()


@pytest.fixture(scope="module")
def exact():
    return load(torch.float32)


@pytest.fixture(scope="module")
def llm():
    sizes = {"block_size": 16, "num_gpu_blocks_override": 8, "max_num_batched_tokens": BUDGET}
    with LLM(MODEL, dtype="float32", max_model_len=128, max_num_seqs=8, **sizes) as llm:
        yield llm


@torch.no_grad()
def differences(result, exact, rival=None):
    """How far each log-probability in the result, or the rival's for it, is from the exact one."""
    (output,) = result.outputs
    tokens = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
    reported = (result.prompt_logprobs or [None])[1:] + output.logprobs
    places = [(row - len(reported), t) for row, scores in enumerate(reported) for t in scores]
    rows, columns = torch.tensor(places).T

    def theirs(model):
        return model(tokens).logits[0].float().log_softmax(-1)[rows, columns]

    ours = torch.tensor([score.logprob for scores in reported for score in scores.values()])
    return ((theirs(rival) if rival else ours) - theirs(exact)).abs()


def assert_exact(results, exact):
    worst = max(differences(result, exact).max().item() for result in results)
    print(f"Largest difference: {worst:.2g}")
    assert worst < 0.002


def test_alone(llm, exact):
    results = llm.generate(SHORT[0], scoring(prompt_logprobs=5))
    assert_exact(results, exact)
    assert results[0].outputs[0].text.startswith(" Paris")


def test_in_a_mixed_batch(llm, exact):
    settings = [scoring(9), scoring(3, prompt_logprobs=2), scoring(6), scoring(5), scoring(4)]
    settings[2] = SamplingParams(seed=0, top_p=0.9, max_tokens=6, logprobs=3)
    assert_exact(llm.generate([*SHORT, STORY[:130]], settings), exact)


def test_chunked_and_then_from_the_prefix_cache(llm, exact):
    prompt = {"prompt": STORY, "cache_salt": "unseen"}
    (chunked,) = llm.generate(prompt, scoring(4, prompt_logprobs=5))
    (cached,) = llm.generate(prompt, scoring(4))
    assert len(chunked.prompt_token_ids) > BUDGET
    assert (chunked.num_cached_tokens, cached.num_cached_tokens) == (0, 64)
    assert_exact([chunked, cached], exact)


def test_after_preemption(llm, exact):
    before = llm.engine.stats().preemptions
    ids = llm.get_tokenizer().encode(STORY)
    results = llm.generate([ids[start : start + 28] for start in (3, 15, 27, 39)], scoring(10))
    assert llm.engine.stats().preemptions > before
    assert_exact(results, exact)


def test_chat_stops_at_the_end_of_the_turn(llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=40))[0].outputs
    assert "Paris" in output.text and "<|" not in output.text and output.finish_reason == "stop"


def test_structured_output(llm):
    city = {"city": {"type": "string", "maxLength": 12}}
    schema = {"type": "object", "properties": city, "required": ["city"]}
    structure = StructuredOutputsParams(json=schema | {"additionalProperties": False})
    params = SamplingParams(temperature=0, max_tokens=30, structured_outputs=structure)
    (result,) = llm.generate("The capital of France, as JSON: ", params)
    jsonschema.validate(json.loads(result.outputs[0].text), schema)


def test_every_tokens_bytes_are_what_llguidance_reads(llm):
    ours, theirs = llm.engine.tokenizer, llguidance.hf.from_tokenizer(llm.get_tokenizer())
    tokens = range(ours.size)
    assert [ours.token_bytes(t) for t in tokens] == [theirs.decode_bytes([t]) for t in tokens]


def test_bfloat16_is_about_as_near_to_float32_as_transformers_own(exact):
    with LLM(MODEL, dtype="bfloat16", max_model_len=128, num_gpu_blocks_override=64) as llm:
        results = llm.generate([STORY, *SHORT], scoring(12, prompt_logprobs=5))
    rival = load(torch.bfloat16)
    ours = torch.cat([differences(result, exact) for result in results])
    theirs = torch.cat([differences(result, exact, rival) for result in results])
    print(f"Mean {ours.mean():.3f} against {theirs.mean():.3f}")
    print(f"Largest {ours.max():.3f} against {theirs.max():.3f}")
    assert ours.mean() <= 1.5 * theirs.mean() and ours.max() <= 1.5 * theirs.max()
