"""Whether a model gives vectors or scores rather than text, and how, as its files say.

config.json's architecture comes first, sentence-transformers' files replace what it implies, and
--pooler-config replaces both.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, Literal

from northbridge.checkpoint.json_files import FETCH_AGAIN
from northbridge.checkpoint.source import ModelSource
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError

PoolingMethod = Literal["cls", "mean", "max", "last"]
Fields = Mapping[str, Any]

_CLASSIFIER = "ForSequenceClassification"
_MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_FILES = (
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_xlm-roberta_config.json",
)
_ELSEWHERE = "Choose another model, or run this one with sentence-transformers."

_METHODS: Mapping[str, PoolingMethod] = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
    "last": "last",
    "lasttoken": "last",
}
_TRANSFORMER_TASKS = {
    ("Transformer",): "sequence-classification",
    ("Transformer", "LogitScore"): "text-generation",
    ("Transformer", "Pooling"): "feature-extraction",
    ("Transformer", "Pooling", "Normalize"): "feature-extraction",
}
_TRANSFORMER_SETTINGS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
    *("module_output_name", "processing_kwargs", "unpad_inputs"),
)
# With any of these, a logit is more than a row of the head times the hidden state.
_LOGIT_CHANGES = ("final_logit_softcapping", "logit_scale", "logits_scaling", "output_multiplier")


@dataclass(frozen=True, kw_only=True)
class Templating:
    """How a model's files have its texts put into its chat template."""

    name: str | None = None
    """Which of the tokenizer's templates, if not the default."""
    in_parts: bool = False
    """A message's content is a list of typed parts rather than a string."""
    variables: Fields = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class Pooling:
    task: Literal["embed", "score"]
    method: PoolingMethod
    """How a text's hidden states become one, which the family's `pooled_head` is then given."""
    max_length: int | None = None
    """The tokens that its files say it is meant for, which is the default context."""
    score_tokens: tuple[int, ...] = ()
    """With no classifier, the score is the first one's logit, less the second's if there is one."""
    sigmoid: bool = True
    """A score's activation is the sigmoid, and otherwise it has none."""
    use_activation: bool = True
    """Unless a request says otherwise, embeddings are normalized and scores are activated."""
    dimensions: int | None = None
    """How many of an embedding's values are kept, unless a request says otherwise."""
    allowed_dimensions: tuple[int, ...] | None = None
    """None if the files do not say to which sizes an embedding may be cut."""
    lower_case: bool = False
    prompt: str = ""
    """It goes before each text or query, or is a template's system message."""
    templating: Templating | None = None


def read_pooling(
    source: ModelSource,
    config: EngineConfig,
    raw: Fields,
    *,
    is_encoder: bool,
    generators: Collection[str],
) -> Pooling | None:
    """None for a model that generates text. `raw` is config.json, with any overrides.

    `generators` are the architectures that its family lists, which for a decoder have a head.
    """
    architecture = _architecture(raw, generators)
    has_no_head = architecture.endswith("Model") and architecture not in generators
    cannot_generate = is_encoder or has_no_head or architecture.endswith(_CLASSIFIER)
    if config.runner == "generate" and cannot_generate:
        raise NorthbridgeError(
            f"{source.name} is a {architecture or 'text encoder'}, which cannot generate text.",
            "Leave out --runner generate.",
        )
    has_modules = config.runner != "generate" and source.file(_MODULES) is not None
    by_tokens = config.runner != "generate" and bool(raw.get("classifier_from_token"))
    if not (cannot_generate or has_modules or by_tokens or config.runner == "pooling"):
        if config.pooler_config:
            raise NorthbridgeError(
                f"--pooler-config has no effect, since {source.name} is run to generate text.",
                "Pass --runner pooling, or leave it out.",
            )
        return None

    try:
        pooling = _from_config(source, raw, architecture, is_encoder)
        # vLLM's recipe stands alone, since its clients may write the template out themselves.
        if by_tokens:
            pooling = replace(pooling, task="score", score_tokens=_named_tokens(source, raw))
        elif has_modules:
            pooling = _with_modules(pooling, source, _method_asked(config.pooler_config))
    except (AttributeError, LookupError, TypeError) as error:
        raise NorthbridgeError(
            f"The files of {source.name} that describe its pooling are malformed: {error!r}.",
            FETCH_AGAIN,
        ) from None
    pooling = _with_pooler_config(pooling, config.pooler_config)
    _check(pooling, raw, architecture, is_encoder)
    return pooling


