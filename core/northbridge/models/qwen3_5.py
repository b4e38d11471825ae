"""Qwen3.5 and its successors: Qwen3-Next's layers, with plainly stored projections."""

from northbridge.modeling import Block, Builder, Config, VisionTower
from northbridge.models.qwen2_moe import moe_with_shared_expert
from northbridge.models.qwen3_next import QwenHybrid
from northbridge.models.vision.qwen3 import Qwen35Tower


class Qwen35(QwenHybrid):
    name = "Qwen3.5"
    model_types = ("qwen3_5", "qwen3_5_text")
    architectures = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    defaults = {**QwenHybrid.defaults, "num_key_value_heads": 4}
    prefixes = ("model.", "model.language_model.", "")

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower:
        return Qwen35Tower(whole, processor, self.hidden_size)


class Qwen35Moe(Qwen35):
    name = "Qwen3.5-MoE"
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    architectures = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    defaults = {
        **QwenHybrid.defaults,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def mlp(self, b: Builder, index: int) -> Block:
        return moe_with_shared_expert(b, self.config, renormalize=True, usually_stacked=True)
