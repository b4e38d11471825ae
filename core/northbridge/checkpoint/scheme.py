"""How each module will be held: as the checkpoint stores it, or quantized on load."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from northbridge.backend import (
    Encoding,
    InputRounding,
    ModuleRole,
    QuantFormat,
    Storage,
    StoredModule,
    TensorLayout,
)
from northbridge.checkpoint import quantize
from northbridge.checkpoint.tensor_files import is_shared_by_experts
from northbridge.config import EngineConfig
from northbridge.errors import NorthbridgeError

_FLOATS = ("bfloat16", "float16", "float32", "float64")
# Tensors beside a weight that are about something else: biases, activations or the cache.
_NOT_THE_WEIGHT = re.compile(
    r"bias|e_score_correction_bias|(input|output|[qkv])_(global_)?(scale|zero_point|bias)"
)
# Stacked experts are bare parameters, and their other tensors are named by a suffix.
_SUFFIXED = re.compile(r"(.*_proj)_((?:weight_|input_)?scale(?:_inv|_2)?|blocks|scales|bias)")
MISMATCH = "config.json and the weights disagree. Get both again, from one version of the model."


@dataclass(frozen=True)
class Located:
    """A module, and where its tensors are."""

    module: StoredModule
    storage: Storage | None
    """None if it is stored as plain floats."""
    names: Mapping[str, str]
    """Its tensors' full names, by their last part."""
    transposed: bool = False
    """The format is shown each of its matrices, scales included, with the dimensions exchanged."""


class Scheme:
    """Pure and picklable. With no headers it goes by the config alone, and checks nothing."""

    def __init__(
        self,
        model_config: Mapping[str, Any],
        config: EngineConfig,
        formats: Sequence[type[QuantFormat]],
        headers: Mapping[str, TensorLayout] | None,
    ) -> None:
        self.format = _recognize(model_config.get("quantization_config"), formats)
        self.on_load = _on_load(config, self.format)
        self.notices: tuple[str, ...] = self.format.notices if self.format else ()
        self.headers = headers
        self._parts = _by_module(headers or {})

    def __contains__(self, name: str) -> bool:
        """Whether the headers show this tensor, or a module or block of this name."""
        return name in self._parts or name in (self.headers or ())

    def layouts(self, module: str) -> frozenset[tuple[str, TensorLayout]]:
        """A module's tensors, by the last part of their names."""
        headers, names = self.headers or {}, self._parts.get(module, {})
        return frozenset((part, headers[name]) for part, name in names.items())

    def with_headers(self, headers: Mapping[str, TensorLayout]) -> "Scheme":
        scheme = copy.copy(self)
        scheme.headers, scheme._parts = headers, _by_module(headers)
        return scheme

    def describe(
        self, name: str, rows: int, columns: int, *, role: ModuleRole = "linear", stacked: int = 0
    ) -> tuple[Encoding, InputRounding | None]:
        """Takes a module's name and whole size; `stacked` counts the experts in its tensors."""
        storage = self.locate(name, (rows, columns), role, stacked).storage
        if storage:
            return storage.encoding, storage.input_rounding
        if self.on_load is None or role in ("router", "embedding"):
            return Encoding(), None
        if role == "linear":
            return self.on_load.encoding, self.on_load.input_rounding
        # A decode step reads the whole head, and errors there go straight into the logits.
        if self.on_load.input_rounding == "int8":
            return quantize.INT8.encoding, "int8"
        return quantize.INT8.encoding, None

    def check_matrix(
        self,
        name: str,
        shape: tuple[int, int],
        *,
        role: ModuleRole = "linear",
        stacked: int = 0,
        transposed: bool = False,
    ) -> Located:
        """Refuses, by name, a tensor of this module that is missing, misshapen or unexplained."""
        located = self.locate(name, shape, role, stacked, transposed)
        if self.headers is None:
            return located
        module, storage = located.module, located.storage
        if storage is None:
            plain = module.expect("weight", [shape[::-1] if transposed else shape], _FLOATS)
            storage = Storage(Encoding(), {"weight": plain})
        kind = f"{self.format.names[0]} " if self.format and located.storage else ""
        for part, layout in storage.tensors.items():
            full_name = located.names.get(part, f"{name}.{part}")
            found = self.headers.get(full_name)
            if located.storage and located.transposed:
                layout = TensorLayout(layout.shape[::-1], layout.dtype)
            if stacked and not (found and is_shared_by_experts(found)):
                layout = layout.stacked(stacked)
            self._compare(full_name, layout, kind)
        for part, full_name in located.names.items():
            if part not in (*storage.tensors, *storage.unused) and not _NOT_THE_WEIGHT.match(part):
                raise NorthbridgeError(
                    f"The tensor {full_name} has no meaning for a {kind or 'plain '}weight, "
                    "and leaving it out could change the results.",
                    MISMATCH,
                )
        return located

    def check_tensor(self, name: str, shape: Sequence[int]) -> None:
        """The same for a norm's weight, a bias or another tensor of floats or of token ids."""
        if self.headers is not None:
            found = self.headers.get(name)
            dtype = found.dtype if found and found.dtype in (*_FLOATS, "int64") else _FLOATS[0]
            self._compare(name, TensorLayout(tuple(shape), dtype), "")

    def locate(
        self,
        name: str,
        shape: tuple[int, int],
        role: ModuleRole,
        stacked: int,
        transposed: bool = False,
    ) -> Located:
        headers = self.headers or {}
        names = dict(self._parts.get(name, {}))
        if name in headers:  # A bare parameter, with no ".weight".
            names["weight"] = name
        # Quantizers that keep such a parameter keep its orientation. The others lay it out anew.
        transposed = transposed and stacked > 0 and name in headers
        found = {}
        for part, full_name in names.items():
            layout = headers[full_name]
            if stacked and not is_shared_by_experts(layout):
                own = layout.shape[1:]
                layout = TensorLayout(own[::-1] if transposed else own, layout.dtype)
            found[part] = layout
        module = StoredModule(name, *shape, role, found)
        # Ignore lists are often incomplete, or spell names as some other library does.
        weight_parts = [part for part in found if not _NOT_THE_WEIGHT.match(part)]
        plain = weight_parts == ["weight"] and found["weight"].dtype in _FLOATS
        storage = self.format.describe(module) if self.format and not plain else None
        return Located(module, storage, names, transposed)

    def _compare(self, name: str, expected: TensorLayout, kind: str) -> None:
        found = (self.headers or {}).get(name)
        if found is None:
            raise NorthbridgeError(f"The checkpoint is missing the tensor {name}.", MISMATCH)
        if found != expected:
            raise NorthbridgeError(
                f"The tensor {name} is {found.dtype} {list(found.shape)}, and this {kind}model "
                f"needs {expected.dtype} {list(expected.shape)}.",
                MISMATCH,
            )