# config.json


def _architecture(raw: Fields, listed: Collection[str]) -> str:
    """Refuses a class that only shares the family's model_type, such as a reward model."""
    names = raw.get("architectures") or [""]
    if not isinstance(names, list):
        names = [names]
    for name in names:
        if name in listed:
            return str(name)
    name = str(names[0])
    stem = re.sub(f"(Model|{_CLASSIFIER})$", "", name)
    if stem != name and _letters(stem) != _letters(str(raw.get("model_type"))):
        raise NorthbridgeError(
            f"The architecture {name} is not supported: it may compute more than the layers of "
            f"model_type {raw.get('model_type')!r} do.",
            'A plugin can add it: see "Adding a model" in the docs.',
        )
    return name


def _letters(name: str) -> str:
    return re.sub("[-_]", "", name).lower()


def _from_config(source: ModelSource, raw: Fields, architecture: str, is_encoder: bool) -> Pooling:
    activation = (raw.get("sentence_transformers") or {}).get("activation_fn")
    activation = activation or raw.get("sbert_ce_default_activation_function")
    allowed = None
    if raw.get("matryoshka_dimensions"):
        sizes = raw["matryoshka_dimensions"]
        allowed = tuple(_count(size, "matryoshka_dimensions") for size in sizes)
    elif raw.get("is_matryoshka") is False:
        allowed = ()
    tokenizer = (source.tokenizer or source).read_json("tokenizer_config.json") or {}
    length = tokenizer.get("model_max_length")
    return Pooling(
        task="score" if architecture.endswith(_CLASSIFIER) else "embed",
        method="cls" if is_encoder else "last",
        # A tokenizer with no limit has a huge number here, at times written as a float.
        max_length=length if type(length) is int and length > 0 else None,
        sigmoid=_is_sigmoid(activation) if activation else True,
        allowed_dimensions=allowed,
    )


def _is_sigmoid(activation: str) -> bool:
    kind = activation.rpartition(".")[2]
    if not activation.startswith("torch.") or kind not in ("Sigmoid", "Identity"):
        raise NorthbridgeError(
            f"The activation {activation} is not supported for scores, only Sigmoid and Identity.",
            _ELSEWHERE,
        )
    return kind == "Sigmoid"


