"""Qwen2's forward pass in plain numpy, on a GGUF's dequantized weights.

It shares no code with the app: the file is read by the gguf package, and adapters are merged by
PEFT's formula. test_quantized_base.py checks it against PEFT's own answers before relying on it.
"""

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.models import load_json


class NumpyQwen2:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.weights = {
            t.name: gguf.dequantize(t.data, t.tensor_type).astype(np.float32)
            for t in reader.tensors
        }
        self._field = lambda key: reader.fields[f"qwen2.{key}"].contents()

    def merge(self, adapter):
        config = load_json(adapter / "adapter_config.json")
        scale = config["lora_alpha"] / (config["r"] ** (0.5 if config.get("use_rslora") else 1))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, self._field("block_count"))
        tensors = load_file(adapter / "adapter_model.safetensors")
        for name, a in tensors.items():
            if name.endswith(".lora_A.weight"):
                module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
                b = tensors[name.replace("lora_A", "lora_B")]
                update = b.astype(np.float32) @ a.astype(np.float32)
                self.weights[f"{names.get_name(module)}.weight"] += np.float32(scale) * update
        return self

    def _linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def _norm(self, x, name):
        epsilon = self._field("attention.layer_norm_rms_epsilon")
        return (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * self.weights[f"{name}.weight"]
        )

    def _rotate(self, x):
        half = x.shape[-1] // 2
        speeds = self._field("rope.freq_base") ** (-np.arange(half) / half)
        angles = (np.arange(x.shape[1])[:, None] * speeds).astype(np.float32)
        low, high, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def _attention(self, x, layer):
        heads = self._field("attention.head_count")
        size = x.shape[-1] // heads
        q, k, v = (
            self._linear(x, f"{layer}.attn_{part}").reshape(len(x), -1, size).swapaxes(0, 1)
            for part in "qkv"
        )
        k, v = (np.repeat(part, heads // len(part), 0) for part in (self._rotate(k), v))
        scores = self._rotate(q) @ k.swapaxes(1, 2) / size**0.5
        scores = np.where(np.tri(len(x), dtype=bool), scores, -np.inf)
        mixed = np.exp(_log_softmax(scores)) @ v
        return self._linear(mixed.swapaxes(0, 1).reshape(len(x), -1), f"{layer}.attn_output")

    def logprobs(self, ids):
        """Return the log-probabilities of the next token, after each position."""
        x = self.weights["token_embd.weight"][list(ids)]
        for layer in (f"blk.{i}" for i in range(self._field("block_count"))):
            x = x + self._attention(self._norm(x, f"{layer}.attn_norm"), layer)
            h = self._norm(x, f"{layer}.ffn_norm")
            gate = self._linear(h, f"{layer}.ffn_gate")
            inner = gate * (0.5 + 0.5 * np.tanh(gate / 2)) * self._linear(h, f"{layer}.ffn_up")
            x = x + self._linear(inner, f"{layer}.ffn_down")
        head = "output" if "output.weight" in self.weights else "token_embd"
        return _log_softmax(self._linear(self._norm(x, "output_norm"), head))


def _log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))
