"""The suppliers behind the planner's builders. They write parts down, and read no weight."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from northbridge.backend import (
    AdapterKernel,
    AdapterSpec,
    Hardware,
    LinearSpec,
    PackedWeight,
    Spec,
    ceil_div,
    round_up,
)
from northbridge.errors import NorthbridgeError
from northbridge.modeling.parts import (
    AdapterPart,
    ExpertsPart,
    KernelChoice,
    LinearPart,
    Matrix,
    PagedPart,
    Part,
    RecurrentPart,
    SharedPart,
    TablePart,
    TensorPart,
)
from northbridge.modeling.shares import ExpertShares, Share, split
from northbridge.modeling.state import PagedState, RecurrentState, State
from northbridge.modeling.step import Step
from northbridge.modeling.supplier import LoadedLinear, Settings, ShareUse, Supplier, Target
from northbridge.planning.kernels import Chooser
from northbridge.registry import Registry

_NO_VALUES: Any = None
# Tokens never spread evenly over whole experts, so slices are kept unless they lose by this much.
_WORST_SLICES = 1.25


class Recorder(Supplier):
    planning = True
    device = torch.device("meta")

    def __init__(self, settings: Settings, root: str, rank: int, ranks: int) -> None:
        super().__init__(settings, root, rank, ranks)
        self.parts: list[Part] = []
        self._share_count = 0

    def note(self, part: Part) -> None:
        self.parts.append(part)

    def split(self, total: int) -> Share:
        share = self._next_share(*self._cut(total))
        self.note(share)
        return share

    def split_experts(self, count: int, width: int) -> ExpertShares:
        shares = self._expert_shares(count, width)
        self.note(shares)
        return shares

    def linear(self, part: LinearPart, instead: Sequence[Matrix] = ()) -> LoadedLinear:
        self.note(part)
        return LoadedLinear(self.kernel(part.choice), _NO_VALUES, None)

    def experts(self, part: ExpertsPart) -> Any:
        self.note(part)
        return self.kernel(part.choice)

    def table(self, part: TablePart) -> PackedWeight:
        self.note(part)
        return _NO_VALUES

    def tensor(self, part: TensorPart) -> Tensor:
        self.note(part)
        return part.layout.empty(self.device)

    def paged_state(self, part: PagedPart) -> PagedState:
        self.note(part)
        return PagedState(dict(part.page), pool=0)

    def recurrent_state(self, part: RecurrentPart) -> RecurrentState:
        self.note(part)
        return RecurrentState(dict(part.slot))

    def shared_state(self, part: SharedPart) -> State:
        self.note(part)
        return State({})

    def stack(self, name: str) -> Callable[[Step], Tensor]:
        return _NO_VALUES

    def target(self) -> Target:
        return Target(_NO_VALUES, _NO_VALUES)

    @abstractmethod
    def _cut(self, total: int) -> tuple[list[range], int]:
        """Each rank's part of the next share, and the multiple to which it is padded."""

    def _expert_shares(self, count: int, width: int) -> ExpertShares:
        return ExpertShares(count, range(count), self._next_share(*self._cut(width)))

    def _next_share(self, parts: Sequence[range], multiple: int) -> Share:
        held = parts[self.rank]
        size = round_up(len(held), multiple)
        share = Share(parts=tuple(parts), held=held, size=size, number=self._share_count)
        self._share_count += 1
        return share


class Survey(Recorder):
    """Builds the whole of a layer on the reference kernels, to learn what it is made of."""

    def __init__(self, settings: Settings, root: str, registry: Registry) -> None:
        super().__init__(settings, root, rank=0, ranks=1)
        self._registry = registry
        self.uses: defaultdict[int, list[ShareUse]] = defaultdict(list)
        """By the number of their share."""

    def _cut(self, total: int) -> tuple[list[range], int]:
        return [range(total)], 1

    def note_use(self, use: ShareUse) -> None:
        if use.share.number is not None:
            self.uses[use.share.number].append(use)

    def choose(self, interface: str, spec: Spec, *, for_logits: bool = False) -> KernelChoice:
        choice = KernelChoice(interface=interface, asked=spec, spec=spec, kernel="reference")
        self.note(choice)
        return choice

    def kernel(self, choice: KernelChoice) -> Any:
        if choice.interface not in self._registry.references:
            raise NorthbridgeError(
                f"the model needs a {choice.interface} kernel, and no plugin registers the "
                "reference for that interface"
            )
        return self._registry.references[choice.interface]


