"""Planted faults are met before the download, named once, and planned around."""

import logging

import pytest

from northbridge.checkpoint.source import ModelSource
from northbridge.errors import NorthbridgeError
from northbridge_conformance.kernels.registry import INTERFACES
from tests.pooling.checkpoints import tiny_encoder
from tests.support.sampled import every
from tests.support.tiny import tiny_model
from tests.support.workers import assert_like_transformers, our_workers, planting, start

PATIENCE = 6


def warnings(caplog):
    records = [record for record in caplog.records if record.name.startswith("northbridge.workers")]
    return [record.getMessage() for record in records if record.levelno >= logging.WARNING]


def kernels(llm):
    return {name for _, _, name in llm.engine.plan.specs()}


@pytest.fixture
def no_download(monkeypatch):
    monkeypatch.setattr(ModelSource, "download", lambda source: pytest.fail("it downloaded"))
    before = our_workers()
    yield
    assert our_workers() == before


def test_kernels_that_crash_or_raise_are_replaced(llama, caplog):
    with planting("crashing raising"), start(llama, device="planted") as llm:
        assert kernels(llm) == {"reference"}
        assert_like_transformers(llm, llama)
    crash, error = warnings(caplog)
    assert "was killed by SIGSEGV in the norm kernel 'crashing'" in crash
    assert "planted.py" in crash
    assert "in the attention kernel 'raising': ValueError: only prefills work" in error


USERS = {
    "llama": ["attention", "norm", "sampling"],
    "mistral": ["linear", "rotary", "gated_activation"],
    "qwen3_5_moe": ["moe", "routing", "convolution", "delta_net"],
    "nemotron_h": ["state_space"],
    "deepseek_v32": ["latent_attention", "indexer"],
}
AN_ENCODERS = ["encoder_attention", "adapter"]


def test_a_wrong_kernel_is_planted_for_every_interface():
    assert {name for names in USERS.values() for name in names} | set(AN_ENCODERS) == set(
        INTERFACES
    )


@pytest.mark.parametrize("family", every(5, USERS))
def test_kernels_with_wrong_numbers_are_named_and_replaced(family, tmp_path, caplog):
    folder, faults = tiny_model(family, tmp_path), [f"wrong-{name}" for name in USERS[family]]
    with planting(" ".join(faults)), start(folder, device="planted") as llm:
        assert kernels(llm) == {"reference"}
        assert_like_transformers(llm, folder)
    assert_each_is_named(faults, caplog)


def test_wrong_kernels_for_encoders_and_adapters_are_named_and_replaced(tmp_path, caplog):
    folder, faults = tiny_encoder(tmp_path), [f"wrong-{name}" for name in AN_ENCODERS]
    settings = {"device": "planted", "enable_lora": True, "max_model_len": 32}
    with planting(" ".join(faults)), start(folder, **settings) as llm:
        assert kernels(llm) == {"reference"}
    assert_each_is_named(faults, caplog)


def assert_each_is_named(faults, caplog):
    reports = warnings(caplog)
    assert len(reports) == len(faults)
    for fault in faults:
        assert any(f"kernel '{fault}': it disagrees with the reference" in r for r in reports)


def test_kernels_that_are_wrong_only_at_times_are_replaced(llama, caplog):
    faults = "stale wrong-for-long-steps wrong-in-replays forgets-distant-keys"
    with planting(faults), start(llama, device="planted") as llm:
        assert kernels(llm) == {"reference", "capturable"}
        assert llm.engine.plan.capture
        assert_like_transformers(llm, llama)
    reports = {report.split("'")[1]: report for report in warnings(caplog)}
    assert "other tokens in the same buffers" in reports["stale"]
    assert "for 32 tokens" in reports["wrong-for-long-steps"]
    assert "of a replay" in reports["wrong-in-replays"]
    assert "a long decode" in reports["forgets-distant-keys"]


def test_a_hanging_kernel_is_blamed_and_not_the_link_that_waits_for_it(llama, caplog):
    settings = {"device": "planted", "tensor_parallel_size": 2, "rehearsal_timeout": PATIENCE}
    with planting("hanging"), start(llama, **settings) as llm:
        assert kernels(llm) == {"reference"}
        assert_like_transformers(llm, llama)
    (report,) = warnings(caplog)
    assert "Rank 1 " in report
    assert f"no progress for {PATIENCE} s in the linear kernel 'hanging'" in report


def test_links_that_crash_or_miscount_are_replaced_in_fresh_processes(llama, caplog):
    with (
        planting("crashing-link forgetful-link other-provider"),
        start(llama, device="planted", tensor_parallel_size=2) as llm,
    ):
        assert llm.engine.plan.communicator == "other-provider"
        assert_like_transformers(llm, llama)
    said_by_all, crash, wrong = warnings(caplog)
    assert "Rank 1 " in crash
    assert "SIGSEGV in the communicator 'crashing-link'" in crash
    assert "'forgetful-link': all_reduce gave a wrong result" in wrong
    assert said_by_all == "Every rank says this."


def test_a_pinned_link_that_hangs_ends_the_start(llama, no_download):
    settings = {"communicator_backend": "hanging-link", "rehearsal_timeout": PATIENCE}
    with planting("hanging-link"), pytest.raises(NorthbridgeError) as raised:
        start(llama, device="planted", pipeline_parallel_size=2, **settings)
    assert f"no progress for {PATIENCE} s in the communicator 'hanging-link'" in raised.value.cause
    assert "Without --communicator-backend hanging-link" in raised.value.remedy


def test_a_pinned_kernel_is_not_replaced(llama, no_download):
    with planting("crashing"), pytest.raises(NorthbridgeError) as raised:
        start(llama, device="planted", ops_backend="crashing")
    assert "SIGSEGV in the norm kernel 'crashing'" in raised.value.cause
    assert "Without --ops-backend crashing" in raised.value.remedy


def test_a_bug_in_the_model_is_reported_once_before_the_download(llama, no_download, capfd, caplog):
    """It shows inside a kernel that is given a tuple, and a fast one is tried first."""
    with (
        planting("model-bug slow-compiler", PLANTED_SECONDS=0),
        pytest.raises(NorthbridgeError) as raised,
    ):
        start(llama, device="planted", tensor_parallel_size=2)
    report = str(raised.value)
    assert report.startswith("Rehearsal failed.")
    assert report.count("Rank ") == 1
    assert "'tuple'" in report
    assert "northbridge/modeling/" in report
    assert len(report.splitlines()) <= 7
    assert not warnings(caplog)
    assert "Traceback" not in capfd.readouterr().err


def test_compiling_is_not_taken_for_a_hang(llama, caplog):
    with (
        planting("slow-compiler", PLANTED_SECONDS=PATIENCE + 1),
        start(llama, device="planted", rehearsal_timeout=PATIENCE) as llm,
    ):
        assert "slow-compiler" in kernels(llm)
    assert not warnings(caplog)


def test_a_device_that_cannot_capture_runs_eagerly_and_says_so(llama, caplog):
    with planting("bad-capture"), start(llama, device="planted") as llm:
        assert not llm.engine.plan.capture
        assert_like_transformers(llm, llama)
    (report,) = warnings(caplog)
    assert "capture of a step: RuntimeError: this driver cannot record" in report