def _named_tokens(source: ModelSource, raw: Fields) -> tuple[int, ...]:
    from tokenizers import Tokenizer

    names = raw["classifier_from_token"]
    remedy = 'Give the tokens against and for a match, such as ["no", "yes"], or only the second.'
    if not isinstance(names, list) or len(names) > 2:
        raise NorthbridgeError(f"classifier_from_token is {json.dumps(names)}.", remedy)
    if len(names) == 2 and raw.get("method") not in (None, "from_2_way_softmax"):
        raise NorthbridgeError(
            f"The method {raw['method']!r} would give two scores, and only one is supported.",
            'Set "method" to "from_2_way_softmax".',
        )
    path = (source.tokenizer or source).file("tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception:  # The library has no error type of its own.
        raise NorthbridgeError(
            f"classifier_from_token needs a readable tokenizer.json, which {source.name} lacks.",
            "Pass --tokenizer with a model that has the same tokenizer.",
        ) from None
    tokens = []
    for name in reversed(names):
        token = tokenizer.token_to_id(str(name))
        if token is None:
            raise NorthbridgeError(f"classifier_from_token has {name!r}, not a token.", remedy)
        tokens.append(token)
    return tuple(tokens)


# sentence-transformers' files


def _with_modules(pooling: Pooling, source: ModelSource, method: PoolingMethod | None) -> Pooling:
    """A `method` stands in for the files' own, which then need not be a supported one."""
    folders = _module_folders(source)
    settings = source.read_json(_SETTINGS) or {}
    pooling = _with_transformer(pooling, source, _TRANSFORMER_TASKS[tuple(folders)])
    prompts, default_prompt = settings.get("prompts") or {}, settings.get("default_prompt_name")
    if default_prompt:
        if default_prompt not in prompts:
            raise NorthbridgeError(
                f"{_SETTINGS} has the default_prompt_name {default_prompt!r}, and no such prompt.",
                "Name one of its prompts there, or set it to null.",
            )
        pooling = replace(pooling, prompt=str(prompts[default_prompt] or ""))

    if "Pooling" in folders:
        module = _module_config(source, folders["Pooling"])
        method = method or _module_method(module)
        if module.get("include_prompt") is False and method != "last" and any(prompts.values()):
            raise NorthbridgeError(
                "Pooling that leaves the prompt out (include_prompt is false) is not supported.",
                _ELSEWHERE,
            )
        size = settings.get("truncate_dim")
        return replace(
            pooling,
            task="embed",
            method=method,
            use_activation="Normalize" in folders,
            dimensions=None if size is None else _count(size, "truncate_dim"),
        )
    if settings.get("activation_fn"):
        pooling = replace(pooling, sigmoid=_is_sigmoid(settings["activation_fn"]))
    if "LogitScore" in folders:
        module = _module_config(source, folders["LogitScore"])
        tokens = [module["true_token_id"]]
        if module.get("false_token_id") is not None:
            tokens.append(module["false_token_id"])
        pooling = replace(pooling, score_tokens=tuple(tokens))
    return replace(pooling, task="score")


def _module_folders(source: ModelSource) -> dict[str, str]:
    """By the modules' classes, whose packages have moved between releases."""
    modules = []
    for entry in source.read_json_list(_MODULES):
        kind, folder = entry["type"], PurePosixPath(entry["path"])
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        if folder.is_absolute() or ".." in folder.parts:
            raise NorthbridgeError(
                f"{_MODULES} names {folder}, which is outside the model's folder.", FETCH_AGAIN
            )
        if kind == "Transformer" and folder.parts:
            raise NorthbridgeError(
                f"{_MODULES} has the model itself in {folder}, where it is not read.",
                "Load it with sentence-transformers and save it again.",
            )
        if kind != "Dropout":  # It acts only in training.
            modules.append((kind, str(folder)))
    kinds = tuple(kind for kind, _ in modules)
    if kinds not in _TRANSFORMER_TASKS:
        raise NorthbridgeError(
            f"{_MODULES} lists {', '.join(kinds) or 'nothing'}, and only a Transformer is "
            "supported: alone, with LogitScore, or with Pooling and perhaps Normalize.",
            _ELSEWHERE,
        )
    return dict(modules)


def _module_config(source: ModelSource, folder: str) -> Fields:
    name = f"{folder}/config.json"
    config = source.read_json(name)
    if config is None:
        raise NorthbridgeError(
            f"{source.name} is missing {name}, which its {_MODULES} calls for.",
            "Copy that file too, or run once with the hub in reach.",
        )
    return config


def _module_method(module: Fields) -> PoolingMethod:
    modes = module.get("pooling_mode")
    if modes is None:  # Older releases wrote a switch for each.
        switches = [name for name in module if name.startswith("pooling_mode_") and module[name]]
        modes = [name.removeprefix("pooling_mode_") for name in switches] or ["mean"]
    if isinstance(modes, str):
        modes = [modes]
    if len(modes) > 1 or modes[0] not in _METHODS:
        raise NorthbridgeError(
            f"Pooling by {' and '.join(modes)} is not supported, only by one of cls, mean, max and "
            "lasttoken.",
            _ELSEWHERE,
        )
    return _METHODS[modes[0]]


def _with_transformer(pooling: Pooling, source: ModelSource, task: str) -> Pooling:
    name = next((name for name in _TRANSFORMER_FILES if source.file(name)), _TRANSFORMER_FILES[0])
    module = source.read_json(name) or {}
    processing = dict(module.get("processing_kwargs") or {})
    variables = dict(processing.pop("chat_template", None) or {})
    unsupported = [key for key in module if module[key] and key not in _TRANSFORMER_SETTINGS]
    unsupported += [f"processing_kwargs.{key}" for key in ("common", "text") if processing.get(key)]
    if module.get("transformer_task", "feature-extraction") != task:
        unsupported.append(f"a transformer_task other than {task}")
    if unsupported:
        raise NorthbridgeError(
            f"{name} has {' and '.join(unsupported)}, which is not supported.", _ELSEWHERE
        )

    if module.get("max_seq_length") is not None:
        pooling = replace(pooling, max_length=_count(module["max_seq_length"], "max_seq_length"))
    message = (module.get("modality_config") or {}).get("message")
    if message:
        templating = Templating(
            name=variables.pop("chat_template", None),
            in_parts=message.get("format") == "structured",
            variables=variables,
        )
        pooling = replace(pooling, templating=templating)
    return replace(pooling, lower_case=bool(module.get("do_lower_case")))


# --pooler-config


def _method_asked(settings: Fields) -> PoolingMethod | None:
    name = settings.get("pooling_type") or settings.get("seq_pooling_type")
    if name is None:
        return None
    if str(name).lower() not in _METHODS:
        raise NorthbridgeError(
            f"The pooling_type {name!r} of --pooler-config is not supported.",
            "Choose CLS, MEAN, MAX or LAST.",
        )
    return _METHODS[str(name).lower()]


def _with_pooler_config(pooling: Pooling, settings: Fields) -> Pooling:
    embeds = pooling.task == "embed"
    switches = ("use_activation", "normalize") if embeds else ("use_activation", "activation")
    own_tasks = ("embed",) if embeds else ("score", "classify")
    for name, value in settings.items():
        if value is None or name in ("pooling_type", "seq_pooling_type"):
            continue
        if name in switches and isinstance(value, bool):
            pooling = replace(pooling, use_activation=value)
        elif name == "dimensions" and embeds:
            pooling = replace(pooling, dimensions=_count(value, "dimensions"))
        elif name == "task" and value in own_tasks:
            continue
        elif value is not False:
            takes = "normalize (true or false) and dimensions" if embeds else "use_activation"
            raise NorthbridgeError(
                f"--pooler-config has {name} = {json.dumps(value)}, which is not supported for a "
                f"model that {pooling.task}s.",
                f"It takes pooling_type, {takes}.",
            )
    return replace(pooling, method=_method_asked(settings) or pooling.method)


def _check(pooling: Pooling, raw: Fields, architecture: str, is_encoder: bool) -> None:
    text = {**raw, **(raw.get("text_config") or {})}
    if pooling.task == "score" and not pooling.score_tokens:
        # transformers leaves its default of two labels out of config.json.
        labels = raw.get("num_labels") or len(raw.get("id2label") or ()) or 2
        if labels != 1:
            raise NorthbridgeError(
                f"This {architecture} has {labels} classes, and only one score is supported.",
                "Choose a reranker or an embedding model.",
            )
    if pooling.score_tokens:
        changes = [name for name in _LOGIT_CHANGES if text.get(name) not in (None, 1)]
        if is_encoder or changes:
            what = "an encoder" if is_encoder else f"a model with {changes[0]}"
            raise NorthbridgeError(
                f"Scoring by tokens' logits is not supported for {what}.", _ELSEWHERE
            )


def _count(value: Any, name: str) -> int:
    if type(value) is not int or value < 1:
        raise NorthbridgeError(
            f"{name} must be a positive whole number, not {json.dumps(value)}.", "Correct it."
        )
    return value
