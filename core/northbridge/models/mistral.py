"""Mistral, a Llama with a sliding window, and Mixtral, which has experts for its MLP."""

from northbridge.modeling import (
    Block,
    Builder,
    Config,
    ExpertModules,
    Family,
    Moe,
    Router,
    VisionTower,
)
from northbridge.models.vision.pixtral import PixtralTower

NUMBERED_EXPERTS = ExpertModules(gate="experts.{}.w1", up="experts.{}.w3", down="experts.{}.w2")


class Mistral(Family):
    name = "Mistral"
    model_types = ("mistral", "mistral3")
    architectures = ("MistralForCausalLM", "Mistral3ForConditionalGeneration")
    text_model_types = ("mistral",)
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
    # Mistral 3's tower reads these.
    ignored = (
        "multimodal_projector_bias",
        "projector_hidden_act",
        "spatial_merge_size",
        "vision_feature_layer",
    )
    prefixes = ("model.", "language_model.model.", "model.language_model.", "")

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower:
        return PixtralTower(whole, processor, self.config)


class Mixtral(Family):
    name = "Mixtral"
    model_types = ("mixtral",)
    architectures = ("MixtralForCausalLM",)
    aliases = {"num_local_experts": "num_experts"}
    defaults = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }
    mlp_name = "block_sparse_moe"

    def mlp(self, b: Builder, index: int) -> Block:
        config, hidden = self.config, self.hidden_size
        router = Router(b, "gate", hidden, *config.experts())
        width = config.size("intermediate_size")
        return Moe(b, hidden, width, config.activation(), router, modules=NUMBERED_EXPERTS)
