"""Sorts a stack's layers into kinds, and draws a pipeline stage's blueprints from one of each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from northbridge.backend import Hardware
from northbridge.checkpoint.scheme import Scheme
from northbridge.modeling import Builder, Stack
from northbridge.modeling.config import LARGEST_SIZE
from northbridge.modeling.parts import PagedPart, Part, RecurrentPart, SharedPart
from northbridge.modeling.shares import split
from northbridge.modeling.stack import Ends
from northbridge.modeling.supplier import Settings
from northbridge.planning.blueprint import Record, StackBlueprint
from northbridge.planning.kernels import Chooser
from northbridge.planning.problems import Problem, Unplannable
from northbridge.planning.recorders import RankRecorder, Recorder, Survey
from northbridge.registry import Registry


@dataclass(frozen=True)
class Stage:
    layers: range
    cards: Sequence[Hardware]
    """One for each of its ranks."""
    tokens: int


class SurveyedStack:
    """Layers that ask for the same parts are of one kind, and are planned and rehearsed once."""

    def __init__(
        self, name: str, stack: Stack, scheme: Scheme, registry: Registry, *, multimodal: bool
    ) -> None:
        self.name, self.stack, self._registry = name, stack, registry
        self._prefix = _find_prefix(stack, scheme, multimodal)
        self._layer_prefix = self._prefix + stack.layer_prefix
        # Which layers are alike depends on how they are stored, and on no other setting.
        settings = Settings(
            scheme=scheme,
            dtype="float32",
            cache_type="auto",
            page_size=1,
            context=LARGEST_SIZE,
            planned_context=LARGEST_SIZE + 1,
        )
        kinds: dict[tuple[object, ...], int] = {}
        self._kind_of_layer: list[int] = []
        self._borrowings: list[tuple[int, SharedPart]] = []
        self.parts: list[Part] = []
        """Those of the whole stack on one rank, once for each kind of layer."""
        owners: Counter[tuple[int, str]] = Counter()
        for index in range(stack.layer_count):
            survey = Survey(settings, self._layer_prefix.format(index), registry)
            layer = stack.layer(Builder(survey, layer=index), index)
            signature = type(layer), *survey.parts
            if signature not in kinds:
                kinds[signature] = len(kinds)
                self.parts += survey.parts
            self._kind_of_layer.append(kinds[signature])
            self._note_state(index, survey.parts, owners)
        survey = Survey(settings, "", registry)
        self._build(survey, None, range(stack.layer_count))
        self.parts += survey.parts

    def stages(self, count: int) -> list[range]:
        """The evenest pipeline stages that keep each layer with the one whose state it shares."""
        layers = self.stack.layer_count
        tied = {cut for index, part in self._borrowings for cut in range(part.layer + 1, index + 1)}
        allowed = [cut for cut in range(1, layers) if cut not in tied]
        if len(allowed) < count - 1:
            index, part = self._borrowings[-1]
            text = (
                f"Layer {index} shares the state of layer {part.layer}, and {count} pipeline "
                "stages would put such layers on different ranks."
            )
            raise Unplannable(Problem(text, {"pipeline_parallel_size": len(allowed) + 1}))
        cuts = []
        for even in split(layers, count)[1:]:
            cuts.append(min(allowed, key=lambda cut: abs(cut - even.start)))
            allowed.remove(cuts[-1])
        return [range(start, stop) for start, stop in pairwise([0, *sorted(cuts), layers])]

    def blueprints(
        self, stage: Stage, settings: Settings, chooser: Chooser
    ) -> list[StackBlueprint]:
        """One for each of the stage's ranks."""
        layers_by_kind: dict[int, list[int]] = {}
        for index in stage.layers:
            layers_by_kind.setdefault(self._kind_of_layer[index], []).append(index)
        ends = self._records((), stage, settings, chooser)
        kinds = [self._records(each, stage, settings, chooser) for each in layers_by_kind.values()]
        return [
            StackBlueprint(
                name=self.name,
                hidden_size=self.stack.hidden_size,
                carried_size=self.stack.carried_size,
                tokens=stage.tokens,
                prefix=self._prefix,
                prefixes=self.stack.prefixes,
                layer_prefix=self._layer_prefix,
                layers=stage.layers,
                ends=ends[rank],
                kinds=tuple(kind[rank] for kind in kinds),
            )
            for rank in range(len(stage.cards))
        ]

    def _records(
        self, layers: Sequence[int], stage: Stage, settings: Settings, chooser: Chooser
    ) -> list[Record]:
        """Each rank's record of these alike layers or, given none, of the stack's ends."""
        index = layers[-1] if layers else None
        root = "" if index is None else self._layer_prefix.format(index)
        # A share is asked for before the matrices that it must suit, so a survey goes first.
        survey = Survey(settings, root, self._registry)
        self._build(survey, index, stage.layers)
        records = []
        for rank in range(len(stage.cards)):
            recorder = RankRecorder(
                settings, root, rank, stage.cards, stage.tokens, chooser, survey.uses
            )
            self._build(recorder, index, stage.layers)
            record = Record(
                layers=tuple(layers),
                parts=tuple(recorder.parts),
                activation_bytes_per_token=recorder.activation_bytes,
            )
            records.append(record)
        return records

    def _build(self, recorder: Recorder, index: int | None, stage_layers: range) -> None:
        if index is None:
            Ends.build(self.stack, Builder(recorder, self._prefix), stage_layers)
        else:
            self.stack.layer(Builder(recorder, layer=index), index)

    def _note_state(self, index: int, parts: list[Part], owners: Counter[tuple[int, str]]) -> None:
        for part in parts:
            if isinstance(part, PagedPart | RecurrentPart):
                owners[index, part.block] += 1
            elif isinstance(part, SharedPart):
                if owners[part.layer, part.block] != 1:
                    raise LookupError(
                        f"layer {index} shares the state of {part.block!r} in layer {part.layer}, "
                        "which is not an earlier block with exactly one state"
                    )
                self._borrowings.append((index, part))


def _find_prefix(stack: Stack, scheme: Scheme, multimodal: bool) -> str:
    """The prefix that the headers show or, with no headers, the likeliest."""
    for prefix in stack.prefixes:
        start = prefix + stack.layer_prefix.format(0) if stack.layer_count else prefix
        if any(name.startswith(start) for name in scheme.headers or ()):
            return prefix
    if multimodal:
        for prefix in stack.prefixes:
            if "language_model" in prefix:
                return prefix
    return stack.prefixes[0]
