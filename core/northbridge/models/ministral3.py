"""Ministral 3, also inside Mistral 3: a Mistral whose queries grow with their position."""

from northbridge.modeling import Attention, Block, Builder, Config, Family, QueryGrowth, VisionTower
from northbridge.models.mistral import Mistral
from northbridge.models.vision.pixtral import PixtralTower

_BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"


class Ministral3(Family):
    name = "Ministral 3"
    model_types = ("ministral3", "mistral3")
    architectures = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
    text_model_types = ("ministral3",)
    defaults = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    ignored = Mistral.ignored
    prefixes = Mistral.prefixes

    def __init__(self, config: Config) -> None:
        # These two stand among the rotary's parameters, but are not the rotary's.
        spelling = "rope_scaling" if config["rope_scaling"] else "rope_parameters"
        stated = Config(config[spelling] or {})
        self.growth = None
        if stated.flag(_BETA):
            self.growth = QueryGrowth(stated.factor(_BETA, 0.0), stated.size(_ORIGINAL))
        rotary = {k: v for k, v in stated.items() if k not in (_BETA, "max_position_embeddings")}
        super().__init__(config.changed(**{spelling: rotary}))

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower:
        return PixtralTower(whole, processor, self.config)

    def attention(self, b: Builder, index: int) -> Block:
        config = self.config
        return Attention(
            b,
            self.hidden_size,
            config.heads(),
            rope=config.rope(index),
            window=config.window(index),
            query_growth=self.growth,
        )
