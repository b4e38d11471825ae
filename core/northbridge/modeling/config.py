"""A family's view of config.json, with checked readers for the fields that many families share."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from northbridge.backend import Activation, MlpActivation
from northbridge.errors import NorthbridgeError
from northbridge.modeling.rope import Rope, read_rope

Meaning = TypeVar("Meaning")

SLIDING, FULL = "sliding_attention", "full_attention"
LARGEST_SIZE = 2**31 - 1

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Config(Mapping[str, Any]):
    """The basic fields and those that the family lists, with defaults filled in.

    A reader raises NorthbridgeError for a bad value, which becomes a refusal.
    """

    def __init__(self, fields: Mapping[str, Any], place: str = "") -> None:
        self._fields = fields
        self._place = place
        """Stands before a field's name in a message."""

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def changed(self, **fields: Any) -> "Config":
        return Config({**self._fields, **fields}, self._place)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **_without_nulls(self._fields)}, self._place)

    def section(self, name: str, defaults: Mapping[str, Any]) -> "Config":
        """The fields that are nested under `name`, as those of `vision_config` are."""
        fields = self.get(name) or {}
        if not isinstance(fields, Mapping):
            raise NorthbridgeError(f"{self._place}{name} must be an object, not {fields!r}")
        return Config(fields, f"{self._place}{name}.").with_defaults(defaults)

    def require(self, name: str, supported: Any) -> None:
        """The field must have this value, or none."""
        if self.get(name) not in (None, supported):
            raise NorthbridgeError(
                f"{self._place}{name} is {self[name]!r}, and only {supported!r} is supported"
            )

    def size(self, name: str, default: int | None = None, *, most: int = LARGEST_SIZE) -> int:
        value = default if self.get(name) is None else self[name]
        name = self._place + name
        if value is None:
            raise NorthbridgeError(f"{name} is missing")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < 1:
            raise NorthbridgeError(f"{name} must be a positive whole number, not {value!r}")
        if value > most:
            raise NorthbridgeError(f"{name} is too large at {value}")
        return value

    @overload
    def factor(self, name: str) -> float | None: ...
    @overload
    def factor(self, name: str, default: float) -> float: ...
    def factor(self, name: str, default: float | None = None) -> float | None:
        value = self.get(name)
        if value is None:
            return default
        if type(value) not in (int, float) or not 0 < value < float("inf"):
            raise NorthbridgeError(f"{self._place}{name} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, name: str) -> bool:
        return bool(self.get(name))

    def choice(self, name: str, meanings: Mapping[str, Meaning]) -> Meaning:
        """What the field's value means, among those that are supported."""
        if self[name] not in meanings:
            raise NorthbridgeError(
                f"{self._place}{name} is {self[name]!r}, "
                f"and only these are supported: {', '.join(meanings)}"
            )
        return meanings[self[name]]

    def layer_choice(self, name: str, index: int, meanings: Mapping[str, Meaning]) -> Meaning:
        """The same for a field that has a value for each layer."""
        layers = self.size("num_hidden_layers")
        if len(self[name]) != layers:
            raise NorthbridgeError(f"{name} does not have one entry for each of {layers} layers")
        return Config({name: self[name][index]}).choice(name, meanings)

    def activation(self, name: str = "hidden_act") -> Activation:
        return self.choice(name, _ACTIVATIONS)

    def mlp_activation(self, name: str = "hidden_act") -> MlpActivation:
        """For an `Mlp` or for experts, which may also square a ReLU."""
        meanings: dict[str, MlpActivation] = {**_ACTIVATIONS, "relu2": "relu2"}
        return self.choice(name, meanings)

    def heads(self) -> Heads:
        query = self.size("num_attention_heads")
        kv = self.size("num_key_value_heads", query)
        if query % kv:
            raise NorthbridgeError(
                f"num_attention_heads ({query}) is not a multiple of num_key_value_heads ({kv})"
            )
        return Heads(query, kv, self.size("head_dim", self.size("hidden_size") // query))

    def experts(self) -> tuple[int, int]:
        """How many a layer has, and how many a token takes."""
        count, top_k = self.size("num_experts"), self.size("num_experts_per_tok")
        if top_k > count:
            raise NorthbridgeError(f"num_experts_per_tok ({top_k}) exceeds the {count} experts")
        return count, top_k

    def layer_types(self, period: int) -> list[str]:
        """Unless the config lists them, all layers slide but the last of each period."""
        if self.get("layer_types"):
            return list(self["layer_types"])
        layers = range(self.size("num_hidden_layers"))
        return [SLIDING if (index + 1) % period else FULL for index in layers]

    def layer_type(self, index: int) -> str | None:
        """SLIDING or FULL, or None if the config has no layer_types."""
        if not self.get("layer_types"):
            return None
        layer_type = self["layer_types"][index]
        if layer_type not in (None, SLIDING, FULL):
            raise NorthbridgeError(f"layer_types has {layer_type!r}, which is not supported")
        return layer_type

    def window(self, index: int) -> int | None:
        """With no layer_types, every layer has the sliding_window if there is one."""
        layer_type = self.layer_type(index)
        slides = layer_type == SLIDING if layer_type else self.flag("sliding_window")
        return self.size("sliding_window") if slides else None

    def rope(self, index: int, *, multi_axis: bool = False) -> Rope:
        """A layer's rotary, over the share of each head that the config says.

        A `multi_axis` one shares its pairs out among time, height and width. A token of text has
        the same position on all three, which makes it an ordinary rotary.
        """
        parameters = self._rope_parameters(self.layer_type(index) or FULL)
        if multi_axis:
            parameters.pop("mrope_section", None)
            parameters.pop("mrope_interleaved", None)
            if parameters["rope_type"] == "mrope":
                parameters["rope_type"] = "default"
        partial = parameters.get("partial_rotary_factor", 1) != 1
        proportional = parameters["rope_type"] == "proportional"
        if partial and not proportional and "partial_rotary_factor" not in self:
            raise NorthbridgeError("partial_rotary_factor is not supported for this family")
        Config(parameters).factor("rope_theta")
        max_positions = self.size("max_position_embeddings")
        return _shared_rope(json.dumps(parameters), self.heads().size, max_positions)

    def axis_sections(self, default: Sequence[int]) -> Sequence[int]:
        """How many of a multi-axis rotary's pairs go by time, by height and by width."""
        sections = self._rope_parameters(FULL).get("mrope_section", default)
        if len(sections) != 3 or any(type(size) is not int or size < 0 for size in sections):
            raise NorthbridgeError(f"mrope_section must be three whole numbers, not {sections!r}")
        return list(sections)

    def _rope_parameters(self, layer_type: str) -> dict[str, Any]:
        """Gathers the rotary's fields from all the places where configs have kept them."""
        stated = self["rope_parameters"] or {}
        if SLIDING in stated or FULL in stated:
            stated = stated.get(layer_type) or {}
        beside_scaling = ("rope_theta", "partial_rotary_factor")
        if self["rope_scaling"]:
            stated = {name: stated.get(name) for name in beside_scaling} | self["rope_scaling"]
        parameters = _without_nulls({name: self.get(name) for name in beside_scaling})
        parameters |= _without_nulls(stated)
        original = "original_max_position_embeddings"
        if self[original]:
            parameters[original] = self[original]
        older_spelling = parameters.pop("type", "default")
        parameters.setdefault("rope_type", older_spelling)
        if parameters["rope_type"] in ("su", "yarn") and "long_factor" in parameters:
            parameters["rope_type"] = "longrope"
        return parameters


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@functools.lru_cache(maxsize=16)
def _shared_rope(parameters: str, head_size: int, max_positions: int) -> Rope:
    return read_rope(json.loads(parameters), head_size, max_positions)
