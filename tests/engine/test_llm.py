"""`LLM` on real workers, with a tiny model that has a window layer and a full one."""

import importlib.metadata
import json
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import psutil
import pytest
import torch

import northbridge
from northbridge import LLM, SamplingParams, StructuredOutputsParams
from northbridge.engine.stream import Stream
from northbridge.errors import EngineError, NorthbridgeError, RequestError
from tests.support.tiny import random_tokens, reference_logprobs, reference_model, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_model("gemma3", tmp_path_factory.mktemp("gemma3"))
    defaults = {"top_k": 1, "repetition_penalty": 1.4, "max_new_tokens": 12, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"eos_token_id": 2}))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    sizes = {"block_size": 8, "num_gpu_blocks_override": 16, "max_num_batched_tokens": 24}
    with LLM(folder, dtype=torch.float32, max_model_len=96, max_num_seqs=6, **sizes) as llm:
        yield llm


def test_windows_hold_through_chunks_the_prefix_cache_and_preemption(llm, folder):
    stem = random_tokens(60)
    prompts = [stem[:length] + random_tokens(3, seed=length) for length in (60, 41, 5, 17, 50, 0)]
    results = llm.generate(prompts, GREEDY) + llm.generate(prompts[::-1], GREEDY)
    for result in results:
        (output,) = result.outputs
        rows = reference_logprobs(folder, result.prompt_token_ids + output.token_ids)[-21:-1]
        assert output.token_ids == rows.argmax(-1).tolist()
        for row, scores in zip(rows, output.logprobs, strict=True):
            assert [score.rank for score in scores.values()] == [1, 2]
            ours = [score.logprob for score in scores.values()]
            assert ours == pytest.approx(row[list(scores)].tolist(), abs=0.002)
        assert output.cumulative_logprob == pytest.approx(rows.amax(-1).sum().item(), abs=0.01)
    stats = llm.engine.stats()
    assert stats.preemptions and stats.prefix_cache_hits and not stats.cache_usage


def test_the_models_defaults_give_what_transformers_generates(llm, folder):
    prompt = random_tokens(30, seed=5)
    wanted = reference_model(folder).generate(torch.tensor([prompt]))[0, 30:].tolist()
    assert llm.generate(prompt)[0].outputs[0].token_ids == wanted


def test_prompts_in_every_shape(llm):
    ids = llm.get_tokenizer().encode("the bridge")
    shapes = ["the bridge", ids, {"prompt_token_ids": ids}, {"prompt": "the bridge"}]
    results = llm.generate([*shapes, torch.tensor(ids)], GREEDY)
    results += [llm.generate(shape, GREEDY)[0] for shape in shapes]
    assert all(result.prompt_token_ids == ids for result in results)
    assert [result.prompt for result in results[:2]] == ["the bridge", None]
    text = llm.get_tokenizer().decode(results[0].outputs[0].token_ids, skip_special_tokens=True)
    assert {result.outputs[0].text for result in results} == {text}
    assert llm.generate([]) == []


def test_each_prompt_may_have_its_own_settings(llm):
    settings = [SamplingParams(n=3, seed=1), SamplingParams(max_tokens=500, ignore_eos=True)]
    sampled, long = llm.generate(["a", [5] * 90], settings)
    assert [output.index for output in sampled.outputs] == [0, 1, 2]
    assert len({tuple(output.token_ids) for output in sampled.outputs}) == 3
    assert llm.generate("a", settings[0])[0].outputs == sampled.outputs
    assert (len(long.outputs[0].token_ids), long.outputs[0].finish_reason) == (6, "length")
    with pytest.raises(RequestError, match="one for each of the 3 prompts"):
        llm.generate(["a", "b", "c"], settings)


def test_chat_uses_the_models_template(llm):
    chats = [[{"role": "user", "content": text}] for text in ("Hello", "the river")]
    results = llm.chat(chats, GREEDY)
    for chat, result in zip(chats, results, strict=True):
        wanted = llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True)
        assert result.prompt_token_ids == wanted["input_ids"]
    assert llm.chat(chats[0], GREEDY)[0].outputs[0].text == results[0].outputs[0].text


def test_vllms_imports_and_prompt_types(llm):
    from northbridge.inputs import TextPrompt, TokensPrompt
    from northbridge.outputs import RequestOutput

    assert northbridge.sampling_params.SamplingParams is SamplingParams
    assert northbridge.TokensPrompt is TokensPrompt
    assert northbridge.__version__ == importlib.metadata.version("northbridge")
    ids = llm.get_tokenizer().encode("the bridge")
    prompts = [TextPrompt(prompt="the bridge"), TokensPrompt(prompt_token_ids=ids)]
    results = llm.generate(prompts, SamplingParams(best_of=1, seed=1), lora_request=None)
    assert isinstance(results[0], RequestOutput) and results[0].outputs == results[1].outputs