class RankRecorder(Recorder):
    """Decides one rank's shares and kernels."""

    def __init__(
        self,
        settings: Settings,
        root: str,
        rank: int,
        cards: Sequence[Hardware],
        tokens: int,
        chooser: Chooser,
        uses: Mapping[int, Sequence[ShareUse]],
    ) -> None:
        """`cards` are those of the stage's ranks, and `uses` come from a survey of the layer."""
        super().__init__(settings, root, rank, len(cards))
        self._cards = cards
        self._tokens = tokens
        self._chooser = chooser
        self._uses = uses

    def choose(self, interface: str, spec: Spec, *, for_logits: bool = False) -> KernelChoice:
        tokens = self._chooser.limits.logit_rows if for_logits else self._tokens
        choice = self._chooser.choose(interface, spec, self._cards[self.rank], tokens)
        self.note(choice)
        return choice

    def kernel(self, choice: KernelChoice) -> Any:
        return self._chooser.kernel_class(choice)

    def adapters(self, part: LinearPart) -> None:
        room, linear = self.settings.adapters, part.choice.spec
        assert isinstance(linear, LinearSpec)
        # A stack's ends, which have no root, run on other rows than the step's tokens.
        if room is None or not self.root:
            return
        spec = AdapterSpec(
            dtype=linear.dtype,
            inputs=linear.inputs,
            outputs=tuple(height for height in part.heights if height),
            rank=room.rank,
            slots=room.slots,
        )
        self.note(
            AdapterPart(
                choice=self.choose(AdapterKernel.interface, spec),
                matrices=tuple(matrix for matrix in part.matrices if matrix.rows),
                weights=tuple(spec.weight_layout().values()),
            )
        )

    def _cut(self, total: int) -> tuple[list[range], int]:
        uses = self._uses.get(self._share_count, ())
        unit = math.lcm(*(use.unit for use in uses))
        even_share = min(total, round_up(ceil_div(total, self.ranks), unit))
        alignment = _alignment(self._kernels(uses, even_share))
        return split(total, self.ranks, math.lcm(unit, alignment)), alignment

    def _expert_shares(self, count: int, width: int) -> ExpertShares:
        if self.ranks == 1 or self.settings.whole_experts is False:
            return super()._expert_shares(count, width)
        owned = split(count, self.ranks)
        uses = self._uses[self._share_count]
        kernels = self._kernels([_with_experts(use, len(owned[0])) for use in uses], width)
        alignment = _alignment(kernels)

        # The first rank has the most, either way.
        slices, multiple = self._cut(width)
        in_slices = count * round_up(len(slices[0]), multiple)
        in_whole_experts = len(owned[0]) * round_up(width, alignment)
        splits_badly = in_slices > _WORST_SLICES * in_whole_experts
        keeps_kernels = kernels == self._kernels(uses, len(slices[0]))
        if not (self.settings.whole_experts or (splits_badly and keeps_kernels)):
            return super()._expert_shares(count, width)
        whole_width = self._next_share([range(width)] * self.ranks, alignment)
        return ExpertShares(count, owned[self.rank], whole_width)

    def _kernels(self, uses: Sequence[ShareUse], size: int) -> list[Any]:
        """Those that would run a share of about this size, on any of the stage's cards."""
        return [
            self._chooser.best_near(use.interface, use.spec_at, size, card)
            for use in uses
            for card in dict.fromkeys(self._cards)
        ]


def _alignment(kernels: Sequence[Any]) -> int:
    return math.lcm(*(kernel.aligned_to for kernel in kernels if kernel))


def _with_experts(use: ShareUse, experts: int) -> ShareUse:
    """The same use by a rank that holds only this many of the experts."""

    def spec_at(width: int) -> Spec:
        spec: Any = use.spec_at(width)
        absent = spec.experts + spec.absent_experts - experts
        return replace(spec, experts=experts, absent_experts=absent)

    return replace(use, spec_at=spec_at)
