"""LoRA's names, where vLLM has them."""
