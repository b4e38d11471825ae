"""Idefics3 and SmolVLM: a Llama behind a vision tower."""

from northbridge.modeling import Config, Family, VisionTower
from northbridge.models.llama import Llama
from northbridge.models.vision.idefics3 import Idefics3Tower


class Idefics3(Family):
    name = "Idefics3"
    model_types = ("idefics3", "smolvlm")
    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    text_model_types = ("llama",)
    # Published configs leave out the sizes that equal those of transformers' Llama.
    defaults = {
        **Llama.defaults,
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    # The first is the tower's. The rest are left over from the code that trained these models.
    ignored = (
        "scale_factor",
        "is_llama_config",
        "neftune_noise_alpha",
        "pixel_shuffle_factor",
        "qk_layer_norms",
        "use_resampler",
        "use_reentrant_checkpointing",
    )
    prefixes = ("model.text_model.", "text_model.")

    def vision_tower(self, whole: Config, processor: Config) -> VisionTower:
        return Idefics3Tower(whole, processor, self.hidden_size)
