"""Reading a PEFT adapter's tensors."""

import re
from collections import defaultdict
from pathlib import Path

from app.adapters.lora import Lora, checked_pair, refusal
from app.adapters.peft_config import PeftConfig, read_peft_config
from app.errors import UserError
from app.files import read_json
from app.formats.safetensors_file import read_safetensors
from app.formats.tensor_names import EMBEDDING, HEAD, gguf_module
from app.formats.tensors import FLOAT_TYPES, StoredTensor
from app.formats.torch_file import read_torch
from app.wording import some_of

_NAME = re.compile(
    r"base_model\.model\.(?P<module>.+?)\."
    r"(?:lora_(?P<half>[AB])\.weight|lora_embedding_(?P<table>[AB])|(?:base_layer\.)?weight)"
)


def read_peft(config_file: Path, weights_file: Path) -> Lora:
    config = read_peft_config(read_json(config_file))
    read = read_torch if weights_file.suffix == ".bin" else read_safetensors
    halves: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    saved, strangers = {}, []
    for name, tensor in read(weights_file).items():
        match = _NAME.fullmatch(name)
        module = gguf_module(match["module"]) if match else None
        half = match and (match["half"] or match["table"])
        if half and module and not module.endswith("_norm"):
            halves[module][half] = tensor
        elif module in (EMBEDDING, HEAD) and len(tensor.shape) == 2 and tensor.dtype in FLOAT_TYPES:
            saved[f"{module}.weight"] = tensor
        else:
            strangers.append(name.removeprefix("base_model.model."))
    if strangers:
        trained_on = f" (it was trained on {config.base})" if config.base else ""
        raise refusal(
            [
                "it has tensors that are not plain LoRA pairs of a qwen2, llama or Mistral model, "
                f"such as {some_of(strangers, 2)}{trained_on}"
            ]
        )
    return _lora(config, halves, saved)


def _lora(
    config: PeftConfig, halves: dict[str, dict[str, StoredTensor]], saved: dict[str, StoredTensor]
) -> Lora:
    pairs = {m: checked_pair(m, h.get("A"), h.get("B"), config.scale) for m, h in halves.items()}
    if config.ties_weights and pairs.keys() & {EMBEDDING, HEAD}:
        raise refusal(["it shares one LoRA between the embedding and head (ensure_weight_tying)"])
    if ranks := {pair.rank for pair in pairs.values()} - {config.rank}:
        raise UserError(
            f"adapter_config.json says rank {config.rank}, and the weights have rank {min(ranks)}. "
            "The two files are from different runs: export the adapter again."
        )
    return Lora(pairs, config.base, saved)
