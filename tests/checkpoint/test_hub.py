import dataclasses
import json
import pickle
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from northbridge.backend import TensorLayout
from northbridge.checkpoint.source import resolve
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError

NAME = "acme/tiny"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def source(model=NAME, **settings):
    return resolve(EngineConfig(model=model, **settings))


def weight_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def assert_holds(found, tensors):
    stored = found.tensors()
    assert stored.keys() == tensors.keys()
    assert all(stored[name][()].equal(tensor) for name, tensor in tensors.items())


def test_planning_reads_headers_and_no_weights(hub, tensors):
    found = source()
    assert found.model_config() == {"model_type": "llama"}
    assert found.headers() == {name: TensorLayout.of(t) for name, t in tensors.items()}
    found.check_download()
    assert hub.weight_bytes_sent() <= 2 << 16
    assert not list(Path(found.folder).glob("*.safetensors"))


def test_headers_from_a_mirror_that_ignores_ranges(hub, tensors):
    hub.honours_ranges = False
    assert source().headers().keys() == tensors.keys()


def test_the_plan_and_the_load_use_one_commit(hub, sharded, tensors):
    planned = source()
    for file in sharded.iterdir():
        file.write_text("{}")
    newer = hub.publish(NAME, sharded)
    assert_holds(pickle.loads(pickle.dumps(planned)), tensors)
    assert source().commit == newer != planned.commit
    assert planned.commit in json.dumps(dataclasses.asdict(planned))


def test_revisions(hub, sharded):
    (sharded / "config.json").write_text('{"model_type": "qwen2"}')
    commit = hub.publish(NAME, sharded, "refs/pr/1")
    kinds = [source(revision=r).model_config()["model_type"] for r in (None, "refs/pr/1", commit)]
    assert kinds == ["llama", "qwen2", "qwen2"]
    with pytest.raises(NorthbridgeError, match="has no revision 'v9'"):
        source(revision="v9")


def test_downloads_only_the_indexed_shards_into_the_hubs_own_layout(hub, sharded, tmp_path):
    size = weight_bytes(sharded)
    (sharded / "consolidated.safetensors").write_bytes(bytes(5000))
    hub.publish(NAME, sharded)
    folder = source(download_dir=str(tmp_path / "disk")).download()
    source(download_dir=str(tmp_path / "disk")).download()
    assert hub.weight_bytes_sent() == weight_bytes(folder) == size
    shard = "model-00001-of-00002.safetensors"
    cached = huggingface_hub.try_to_load_from_cache(NAME, shard, cache_dir=tmp_path / "disk")
    assert cached == str(folder / shard)
    assert not (tmp_path / "cache").exists()


def test_shards_download_in_parallel(hub, tensors):
    both_asked_for = threading.Barrier(2, timeout=20)
    hub.before_weights = both_asked_for.wait
    assert_holds(source(), tensors)
    assert hub.asked["GET", FIRST] == hub.asked["GET", SECOND] == 1


def test_shards_come_through_xet_where_the_hub_offers_it(hub, xet, tensors):
    hub.failures["GET", "token"] = [503, 429]
    assert_holds(source(), tensors)
    assert hub.weight_bytes_sent() == 0
    assert hub.asked["GET", "token"] > 2


def test_a_download_shows_progress_and_resumes_after_a_drop(hub, sharded, tensors, monkeypatch):
    shown = []
    monkeypatch.setattr(huggingface_hub.utils.tqdm, "update", lambda bar, n: shown.append(n))
    found = source()
    found.check_download()
    found.model_config()
    shown.clear()
    hub.drop_after[FIRST] = 900_000
    found.download()
    assert hub.asked["GET", FIRST] == 2
    assert hub.weight_bytes_sent() == sum(shown) == weight_bytes(sharded)
    assert_holds(source(), tensors)


def test_the_next_run_fetches_only_the_shards_that_failed(hub, sharded, tensors):
    hub.failures["GET", FIRST] = [500] * 100
    with pytest.raises(NorthbridgeError, match="resumes"):
        source().download()
    hub.failures.clear()
    source().download()
    assert hub.weight_bytes_sent() == weight_bytes(sharded)
    assert_holds(source(), tensors)


@pytest.mark.parametrize("failure", [429, 500, 503, "hang up", "cut off"])
@pytest.mark.parametrize(
    ("step", "method", "name"),
    [
        ("model_config", "GET", "listing"),
        ("model_config", "HEAD", "config.json"),
        ("model_config", "GET", "config.json"),
        ("headers", "GET", FIRST),
        ("check_download", "HEAD", FIRST),
        ("download", "GET", FIRST),
    ],
)
def test_each_request_of_a_start_survives_failures(hub, tensors, step, method, name, failure):
    if (method, failure) == ("HEAD", "cut off"):
        failure = 504  # The answer to a HEAD has no body to cut.
    hub.failures[method, name] = [failure] * 3
    result = getattr(source(), step)()
    assert not hub.failures[method, name]
    assert step != "headers" or result.keys() == tensors.keys()
    assert_holds(source(), tensors)


def test_a_hub_that_fails_every_other_request(hub, sharded, tensors):
    hub.failures["GET", "listing"] = [503]
    for file in sharded.iterdir():
        hub.failures["HEAD", file.name] = [503, None] * 10
        hub.failures["GET", file.name] = [503, 503, None]
    found = source()
    assert found.model_config() == {"model_type": "llama"}
    assert_holds(found, tensors)


