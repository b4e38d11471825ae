"""The engine's settings: `serve`'s flags and `LLM`'s keyword arguments. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What the user asked for. None leaves the choice to the Plan."""

    model: str
    tokenizer: str | None = None
    revision: str | None = None
    download_dir: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    generation_config: str = "auto"
    chat_template: str | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    max_model_len: int | None = None
    quantization: str | None = None
    load_in_low_bit: Literal["fp8", "fp8_e4m3", "fp8_e5m2", "sym_int8", "sym_int4"] | None = None
    seed: int | None = None

    kv_cache_dtype: Literal[
        "auto", "fp8", "fp8_e4m3", "fp8_e5m2", "int8_per_token_head", "int4_per_token_head"
    ] = "auto"
    block_size: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_logprobs: int = 20

    device: str = "auto"
    hardware: str | None = None
    emulate: bool = False
    enforce_eager: bool = False
    attention_backend: str | None = None
    linear_backend: str | None = None
    moe_backend: str | None = None
    ops_backend: str | None = None
    communicator_backend: str | None = None
    exclude_backends: tuple[str, ...] = ()

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    distributed_executor_backend: Literal["mp", "ray"] = "mp"
    step_timeout: float = 300.0
    rehearsal_timeout: float = 120.0
    compile_timeout: float = 1200.0
