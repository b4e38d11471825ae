"""Where a model's files are: a folder, or one commit on the hub."""

import fnmatch
import json
import logging
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from northbridge.backend import TensorLayout
from northbridge.checkpoint import hub
from northbridge.checkpoint.hub_errors import HubUnreachable
from northbridge.checkpoint.json_files import FETCH_AGAIN, read_object
from northbridge.checkpoint.overrides import overridden
from northbridge.checkpoint.tensor_files import FileTensor, parse_header, read_header
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf")
_INSTEAD_OF_GGUF = (
    "Pass the safetensors checkpoint that it was converted from. "
    "--quantization int4 or int8 makes that smaller as it loads."
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
# Where tools that leave config.json alone put their settings, and the method that each implies.
_QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


@dataclass(frozen=True)
class ModelSource:
    name: str
    """As the user gave it."""
    folder: str
    """Where the files are, or will be once fetched."""
    remote: hub.HubCommit | None = None
    tokenizer: "ModelSource | None" = None
    """Set if `--tokenizer` names another place."""
    draft: "ModelSource | None" = None
    """Set if `--speculative-config` names a model or a head."""

    @property
    def commit(self) -> str | None:
        return self.remote.commit if self.remote else None

    def file(self, name: str) -> Path | None:
        """A small file, fetched if need be. None if the model has no such file."""
        path = Path(self.folder, name)
        if path.is_file():
            return path
        if self.remote and name in self._hub_files():
            return self.remote.fetch(name)
        return None

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.file(name)
        return read_object(path) if path else None

    def read_json_list(self, name: str) -> list[Any]:
        """Empty if the model has no such file."""
        path = self.file(name)
        if path is None:
            return []
        try:
            return list(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError, RecursionError) as error:
            raise NorthbridgeError(f"{path} is not a JSON list: {error}.", FETCH_AGAIN) from None

    def model_config(self, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """config.json with the overrides, and with `quantization_config` wherever that was kept."""
        config = self.read_json("config.json")
        if config is None:
            raise self._why_no_config()
        if not config.get("quantization_config"):
            kept_elsewhere = self._find_quantization_config(config)
            if kept_elsewhere:
                config["quantization_config"] = kept_elsewhere
        return overridden(config, overrides or {})

    def tokenizer_folder(self) -> Path:
        """A folder with the tokenizer's files and chat templates."""
        if self.tokenizer:
            return self.tokenizer.tokenizer_folder()
        for name in self._hub_files():
            leaf = name.removeprefix("additional_chat_templates/")
            if "/" not in leaf and any(fnmatch.fnmatch(leaf, kind) for kind in _TOKENIZER_FILES):
                self.file(name)
        return Path(self.folder)

    def headers(self) -> dict[str, TensorLayout] | None:
        """Every tensor's layout, with no weight fetched. None if there are no weight files."""
        shards = self._shards()
        if not any(self._has(shard) for shard in shards):
            return None
        try:
            return {name: tensor.layout for name, tensor in self._tensors(shards).items()}
        except HubUnreachable as error:
            logger.warning("%s Planning from config.json alone.", error.cause)
            return None

    def check_download(self) -> None:
        """Refuses weights that are absent, gated, or too large for the disk."""
        shards = self._needed_shards()
        if self.remote:
            self.remote.check_download(shards)

    def download(self) -> Path:
        """Fetches whatever weights this machine lacks, and gives their folder."""
        shards = self._needed_shards()
        if self.remote:
            self.remote.download(shards)
        return Path(self.folder)

    def tensors(self) -> dict[str, FileTensor]:
        """Every tensor, ready to read. Downloads first if this machine has not yet."""
        self.download()
        return self._tensors(self._shards())

    def _why_no_config(self) -> NorthbridgeError:
        """Says what the files are instead, where that can be told."""
        adapter = self.read_json("adapter_config.json")
        if adapter is not None:
            base = adapter.get("base_model_name_or_path")
            return NorthbridgeError(
                f"{self.name} is a PEFT adapter for {base or 'another model'}, not a whole model.",
                f"Serve {base or 'that model'} with --enable-lora --lora-modules NAME={self.name}, "
                "and give NAME as a request's model.",
            )
        if any(name.endswith(".gguf") for name in self._listing()):
            return NorthbridgeError(
                f"{self.name} holds GGUF files, which are not read.", _INSTEAD_OF_GGUF
            )
        if self._has("params.json"):
            return NorthbridgeError(
                f"{self.name} has no config.json, only the params.json of its maker's own format.",
                "Pass a copy in transformers' layout. --config-format mistral needs one too.",
            )
        return NorthbridgeError(
            f"{self.name} has no config.json.",
            self._remedy("Pass the folder or hub name of a model in transformers' layout."),
        )

    def _find_quantization_config(self, config: Mapping[str, Any]) -> Any:
        text_config = config.get("text_config")
        if isinstance(text_config, dict) and text_config.get("quantization_config"):
            return text_config["quantization_config"]
        if config.get("compression_config"):
            return config["compression_config"]
        for name, method in _QUANTIZATION_FILES.items():
            settings = self.read_json(name)
            if settings:
                return {"quant_method": method} | settings
        return None

    def _hub_files(self) -> tuple[str, ...]:
        """Empty for a folder, and when only the cache is in use."""
        if self.remote is None or self.remote.files is None:
            return ()
        return self.remote.files

    def _listing(self) -> list[str]:
        if self.remote and self.remote.files is not None:
            return [name for name in self.remote.files if "/" not in name]
        try:
            return sorted(path.name for path in Path(self.folder).iterdir())
        except OSError as error:
            raise NorthbridgeError(
                f"Cannot list {self.folder}: {error.strerror}.",
                "Every machine that runs a rank needs the model's folder, readable, at that path.",
            ) from None

    def _has(self, name: str) -> bool:
        return name in self._hub_files() or Path(self.folder, name).is_file()

    def _remedy(self, otherwise: str) -> str:
        if self.remote and self.remote.files is None:
            return "Only the cache is in use. Run once with the hub in reach and no HF_HUB_OFFLINE."
        return otherwise

    def _shards(self) -> dict[str, list[str] | None]:
        """Each weight file, with the tensors that the index says to take from it."""
        index = self.read_json(_INDEX)
        if index is not None:
            shards = _by_shard(index, f"{_INDEX} of {self.name}")
            # Saving in one file over a sharded checkpoint can leave its index behind.
            if any(self._has(shard) for shard in shards) or not self._has(_SINGLE):
                return dict(shards)
        if self._has(_SINGLE):
            return {_SINGLE: None}
        # macOS leaves a "._" file beside each one that it copies.
        files = fnmatch.filter(self._listing(), "[!.]*.safetensors")
        if len(files) > 1 or any("-of-" in name for name in files):
            raise NorthbridgeError(
                f"{self.name} has {files[0]} but no {_INDEX} to say which files hold the model.",
                self._remedy(FETCH_AGAIN),
            )
        return dict.fromkeys(files)

    def _needed_shards(self) -> list[str]:
        shards = list(self._shards())
        if shards:
            self._refuse_missing(shards)
            return shards
        others = [name for name in self._listing() if name.endswith(_OTHER_WEIGHTS)]
        if others:
            cause = f"{self.name} has no safetensors weights, only {others[0]}."
            remedy = "Use a safetensors checkpoint: transformers' save_pretrained writes one."
        else:
            cause = f"{self.name} has no safetensors weights."
            remedy = f"Add {_SINGLE}, or pass --load-format dummy to run on random weights."
        raise NorthbridgeError(cause, self._remedy(remedy))

    def _refuse_missing(self, shards: list[str]) -> None:
        missing = [shard for shard in shards if not self._has(shard)]
        if missing:
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise NorthbridgeError(
                f"{self.name} is missing {missing[0]}{more} of the {len(shards)} shards "
                f"that {_INDEX} lists.",
                self._remedy("Download or copy the missing shards."),
            )

    def _header(self, shard: str) -> dict[str, FileTensor]:
        path = Path(self.folder, shard)
        if self.remote is None or path.is_file():
            return read_header(path)
        return parse_header(f"{self.name}/{shard}", partial(self.remote.read_start, shard))

    def _tensors(self, shards: Mapping[str, list[str] | None]) -> dict[str, FileTensor]:
        self._refuse_missing(list(shards))
        with ThreadPoolExecutor(hub.CONNECTIONS) as pool:
            headers = list(pool.map(self._header, shards))
        tensors = {}
        for (shard, names), header in zip(shards.items(), headers, strict=True):
            for name in names or header:
                if name not in header:
                    raise NorthbridgeError(
                        f"The tensor {name} is missing from {shard}, where {_INDEX} puts it.",
                        f"The files of {self.name} may be of different versions. Get them again.",
                    )
                tensors[_current_name(name)] = header[name]
        return tensors


def resolve(config: EngineConfig) -> ModelSource:
    """Finds the model, its tokenizer and its draft, each at one commit. Fetches no file."""
    source = _locate(config.model, config.revision, config.download_dir)
    asked = config.speculation
    if asked and asked.model and asked.method in (None, "draft_model", "eagle3"):
        draft = _locate(asked.model, asked.settings.get("revision"), config.download_dir)
        source = replace(source, draft=draft)
    if config.tokenizer in (None, config.model):
        return source
    return replace(source, tokenizer=_locate(str(config.tokenizer), None, config.download_dir))


def _locate(name: str, revision: str | None, download_dir: str | None) -> ModelSource:
    path = Path(name).expanduser()
    if name and path.is_dir():
        if revision:
            logger.warning("%s is a folder, so --revision %s has no effect.", name, revision)
        return ModelSource(name, str(path.absolute()))
    if path.is_file() and path.suffix == ".gguf":
        raise NorthbridgeError(f"{name} is a GGUF file, which is not read.", _INSTEAD_OF_GGUF)
    if path.is_file():
        raise NorthbridgeError(
            f"{name} is a file.",
            "Pass the folder that holds config.json and the safetensors files.",
        )
    if not _HUB_NAME.fullmatch(name):
        raise NorthbridgeError(
            f"There is no folder {name!r}.",
            "Pass a model's folder, or a hub name like OWNER/MODEL.",
        )
    commit = hub.pin(name, revision, download_dir, _has_weights)
    return ModelSource(name, str(commit.snapshot), commit)


def _has_weights(cached: hub.HubCommit) -> bool:
    try:
        ModelSource(cached.repository, str(cached.snapshot), cached)._needed_shards()
    except NorthbridgeError:
        return False
    return True


def _current_name(tensor: str) -> str:
    """Checkpoints that came from TensorFlow have its names for a LayerNorm's weight and bias."""
    tensor = tensor.replace("LayerNorm.gamma", "LayerNorm.weight")
    return tensor.replace("LayerNorm.beta", "LayerNorm.bias")


def _by_shard(index: Mapping[str, Any], label: str) -> dict[str, list[str]]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise NorthbridgeError(f"{label} has no weight_map of tensors to files.", FETCH_AGAIN)
    shards: dict[str, list[str]] = {}
    for tensor, shard in weight_map.items():
        if not isinstance(shard, str) or not shard:
            raise NorthbridgeError(f"{label} names no file for {tensor}.", FETCH_AGAIN)
        shards.setdefault(shard, []).append(tensor)
    for shard in shards:
        if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts:
            raise NorthbridgeError(
                f"{label} names {shard}, which is outside the model's folder.",
                "Put the shards beside the index, and list them by file name.",
            )
    return dict(sorted(shards.items()))
