"""The decoders of Qwen2.5-VL and Qwen3-VL. On text they are Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Callable

from torch import Tensor

from northbridge.modeling import (
    Builder,
    Config,
    DeepStackEmbedding,
    ExpertModules,
    Layer,
    Rope,
    Step,
    VisionTower,
    WithDeepStack,
)
from northbridge.models.qwen2 import Qwen2
from northbridge.models.qwen3 import Qwen3
from northbridge.models.qwen3_moe import Qwen3Moe
from northbridge.models.vision.qwen import decoder_rope
from northbridge.models.vision.qwen2_5 import Qwen25Tower
from northbridge.models.vision.qwen3 import Qwen3Tower

_PREFIXES = ("model.", "model.language_model.", "")


class Qwen25Vl(Qwen2):
    name = "Qwen2.5-VL"
    model_types = ("qwen2_5_vl", "qwen2_5_vl_text")
    architectures = ("Qwen2_5_VLForConditionalGeneration",)
    defaults = {
        **Qwen2.defaults,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_window_layers": 80,
    }
    prefixes = _PREFIXES

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower:
        return Qwen25Tower(whole, processor, self.hidden_size)

    def rope(self, index: int) -> Rope:
        return decoder_rope(self.config, index, self.tower)


class DeepStackDecoder(Qwen3):
    """What Qwen3-VL and its MoE have in common."""

    prefixes = _PREFIXES

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower:
        tower = Qwen3Tower(whole, processor, self.hidden_size)
        self.carried_size = tower.feature_size - self.hidden_size
        return tower

    def embedding(self, b: Builder) -> Callable[[Step], Tensor]:
        embedding = super().embedding(b)
        return DeepStackEmbedding(embedding, self.carried_size) if self.carried_size else embedding

    def layer(self, b: Builder, index: int) -> Layer:
        layer = super().layer(b, index)
        has_features = index < self.carried_size // self.hidden_size
        return WithDeepStack(layer, index) if has_features else layer

    def rope(self, index: int) -> Rope:
        return decoder_rope(self.config, index, self.tower)

    def window(self, index: int) -> None:
        return None


class Qwen3Vl(DeepStackDecoder):
    name = "Qwen3-VL"
    model_types = ("qwen3_vl", "qwen3_vl_text")
    architectures = ("Qwen3VLForConditionalGeneration",)
    defaults = {
        "num_key_value_heads": 32,
        "head_dim": 128,
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
        "attention_bias": False,
    }


class Qwen3VlMoe(DeepStackDecoder, Qwen3Moe):
    name = "Qwen3-VL-MoE"
    model_types = ("qwen3_vl_moe", "qwen3_vl_moe_text")
    architectures = ("Qwen3VLMoeForConditionalGeneration",)
    defaults = {
        "num_key_value_heads": 16,
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
        "attention_bias": False,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "decoder_sparse_step": 1,
        "mlp_only_layers": (),
    }
    ignored = ("norm_topk_prob",)
    expert_modules = ExpertModules(usually_stacked=True, stacked_transposed=True)

    def renormalizes(self) -> bool:
        return True
