"""PEFT's adapter_config.json. Each field is used, known to be harmless, or named in a refusal."""

import math
from dataclasses import dataclass
from typing import Any

from app.adapters.lora import refusal
from app.errors import UserError

_USED = {"r", "lora_alpha", "use_rslora", "base_model_name_or_path"}
_CHECKED = {"peft_type", "task_type", "init_lora_weights"}
_BOOKKEEPING = {"auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config"}
_TRAINING_ONLY = {
    *("lora_dropout", "eva_config", "velora_config", "megatron_config", "megatron_core"),
    *("fan_in_fan_out", "merge_weights", "qalora_group_size"),
    # Each of these acts only through init_lora_weights, which is checked.
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The tensors in the file show what these did, and every tensor is accounted for.
_SHOWN_BY_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "ensure_weight_tying"),
}
_HARMLESS = _USED | _CHECKED | _BOOKKEEPING | _TRAINING_ONLY | _SHOWN_BY_TENSORS
_TRAINER_PREFIXES = ("unsloth_", "axolotl_")
_LEAVES_BASE_ALONE = (True, False, None, "gaussian", "eva", "orthogonal", "mica")
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "rank_pattern": "a rank for each module",
    "alpha_pattern": "an alpha for each module",
    "lora_bias": "LoRA biases",
    "trainable_token_indices": "retrained tokens",
    "alora_invocation_tokens": "aLoRA",
    "invocation_string": "aLoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "arrow_config": "Arrow routing",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on raw parameters",
}


@dataclass(frozen=True)
class PeftConfig:
    rank: int
    scale: float
    base: str
    ties_weights: bool


def read_peft_config(fields: dict[str, Any]) -> PeftConfig:
    if "lora_parameters" in fields or "fine_tune_type" in fields:
        raise refusal(["it is an MLX adapter, and Lorikeet reads PEFT and GGUF adapters"])
    if str(fields.get("peft_type")).upper() != "LORA":
        raise refusal([f"its peft_type is {fields.get('peft_type') or 'missing'}, not LORA"])
    if reasons := _objections(fields):
        raise refusal(reasons)
    rank, alpha = _number(fields, "r"), _number(fields, "lora_alpha")
    if alpha == 0:
        raise UserError(
            "The adapter's lora_alpha is 0, so it would change nothing. "
            "Put the value that it was trained with into adapter_config.json."
        )
    if rank < 1 or rank != int(rank):
        raise UserError(f"r in adapter_config.json is {rank}, which is no rank. Export it again.")
    return PeftConfig(
        rank=int(rank),
        scale=alpha / (math.sqrt(rank) if _flag(fields, "use_rslora") else rank),
        base=str(fields.get("base_model_name_or_path") or ""),
        ties_weights=bool(fields.get("ensure_weight_tying")),
    )


def _objections(fields: dict[str, Any]) -> list[str]:
    reasons = []
    if (task := fields.get("task_type")) not in (None, "CAUSAL_LM"):
        reasons.append(f"its task_type is {task}, so it was not trained to write text")
    if (start := fields.get("init_lora_weights")) not in _LEAVES_BASE_ALONE:
        reasons.append(f"it was trained on a base altered by {start} (init_lora_weights)")
    for key, value in fields.items():
        is_set = value not in (None, False, "", [], {})
        if is_set and key in _UNSUPPORTED:
            reasons.append(f"it uses {_UNSUPPORTED[key]} ({key})")
        elif is_set and key not in _HARMLESS and not key.startswith(_TRAINER_PREFIXES):
            reasons.append(f"its config has a field that Lorikeet does not know ({key})")
    return reasons


def _number(fields: dict[str, Any], key: str) -> float:
    value = fields.get(key)
    if not isinstance(value, int | float) or isinstance(value, bool) or not abs(value) < 1e30:
        raise UserError(
            f"{key} in adapter_config.json must be a number, not {value!r}. "
            "Put in the value that the adapter was trained with."
        )
    return value


def _flag(fields: dict[str, Any], key: str) -> bool:
    if (value := fields.get(key)) not in (None, True, False):
        raise UserError(f"{key} in adapter_config.json must be true or false, not {value!r}.")
    return bool(value)
