"""An adapter's weights in one form, whichever trainer wrote them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from app.errors import UserError
from app.formats.tensors import FLOAT_TYPES, StoredTensor


@dataclass(frozen=True)
class Pair:
    """Adds `scale · B · A` to a weight of `shape`. A is [rank, in] and B is [out, rank]."""

    a: StoredTensor
    b: StoredTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]


@dataclass(frozen=True)
class Lora:
    """Modules go by their GGUF names. The embedding counts as a [hidden, vocabulary] weight."""

    pairs: dict[str, Pair]
    base: str = ""
    saved: dict[str, StoredTensor] = field(default_factory=dict)  # whole weights, by tensor name
    architecture: str | None = None  # set when rows are already in that architecture's order


def refusal(reasons: Sequence[str]) -> UserError:
    """Give every reason at once, so that the user does not meet them one by one."""
    return UserError(
        f"This adapter cannot be applied exactly: {'; '.join(dict.fromkeys(reasons))}. "
        "Merge it into its base with its trainer, and add the result as a model."
    )


def checked_pair(name: str, a: StoredTensor | None, b: StoredTensor | None, scale: float) -> Pair:
    if a is None or b is None:
        raise UserError(f"The adapter has only half of the pair for {name}. Export it again.")
    well_shaped = len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1]
    if not well_shaped or 0 in (*a.shape, *b.shape):
        raise UserError(
            f"The adapter's matrices for {name}, {list(a.shape)} and {list(b.shape)}, do not "
            "multiply. Export it again."
        )
    if odd := {a.dtype, b.dtype} - set(FLOAT_TYPES):
        raise UserError(f"The adapter stores {name} as {odd.pop()}. Export it as f32, f16 or bf16.")
    return Pair(a, b, scale)


def check_values(lora: Lora) -> None:
    """Refuse weights that would do nothing, or that would garble every reply."""
    if not lora.pairs:
        raise UserError(
            "The adapter's weight file holds no LoRA weights. Export it again; with DeepSpeed or "
            "FSDP, gather the weights before saving."
        )
    acts = False
    for module, pair in lora.pairs.items():
        a, b = pair.a.rows(), pair.b.rows()
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise UserError(
                f"The adapter has NaN or infinite weights in {module}, so its training diverged. "
                "Use an earlier checkpoint."
            )
        acts = acts or bool((a.any(axis=1) & b.any(axis=0)).any())
    if not acts:
        raise UserError(
            "The adapter's weights are all zero, so it would change nothing. "
            "It was probably saved before training: export it again."
        )
