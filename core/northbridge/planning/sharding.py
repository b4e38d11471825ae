"""Draws each rank's blueprint: cuts the stored matrices, and has a kernel chosen for each part."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from northbridge.backend import (
    AttentionSpec,
    CacheType,
    DType,
    GatedActivationSpec,
    Hardware,
    LinearSpec,
    MoESpec,
    NormSpec,
    RotarySpec,
    Spec,
)
from northbridge.models.blueprint import (
    AttentionPart,
    Blueprint,
    Choice,
    EmbeddingPart,
    ExpertsPart,
    Floats,
    HeadPart,
    LayerPart,
    LinearPart,
    Matrix,
    MlpPart,
    NormPart,
)
from northbridge.models.shape import LayerShape
from northbridge.models.stored import StoredLayer, StoredModel
from northbridge.planning.kernels import Chooser
from northbridge.planning.problems import Problem, Unplannable
from northbridge.planning.splits import round_up, split, split_heads

SpecT = TypeVar("SpecT", bound=Spec)
Question = tuple[str, Callable[[int], Spec]]
"""An interface, and its spec for a given width."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    dtype: DType
    cache_type: CacheType
    page_size: int
    step_tokens: int
    logit_rows: int
    windows: tuple[int | None, ...]
    """Of the pools, in order."""


