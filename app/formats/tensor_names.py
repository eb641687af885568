"""How transformers' modules correspond to a GGUF's tensors, in name and in row order."""

import re

import numpy as np

EMBEDDING = "token_embd"
HEAD = "output"
TABLES = (EMBEDDING, HEAD)
# From a checkpoint's model_type to llama.cpp's architecture.
ARCHITECTURES = {
    "qwen2": "qwen2",
    "qwen2_vl": "qwen2vl",
    "qwen2_5_vl": "qwen2vl",
    "qwen3": "qwen3",
    "llama": "llama",
    "mistral": "llama",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
}
FAMILIES = "qwen2, Qwen2-VL, qwen3, llama, Mistral, Gemma and Phi-3"

_TOP_MODULES = {"model.embed_tokens": EMBEDDING, "model.norm": "output_norm", "lm_head": HEAD}
_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_gate_up",
    "mlp.down_proj": "ffn_down",
}
_LAYER = re.compile(r"model\.layers\.(\d{1,6})\.(.+)")
_FOUR_NORMS = ("gemma2", "gemma3")


def gguf_module(module: str) -> str | None:
    """Turn `model.layers.3.mlp.up_proj` into `blk.3.ffn_up`. An unknown module gives None.

    The name is the same for every architecture, and `in_architecture` gives the tensor's own.
    """
    if (match := _LAYER.fullmatch(module)) and match[2] in _LAYER_MODULES:
        return f"blk.{match[1]}.{_LAYER_MODULES[match[2]]}"
    return _TOP_MODULES.get(module)


def in_architecture(architecture: str, module: str) -> str:
    if architecture not in _FOUR_NORMS:
        module = module.replace("post_attention_norm", "ffn_norm")
    return module.replace("ffn_gate_up", "ffn_up")


def is_loaded(architecture: str, name: str) -> bool:
    """Say whether llama.cpp has a place for a tensor that only some models have."""
    module, _, part = name.rpartition(".")
    if part == "weight":
        return module != HEAD or architecture not in ("gemma", "gemma2")
    if module == HEAD:
        return architecture in ("qwen2", "qwen2vl")
    if module.endswith(("attn_q", "attn_k", "attn_v", "attn_qkv")):
        return True
    return architecture == "llama" and module.startswith("blk.") and not module.endswith("_norm")


def norm_offset(architecture: str, module: str) -> float:
    """Gemma multiplies by one plus a norm's weight, and its GGUFs store that sum."""
    return float(architecture.startswith("gemma") and module.endswith("_norm"))


def has_interleaved_rows(architecture: str, module: str) -> bool:
    """Say whether the GGUF orders this module's rows otherwise than transformers does."""
    return architecture == "llama" and module.endswith((".attn_q", ".attn_k"))


def interleave_rows(values: np.ndarray, head_size: int) -> np.ndarray:
    """Reorder each head's rows for llama.cpp's `llama` architecture.

    Rotary embedding turns pairs of values. transformers pairs row i of a head with the row half a
    head further on; llama.cpp pairs neighbours.
    """
    halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)