def _by_module(headers: Mapping[str, TensorLayout]) -> dict[str, dict[str, str]]:
    """Each module's tensors. The blocks that enclose modules are listed too."""
    modules: dict[str, dict[str, str]] = {}
    for name in headers:
        module, _, part = name.rpartition(".")
        # The expression is slow over the many names of a large model, so it is tried last.
        suffixed = "_proj_" in part and _SUFFIXED.fullmatch(name)
        if suffixed:
            module, part = suffixed.groups()
            if part in ("scale", "scale_inv", "scale_2"):
                part = f"weight_{part}"
        modules.setdefault(module, {})[part] = name
        block = module.rpartition(".")[0]
        while block and block not in modules:
            modules[block] = {}
            block = block.rpartition(".")[0]
    return modules


def _recognize(settings: Any, formats: Sequence[type[QuantFormat]]) -> QuantFormat | None:
    if not settings:
        return None
    try:
        settings = settings | {"quant_method": (settings.get("quant_method") or "").lower()}
        for candidate in formats:
            recognized = candidate.recognize(settings)
            if recognized:
                return recognized
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise NorthbridgeError(
            f"The model's quantization_config is malformed ({type(error).__name__}: {error}).",
            "Download config.json again.",
        ) from None
    method = repr(settings["quant_method"]) if settings["quant_method"] else "an unnamed method"
    known = ", ".join(candidate.names[0] for candidate in formats)
    raise NorthbridgeError(
        f"The model is quantized with {method}, which no plugin reads.",
        f"Use a checkpoint in one of {known}, or the original with --quantization int4 or int8.",
    )


def _on_load(config: EngineConfig, stored: QuantFormat | None) -> quantize.OnLoad | None:
    asked, low_bit = config.quantization, config.load_in_low_bit
    if asked and low_bit:
        raise NorthbridgeError(
            f"--quantization {asked} and --load-in-low-bit {low_bit} both set the weight type.",
            "Pass only one of them.",
        )
    if asked:
        flag, value, choices = "--quantization", asked, quantize.QUANTIZATION
    elif low_bit:
        flag, value, choices = "--load-in-low-bit", low_bit, quantize.LOW_BIT
    else:
        return None
    if stored:
        if asked in stored.names:
            return None
        raise NorthbridgeError(
            f"The checkpoint is already quantized, with {stored.names[0]}, "
            f"so {flag} {value} cannot apply.",
            "Leave the flag out, or use the unquantized model.",
        )
    if value not in choices:
        raise NorthbridgeError(
            f"The checkpoint is not quantized, and {flag} {value} cannot be done on load.",
            f"Choose one of {', '.join(choices)}, or use a checkpoint in that format.",
        )
    return choices[value]
