"""The built-in model families, registered as any plugin's are."""

from northbridge.backend import hookimpl
from northbridge.modeling import Family
from northbridge.models.cohere2 import Cohere2
from northbridge.models.deepseek_v3 import DeepseekV3
from northbridge.models.deepseek_v32 import DeepseekV32, GlmMoeDsa
from northbridge.models.encoders import ENCODERS
from northbridge.models.gemma2 import Gemma2
from northbridge.models.gemma3 import Gemma3
from northbridge.models.gemma4 import Gemma4, Gemma4Unified
from northbridge.models.glm4 import Glm4
from northbridge.models.glm4_moe import Glm4Moe
from northbridge.models.gpt2 import Gpt2
from northbridge.models.gpt_oss import GptOss
from northbridge.models.granite import Granite, GraniteMoe
from northbridge.models.granite_hybrid import GraniteHybrid
from northbridge.models.idefics3 import Idefics3
from northbridge.models.lfm2 import Lfm2
from northbridge.models.llama import Llama
from northbridge.models.llama4 import Llama4
from northbridge.models.minimax_m2 import MiniMaxM2
from northbridge.models.ministral3 import Ministral3
from northbridge.models.mistral import Mistral, Mixtral
from northbridge.models.muse_glimmer import MuseGlimmer
from northbridge.models.nemotron_h import NemotronH
from northbridge.models.olmo import Olmo2, Olmo3
from northbridge.models.phi3 import Phi3
from northbridge.models.qwen2 import Qwen2
from northbridge.models.qwen2_moe import Qwen2Moe
from northbridge.models.qwen3 import Qwen3
from northbridge.models.qwen3_5 import Qwen35, Qwen35Moe
from northbridge.models.qwen3_moe import Qwen3Moe
from northbridge.models.qwen3_next import Qwen3Next
from northbridge.models.qwen_vl import Qwen3Vl, Qwen3VlMoe, Qwen25Vl
from northbridge.models.seed_oss import SeedOss
from northbridge.models.smollm3 import SmolLm3
from northbridge.models.starcoder2 import Starcoder2

API_VERSION = 1


@hookimpl
def register_families() -> list[type[Family]]:
    return [
        Llama,
        Llama4,
        Mistral,
        Ministral3,
        Mixtral,
        Phi3,
        Glm4,
        Glm4Moe,
        GlmMoeDsa,
        DeepseekV3,
        DeepseekV32,
        Granite,
        GraniteMoe,
        GraniteHybrid,
        Qwen2,
        Qwen2Moe,
        Qwen3,
        Qwen3Moe,
        Qwen3Next,
        Qwen35,
        Qwen35Moe,
        Qwen25Vl,
        Qwen3Vl,
        Qwen3VlMoe,
        Gemma2,
        Gemma3,
        Gemma4,
        Gemma4Unified,
        MiniMaxM2,
        MuseGlimmer,
        NemotronH,
        Lfm2,
        Olmo2,
        Olmo3,
        SmolLm3,
        SeedOss,
        Cohere2,
        Starcoder2,
        GptOss,
        Gpt2,
        Idefics3,
        *ENCODERS,
    ]