def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_asks(hub, waits):
    hub.failures["GET", "listing"] = [429]
    assert source().commit
    assert sum(waits) >= 30


@pytest.mark.parametrize(("status", "words"), [(429, "too many requests"), (503, "503")])
@pytest.mark.parametrize("request_", [("GET", "listing"), ("HEAD", FIRST), ("GET", FIRST)])
def test_retries_end_with_the_cause(hub, request_, status, words):
    hub.failures[request_] = [status] * 100
    with pytest.raises(NorthbridgeError, match=f"Cannot get acme/tiny.*{words}"):
        source().download()
    assert hub.asked[request_] < 10


def test_refusals_do_not_wait(hub, waits):
    hub.token = "hf_made_up"
    for settings in ({}, {"revision": "v9"}, {"model": "acme/tinny"}):
        with pytest.raises(NorthbridgeError):
            source(**settings).model_config()
    assert hub.requests == 4
    hub.close()
    with pytest.raises(NorthbridgeError, match="Cannot get"):
        source()
    assert waits == []


def test_only_a_cache_without_the_weights_waits_for_the_hub(hub, tensors, waits):
    source().model_config()
    hub.failures["GET", "listing"] = [429]
    assert_holds(source(), tensors)
    waits.clear()
    hub.failures["GET", "listing"] = [429]
    assert_holds(source(), tensors)
    assert waits == []


def test_a_corrupt_download_is_discarded(hub, tensors):
    hub.corrupts = True
    with pytest.raises(NorthbridgeError, match="checksum"):
        source().download()
    hub.corrupts = False
    assert_holds(source(), tensors)


def test_a_gated_model(hub, tensors, monkeypatch):
    hub.token = "hf_made_up"
    with pytest.raises(NorthbridgeError, match=r"(?s)gated model, and no token.*HF_TOKEN"):
        source().model_config()
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    source().headers()
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    with pytest.raises(NorthbridgeError, match="your token has no access"):
        source().check_download()
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert_holds(source(), tensors)


def test_too_little_disk(hub, sharded, monkeypatch):
    space = SimpleNamespace(free=weight_bytes(sharded) - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: space)
    with pytest.raises(NorthbridgeError, match=r"(?s)more disk.*--download-dir"):
        source().check_download()
    assert hub.weight_bytes_sent() == 0
    space.free += 1
    source().check_download()


def test_a_download_dir_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NorthbridgeError, match=r"(?s)Cannot store.*--download-dir"):
        source(download_dir=str(tmp_path / "file")).model_config()


def test_offline(hub, sharded, tensors, monkeypatch):
    source().download()
    # Planning a newer commit must not spoil the one that is whole.
    hub.publish(NAME, sharded)
    source().model_config()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    before = hub.requests
    assert_holds(source(), tensors)
    with pytest.raises(NorthbridgeError, match="HF_HUB_OFFLINE is set"):
        source("acme/other")
    assert hub.requests == before


def test_offline_takes_the_last_commit_that_was_downloaded(hub, sharded, monkeypatch):
    source().download()
    newer = hub.publish(NAME, sharded)
    source().download()
    assert hub.weight_bytes_sent() == weight_bytes(sharded)
    overtaken = hub.publish(NAME, sharded)
    planned = source()
    assert planned.commit == overtaken
    hub.publish(NAME, sharded)
    planned.download()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert source().commit == newer


def test_offline_with_a_config_and_no_weights(hub, monkeypatch):
    source().model_config()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert source().headers() is None
    with pytest.raises(NorthbridgeError, match="Only the cache"):
        source().check_download()


def test_the_cache_serves_when_the_hub_is_down(hub, tensors, caplog):
    source().download()
    hub.close()
    assert_holds(source(), tensors)
    assert "Using the cached commit" in caplog.text
    with pytest.raises(NorthbridgeError, match="Cannot get acme/other"):
        source("acme/other")


def test_an_unknown_model(hub):
    with pytest.raises(NorthbridgeError, match="acme/tinny is neither a folder here nor a model"):
        source("acme/tinny")


SERVE_BASE = f"Serve {NAME} with --enable-lora --lora-modules NAME="


@pytest.mark.parametrize(
    ("file", "content", "cause", "remedy"),
    [
        (
            "adapter_config.json",
            {"base_model_name_or_path": NAME},
            f"adapter for {NAME}",
            SERVE_BASE,
        ),
        ("adapter_config.json", {"base_model_name_or_path": None}, "for another model", "NAME="),
        ("tiny-Q4_0.gguf", {}, "holds GGUF files", "converted from"),
    ],
)
def test_what_is_not_a_model_is_named(hub, tmp_path, file, content, cause, remedy):
    folder = tmp_path / "other"
    folder.mkdir()
    (folder / file).write_text(json.dumps(content))
    hub.publish("acme/other", folder)
    for model in ("acme/other", str(folder)):
        with pytest.raises(NorthbridgeError, match=cause) as caught:
            source(model).model_config()
        assert remedy in caught.value.remedy


def test_a_tokenizer_from_another_repository(hub, sharded):
    for name in ("tokenizer.json", "chat_template.jinja", "README.md"):
        (sharded / name).write_text("{}")
    hub.publish("acme/words", sharded)
    files = {file.name for file in source(tokenizer="acme/words").tokenizer_folder().iterdir()}
    assert {"tokenizer.json", "chat_template.jinja"} <= files
    assert "README.md" not in files
    assert hub.weight_bytes_sent() == 0
    assert source(tokenizer=str(sharded)).tokenizer_folder() == sharded
