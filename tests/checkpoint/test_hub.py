import dataclasses
import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from northbridge.backend import TensorLayout
from northbridge.checkpoint.source import resolve
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError
from tests.support.hub import MockHub

NAME = "acme/tiny"


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    """The hub library reads its variables at import, so this sets what it read."""
    hub = MockHub()
    hub.publish(NAME, sharded)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    assert huggingface_hub.hf_hub_url(NAME, "config.json").startswith(hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield hub
    hub.close()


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


def test_a_download_shows_progress_and_resumes(hub, sharded, tensors, monkeypatch):
    bars = []
    real = huggingface_hub.file_download._get_progress_bar_context
    monkeypatch.setattr(
        huggingface_hub.file_download,
        "_get_progress_bar_context",
        lambda **settings: bars.append((settings["desc"], settings["initial"])) or real(**settings),
    )
    hub.fail_after = 900_000
    with pytest.raises(NorthbridgeError, match="resumes"):
        source().download()
    hub.fail_after = None
    bars.clear()
    source().download()
    assert hub.weight_bytes_sent() == weight_bytes(sharded)
    assert bars[0] == ("model-00001-of-00002.safetensors", 900_000)
    assert_holds(source(), tensors)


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


def test_a_tokenizer_from_another_repository(hub, sharded):
    for name in ("tokenizer.json", "chat_template.jinja", "README.md"):
        (sharded / name).write_text("{}")
    hub.publish("acme/words", sharded)
    files = {file.name for file in source(tokenizer="acme/words").tokenizer_folder().iterdir()}
    assert {"tokenizer.json", "chat_template.jinja"} <= files
    assert "README.md" not in files
    assert hub.weight_bytes_sent() == 0
    assert source(tokenizer=str(sharded)).tokenizer_folder() == sharded
