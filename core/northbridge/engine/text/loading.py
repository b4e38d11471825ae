"""Loads a model's tokenizer, from whichever files it has."""

import codecs
import json
import tempfile
from pathlib import Path
from typing import Any

from northbridge.checkpoint.json_files import read_object
from northbridge.checkpoint.source import ModelSource
from northbridge.config import EngineConfig
from northbridge.engine.text import tekken
from northbridge.engine.text.tokenizer import FOR_IMAGES, Tokenizer
from northbridge.errors import NorthbridgeError

_VOCABULARY_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def load_tokenizer(source: ModelSource, config: EngineConfig) -> Tokenizer | None:
    """None for random weights with no tokenizer, which can still serve token ids."""
    folder = source.tokenizer_folder()
    name = config.tokenizer or config.model
    remedy = "Get its tokenizer files again, or pass --tokenizer with a model that has the same."
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        if config.load_format == "dummy" and config.tokenizer is None:
            return None
        raise NorthbridgeError(f"{name} has no tokenizer.", remedy)
    try:
        tokenizer = Tokenizer(_from_pretrained(folder, config.trust_remote_code))
    except Exception as error:
        if "trust_remote_code" in str(error):  # transformers has no error type for this.
            cause = f"The tokenizer of {name} is Python code from its repository."
            raise NorthbridgeError(cause, "If you trust it, pass --trust-remote-code.") from None
        detail = "".join(str(error).strip().splitlines()[:1])
        raise NorthbridgeError(f"The tokenizer of {name} did not load: {detail}", remedy) from None
    # With its vocabulary missing, transformers makes a tokenizer of only the special tokens.
    if tokenizer.size <= len(tokenizer.hf.added_tokens_decoder) + 1:
        raise NorthbridgeError(f"The tokenizer of {name} has no vocabulary.", remedy)
    return tokenizer


def _from_pretrained(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    marked = [
        file for kind in ("*.json", "*.jinja") for file in folder.glob(kind) if _is_marked(file)
    ]
    only_tekken = (folder / tekken.FILE).exists() and not (folder / "tokenizer.json").exists()
    with tempfile.TemporaryDirectory() as scratch:
        readable = folder
        if marked or only_tekken:
            readable = Path(scratch)
            _copy_readably(folder, readable, marked)
        if only_tekken:
            tekken.convert(readable)
        # Left to itself, transformers reads tekken.json in another way if mistral-common is there.
        hf = AutoTokenizer.from_pretrained(
            readable, trust_remote_code=trust_remote_code, mistral_format=False
        )
    if (folder / "chat_template.json").exists():
        processors = read_object(folder / "chat_template.json").get("chat_template")
        hf.chat_template = _choose_templates(hf.chat_template, processors)
    if hf.chat_template is None and only_tekken:
        hf.chat_template = tekken.chat_template(folder)
    return hf


def _choose_templates(tokenizers: Any, processors: Any) -> Any:
    """transformers writes text with the tokenizer's template, and images with the processor's."""
    if isinstance(tokenizers, str) and isinstance(processors, str) and tokenizers != processors:
        return {"default": tokenizers, FOR_IMAGES: processors}
    return tokenizers or processors


def _is_marked(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(3).startswith(_MARKS)


def _copy_readably(folder: Path, copy: Path, marked: list[Path]) -> None:
    """transformers reads only UTF-8 with no byte-order mark."""
    for file in folder.iterdir():
        if file in marked:
            content = file.read_bytes()
            text = content.decode(json.detect_encoding(content))
            (copy / file.name).write_text(text, encoding="utf-8")
        else:
            (copy / file.name).symlink_to(file.resolve())