def test_an_unsupported_argument_is_refused_by_name(llm):
    for call, words in [
        (lambda: SamplingParams(best_of=2), "SamplingParams does not support best_of. Sample"),
        (lambda: SamplingParams(max_token=2), "no argument max_token. Did you mean max_tokens?"),
        (lambda: SamplingParams(logprob_token_ids=[0]), "not support logprob_token_ids"),
        (lambda: StructuredOutputsParams(structural_tag="a"), "not support structural_tag"),
        (lambda: llm.generate("a", use_beam_search=True), "generate does not support use_beam"),
        (lambda: llm.chat([], mm_processor_kwargs={"a": 1}), "chat does not support mm_proc"),
    ]:
        with pytest.raises(RequestError, match=re.escape(words)) as caught:
            call()
        assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize("bad", [[], [10**6], [5] * 200, 7.5, "\ud800", {"image": 1}])
def test_an_error_among_many_prompts_says_which(llm, bad):
    with pytest.raises(RequestError, match="The prompt at index 2: "):
        llm.generate(["a", "b", bad, "c"], GREEDY)


def test_an_error_among_many_settings_says_which(llm):
    with pytest.raises(RequestError, match="index 1: logprobs may be at most"):
        llm.generate(["a", "b"], [GREEDY, SamplingParams(logprobs=99)])


def test_truncation_keeps_the_end_of_a_prompt(llm):
    prompt = random_tokens(200)
    for keep, kept in ((7, 7), (-1, 96 - 20)):
        (result,) = llm.generate(prompt, replace(GREEDY, truncate_prompt_tokens=keep))
        assert result.prompt_token_ids == prompt[-kept:]
        alone = llm.generate(prompt[-kept:], GREEDY)[0]
        assert result.outputs[0].token_ids == alone.outputs[0].token_ids


def test_bad_words_are_banned_as_transformers_bans_them(llm, folder):
    tokenizer = llm.get_tokenizer()

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False)

    prompt, letters = random_tokens(9, seed=3), [ids(letter)[0] for letter in "qxzj"]
    params = replace(GREEDY, logit_bias=dict.fromkeys(letters, 30.0))
    free = llm.generate(prompt, params)[0].outputs[0].text
    words = [free[:2], free[5:8], "j"]
    wanted = reference_model(folder).generate(
        torch.tensor([prompt]),
        do_sample=False,
        repetition_penalty=1.0,
        max_new_tokens=20,
        sequence_bias=[[[letter], 30.0] for letter in letters],
        bad_words_ids=[ids(space + word) for word in words for space in ("", " ")],
    )
    (output,) = llm.generate(prompt, replace(params, bad_words=words))[0].outputs
    assert output.token_ids == wanted[0, 9:].tolist()
    assert not any(word in output.text for word in words)


def test_the_progress_bar(llm, capsys):
    llm.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert "Generating" not in capsys.readouterr().err
    llm.generate(["a", "b"], GREEDY)
    assert "2/2" in capsys.readouterr().err


def test_ctrl_c_aborts_the_call_and_leaves_the_model_usable(llm, monkeypatch, request):
    # A shell starts background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    before = llm.generate("a", GREEDY)[0].outputs[0].token_ids
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stream, "take", lambda self: signal.raise_signal(signal.SIGINT))
        llm.generate(["b"] * 3000, GREEDY)
    assert llm.generate("a", GREEDY)[0].outputs[0].token_ids == before
    stats = llm.engine.stats()
    assert stats.finished["abort"] > 2000 and not stats.waiting and not stats.cache_usage


def test_a_seeded_answer_survives_a_killed_worker(llm):
    params = SamplingParams(n=8, seed=4, max_tokens=80, ignore_eos=True, frequency_penalty=0.3)
    undisturbed = llm.generate("the north", params)[0].outputs
    enough = llm.engine.stats().generation_tokens + 30

    def kill():
        while llm.engine.stats().generation_tokens < enough:
            threading.Event().wait(0.001)
        psutil.Process(llm.engine._executor.pids[0]).kill()

    (killer := threading.Thread(target=kill)).start()
    assert llm.generate("the north", params)[0].outputs == undisturbed
    killer.join()
    assert llm.engine.stats().restarts == 1 and llm.engine.failure is None


def test_a_missing_tokenizer_is_refused_at_the_start(folder, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(folder / name)
    with pytest.raises(NorthbridgeError, match="has no tokenizer"):
        LLM(tmp_path)


def test_a_script_with_no_main_guard_and_only_a_config(folder, tmp_path):
    (tmp_path / "config.json").symlink_to(folder / "config.json")
    (script := tmp_path / "script.py").write_text(
        "from northbridge import LLM, SamplingParams\n"
        f"llm = LLM({str(tmp_path)!r}, load_format='dummy', num_gpu_blocks_override=64)\n"
        "result = llm.generate([4, 5], SamplingParams(max_tokens=7, ignore_eos=True))[0]\n"
        "print(len(result.outputs[0].token_ids), *llm.engine._executor.pids)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    tokens, worker = map(int, done.stdout.split())
    assert tokens == 7 and not psutil.pid_exists(worker)
    assert "Traceback" not in done.stderr and "Rehearsal" in done.stderr


def test_a_closed_model_says_so(llm):
    """Last, since it closes the model that the others share."""
    llm.close()
    with pytest.raises(EngineError, match="shut down"):
        llm.generate("a")