@dataclass(frozen=True)
class Sharder:
    """Plans for one rank, among those of its stage."""

    model: StoredModel
    settings: Settings
    chooser: Chooser
    cards: Sequence[Hardware]
    """Of the stage's ranks."""
    rank: int

    def blueprint(self, layers: range) -> Blueprint:
        shape = self.model.shape
        kinds: dict[StoredLayer, list[int]] = {}
        for index in layers:
            kinds.setdefault(self.model.layers[index], []).append(index)
        first, last = layers.start == 0, layers.stop == len(shape.layers)
        head = self._head(with_embedding=first) if last else None
        return Blueprint(
            dtype=self.settings.dtype,
            hidden_size=shape.hidden_size,
            residual_scale=shape.residual_scale,
            layer_prefix=self.model.layer_prefix,
            embedding=self._embedding(head) if first else None,
            layers=tuple(self._layer(kind, indices) for kind, indices in kinds.items()),
            head=head,
        )

    def _embedding(self, head: HeadPart | None) -> EmbeddingPart:
        shape = self.model.shape
        rows = split(shape.vocab_size, len(self.cards))[self.rank]
        if head and self.model.tied:
            start = sum(head.widths[: self.rank])
            rows = range(start, start + head.widths[self.rank])
        positions = None
        if name := shape.family.names.positions:
            size = shape.max_positions, shape.hidden_size
            positions = Floats(f"{self.model.prefix}{name}.weight", size, self.settings.dtype)
        return EmbeddingPart(
            table=self.model.embedding.cut_rows(rows) if rows else None,
            scale=shape.embedding_scale,
            positions=positions,
        )

    def _head(self, *, with_embedding: bool) -> HeadPart:
        model, shape = self.model, self.model.shape
        question: Question = "linear", lambda rows: self._linear_spec([model.head], [rows])
        parts, padded = self._split(shape.vocab_size, 1, [question])
        linear = None
        if parts[self.rank]:
            matrix = model.head.cut_rows(parts[self.rank])
            linear = self._linear([matrix], [padded], tokens=self.settings.logit_rows)
        can_share = linear is not None and (linear.choice.gives_rows or not linear.choice.repacks)
        name = model.prefix + shape.family.names.final_norm
        return HeadPart(
            norm=self._norm(name, shape.layers[-1], adds=True),
            linear=linear,
            shares_embedding=model.tied and with_embedding and can_share,
            stored_copy=model.stored_copy,
            widths=tuple(len(part) for part in parts),
            scale=shape.logit_scale,
            cap=shape.logit_cap,
        )

    def _layer(self, layer: StoredLayer, indices: list[int]) -> LayerPart:
        names, shape = self.model.shape.family.names, layer.shape
        branch_norms = None
        if layer.mlp and layer.experts:
            after = names.experts.after_mlp_norm, names.experts.after_norm
            branch_norms = self._norm(after[0], shape), self._norm(after[1], shape)
        return LayerPart(
            indices=tuple(indices),
            attention_norm=self._norm(names.attention_norm, shape, adds=True),
            attention=self._attention(layer),
            after_attention_norm=self._optional_norm(names.after_attention_norm, shape),
            mlp_norm=self._norm(names.mlp_norm, shape, adds=True),
            mlp=self._mlp(layer) if layer.mlp else None,
            experts=self._experts(layer, indices[0]) if layer.experts else None,
            branch_norms=branch_norms,
            after_mlp_norm=self._optional_norm(names.after_mlp_norm, shape),
            scale=Floats(names.layer_scale, (1,)) if names.layer_scale else None,
        )

    def _attention(self, layer: StoredLayer) -> AttentionPart:
        family, shape, size = self.model.shape.family, layer.shape, layer.shape.head_size
        heads, kv_heads = split_heads(shape.heads, shape.kv_heads, len(self.cards))[self.rank]
        q_rows, kv_rows = (range(h.start * size, h.stop * size) for h in (heads, kv_heads))
        qkv = [layer.qkv[0].cut_rows(q_rows), *(kv.cut_rows(kv_rows) for kv in layer.qkv[1:])]
        spec = AttentionSpec(
            dtype=self.settings.dtype,
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_size=size,
            page_size=self.settings.page_size,
            scale=shape.scale,
            window=shape.window if shape.window in self.settings.windows else None,
            soft_cap=shape.soft_cap,
            cache_type=self.settings.cache_type,
        )
        rotary = None
        if shape.rope:
            rotary = RotarySpec(
                dtype=self.settings.dtype,
                head_size=size,
                rotary_size=2 * len(shape.rope.frequencies),
                interleaved=family.interleaved_rotary,
            )
        return AttentionPart(
            heads=heads,
            kv_heads=kv_heads,
            qkv=tuple(self._linear(group, [len(m.rows) for m in group]) for group in _fused(qkv)),
            q_norm=self._optional_norm(family.names.q_norm, shape, size),
            k_norm=self._optional_norm(family.names.k_norm, shape, size),
            v_norm=self._norm(None, shape, size) if family.value_norm else None,
            rope=shape.rope,
            rotary=self._choose("rotary", rotary) if rotary else None,
            choice=self._choose("attention", spec),
            pool=self.settings.windows.index(spec.window),
            output=self._linear([layer.output.cut_columns(q_rows)], [layer.output.shape[0]]),
        )

    def _mlp(self, layer: StoredLayer) -> MlpPart | None:
        *gate_up, down = layer.mlp
        hidden, activation = down.shape[0], layer.shape.activation

        def widening(group: list[Matrix]) -> Question:
            return "linear", lambda width: self._linear_spec(group, [width] * len(group))

        questions = [widening(group) for group in _fused(gate_up)]
        questions.append(("linear", lambda width: self._linear_spec([down], [hidden], width)))
        parts, width = self._split(layer.shape.mlp_width, _group(down), questions)
        if not (part := parts[self.rank]):
            return None
        groups = _fused([matrix.cut_rows(part) for matrix in gate_up])
        gating = GatedActivationSpec(dtype=self.settings.dtype, width=width, activation=activation)
        return MlpPart(
            gate_up=tuple(self._linear(group, [width] * len(group)) for group in groups),
            activation=activation,
            gating=self._choose("gated_activation", gating) if gate_up[1:] else None,
            down=self._linear([down.cut_columns(part)], [hidden], width),
        )

    def _experts(self, layer: StoredLayer, index: int) -> ExpertsPart | None:
        names, shape = self.model.shape.family.names.experts, layer.shape.experts
        assert shape and layer.router
        gate, up, down = layer.experts
        if gate.encoding != up.encoding:
            text = f"Layer {index}'s experts have {gate.encoding} gates and {up.encoding} ups."
            raise Unplannable(Problem(f"{text} Use a checkpoint that quantizes them alike."))
        roundings = {matrix.input_rounding for matrix in layer.experts}
        whole = MoESpec(
            dtype=self.settings.dtype,
            input_rounding=gate.input_rounding if len(roundings) == 1 else None,
            experts=shape.count,
            top_k=shape.top_k,
            hidden_size=down.shape[0],
            width=shape.width,
            activation=layer.shape.activation,
            gate_up_encoding=gate.encoding,
            down_encoding=down.encoding,
        )
        question: Question = "moe", lambda width: replace(whole, width=width)
        parts, width = self._split(shape.width, _group(down), [question])
        if not (part := parts[self.rank]):
            return None
        router_norm = None
        if names.router_scale:
            scale = Floats(names.router_scale, (whole.hidden_size,))
            plain = self._norm(None, layer.shape)
            router_norm = replace(plain, weight=scale, factor=whole.hidden_size**-0.5)
        return ExpertsPart(
            router_norm=router_norm,
            router=self._linear([layer.router], [shape.count]),
            renormalize=shape.renormalize,
            expert_scale=Floats(names.expert_scale, (shape.count,)) if names.expert_scale else None,
            norm=self._optional_norm(names.norm, layer.shape),
            choice=self._choose("moe", replace(whole, width=width)),
            gate=gate.cut_rows(part),
            up=up.cut_rows(part),
            down=down.cut_columns(part),
        )

    def _split(
        self, total: int, group: int, questions: Sequence[Question]
    ) -> tuple[list[range], int]:
        """Every rank's part, in units that suit format and kernels, and this one's padded width."""
        share = min(total, round_up(-(-total // len(self.cards)), group))
        multiple = math.lcm(
            *(
                self.chooser.alignment(interface, spec_at, share, card)
                for interface, spec_at in questions
                for card in set(self.cards)
            )
        )
        parts = split(total, len(self.cards), math.lcm(group, multiple))
        return parts, round_up(len(parts[self.rank]), multiple)

    def _linear_spec(
        self, matrices: Sequence[Matrix], heights: Sequence[int], inputs: int | None = None
    ) -> LinearSpec:
        return LinearSpec(
            dtype=self.settings.dtype,
            input_rounding=matrices[0].input_rounding,
            inputs=inputs or len(matrices[0].columns),
            outputs=sum(heights),
            encoding=matrices[0].encoding,
            bias=matrices[0].bias,
        )

    def _linear(
        self,
        matrices: Sequence[Matrix],
        heights: Sequence[int],
        inputs: int | None = None,
        tokens: int | None = None,
    ) -> LinearPart:
        choice = self._choose("linear", self._linear_spec(matrices, heights, inputs), tokens)
        return LinearPart(choice=choice, matrices=tuple(matrices), heights=tuple(heights))

    def _norm(
        self, name: str | None, layer: LayerShape, width: int | None = None, *, adds: bool = False
    ) -> NormPart:
        """One that `adds` takes a layer's term into the residual. With no name it has no weight."""
        shape = self.model.shape
        spec = NormSpec(
            dtype=self.settings.dtype,
            width=width or shape.hidden_size,
            eps=layer.norm_eps,
            centered=shape.family.norm == "layer",
            input_scale=shape.residual_scale if adds else 1.0,
        )
        return NormPart(
            choice=self._choose("norm", spec),
            weight=Floats(f"{name}.weight", (spec.width,)) if name else None,
            bias=Floats(f"{name}.bias", (spec.width,)) if name and spec.centered else None,
            offset=1.0 if name and shape.family.norm == "rms_plus_one" else 0.0,
        )

    def _optional_norm(
        self, name: str | None, layer: LayerShape, width: int | None = None
    ) -> NormPart | None:
        return self._norm(name, layer, width) if name else None

    def _choose(self, interface: str, spec: SpecT, tokens: int | None = None) -> Choice[SpecT]:
        tokens = tokens or self.settings.step_tokens
        return self.chooser.choose(interface, spec, self.cards[self.rank], tokens)


def _fused(matrices: Sequence[Matrix]) -> list[list[Matrix]]:
    """Groups neighbours that can run as one. Act-order matrices each have a column order."""
    groups: list[list[Matrix]] = []
    for matrix in matrices:
        last = groups[-1][-1] if groups and not matrix.encoding.indexed_groups else None
        if last and (last.encoding, last.input_rounding) == (
            matrix.encoding,
            matrix.input_rounding,
        ):
            groups[-1].append(matrix)
        else:
            groups.append([matrix])
    return groups


def _group(matrix: Matrix) -> int:
    """The columns that must stay together for a slice to keep the matrix's encoding."""
    return 1 if matrix.encoding.indexed_groups else matrix.encoding.group_size or 1
