"""How transformers' modules correspond to a GGUF's tensors, in name and in row order."""

import re

from app.formats.tensors import Floats

EMBEDDING = "token_embd"
HEAD = "output"
# From a checkpoint's model_type to llama.cpp's architecture.
ARCHITECTURES = {"qwen2": "qwen2", "llama": "llama", "mistral": "llama"}

_TOP_MODULES = {"model.embed_tokens": EMBEDDING, "model.norm": "output_norm", "lm_head": HEAD}
_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")


def gguf_module(module: str) -> str | None:
    """Turn `model.layers.3.mlp.up_proj` into `blk.3.ffn_up`. An unknown module gives None."""
    if (match := _LAYER.fullmatch(module)) and match[2] in _LAYER_MODULES:
        return f"blk.{match[1]}.{_LAYER_MODULES[match[2]]}"
    return _TOP_MODULES.get(module)


def has_interleaved_rows(architecture: str, module: str) -> bool:
    """Say whether the GGUF orders this module's rows otherwise than transformers does."""
    return architecture == "llama" and module.endswith((".attn_q", ".attn_k"))


def interleave_rows(values: Floats, head_size: int) -> Floats:
    """Reorder each head's rows for llama.cpp's `llama` architecture.

    Rotary embedding turns pairs of values. transformers pairs row i of a head with the row half a
    head further on; llama.cpp pairs neighbours.
    """
    halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)
