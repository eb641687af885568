"""Seeded random models, whose outputs from transformers and PEFT are in data/shapes.json."""

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from app.models import synthetic
from tests.support.models import edit_json

TOKENS = [int(t) for t in np.random.RandomState(7).randint(3, 512, 48)]
_LLAMA = {"model_type": "llama"}
_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED}
SHAPES = {
    "qwen2-biases": {},
    "qwen2.5-0.5b-width": {
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_attention_heads": 14,
    },
    "qwen2-1.5b-heads": {"hidden_size": 1536, "intermediate_size": 512, "num_attention_heads": 12},
    "qwen2-untied": {"tie_word_embeddings": False},
    "qwen2-yarn": {"max_position_embeddings": 256, "rope_scaling": {"type": "yarn", **_STRETCHED}},
    "llama-biases": _LLAMA | {"attention_bias": True},
    "llama-linear-rope": _LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3-rope": _LLAMA | {"rope_parameters": _LLAMA3},
    "mistral-wide-heads": {"model_type": "mistral", "head_dim": 32, "tie_word_embeddings": False},
}


def write_shape(name, folder):
    """Write the checkpoint, and a bf16 adapter on every module that it can have one on."""
    config = synthetic.TINY | SHAPES[name]
    if "rope_parameters" in config or "rope_theta" in config.get("rope_scaling", {}):
        config["rope_theta"] = _STRETCHED["rope_theta"]
    shapes = synthetic.linear_shapes(config)
    if not config["tie_word_embeddings"]:
        table = (config["vocab_size"], config["hidden_size"])
        shapes |= {"lm_head": table, "model.embed_tokens": table[::-1]}
    rank = 64 if "0.5b" in name else 5
    adapter = synthetic.write_adapter(folder / "lora", shapes, rank, dtype=ml_dtypes.bfloat16)
    tensors = {
        key.replace("embed_tokens.lora_", "embed_tokens.lora_embedding_").removesuffix(
            ".weight" if "embed_tokens" in key else ""
        ): value.copy()
        for key, value in load_file(adapter / "adapter_model.safetensors").items()
    }
    save_file(tensors, adapter / "adapter_model.safetensors", {"format": "pt"})
    edit_json(adapter / "adapter_config.json", use_rslora="wide" in name)
    return synthetic.write_checkpoint(folder / "base", config), adapter
