"""MLPs and experts. Each gives this rank's term of the output."""

import torch
from torch import Tensor
from torch.nn import functional

from northbridge.models.blueprint import ExpertsPart, MlpPart
from northbridge.models.loader import Loader


class Mlp:
    def __init__(self, part: MlpPart, loader: Loader) -> None:
        self.gate_up = [loader.linear(linear) for linear in part.gate_up]
        self.activation = part.activation
        self.gating = loader.kernel(part.gating).run if part.gating else None
        self.down = loader.linear(part.down)

    def __call__(self, x: Tensor) -> Tensor:
        wide = [linear(x) for linear in self.gate_up]
        if self.gating:
            return self.down(self.gating(*(wide if wide[1:] else wide[0].chunk(2, -1))))
        if self.activation == "silu":
            return self.down(functional.silu(wide[0]))
        approximate = "tanh" if self.activation == "gelu_tanh" else "none"
        return self.down(functional.gelu(wide[0], approximate=approximate))


class Experts:
    def __init__(self, part: ExpertsPart, loader: Loader) -> None:
        self.top_k = part.choice.spec.top_k
        self.renormalize = part.renormalize
        self.router_norm = loader.optional_norm(part.router_norm)
        self.router = loader.linear(part.router)
        self.expert_scale = None
        if part.expert_scale:
            self.expert_scale = loader.keep(loader.floats(part.expert_scale))
        self.norm = loader.optional_norm(part.norm)
        self.run = loader.experts(part).run

    def __call__(self, x: Tensor) -> Tensor:
        scores = self.router(self.router_norm(x) if self.router_norm else x)
        if self.renormalize:
            # The softmax of the best scores is their share of the whole softmax.
            best, ids = scores.topk(self.top_k, sorted=False)
            weights = best.softmax(-1, dtype=torch.float32)
        else:
            weights, ids = scores.softmax(-1, dtype=torch.float32).topk(self.top_k, sorted=False)
        if self.expert_scale is not None:
            weights = weights * self.expert_scale[ids]
        return self.run(self.norm(x) if self.norm else x, ids.int(), weights)
