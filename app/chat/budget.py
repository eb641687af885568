"""Fitting a conversation into the context."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from app.chat.turns import Turn
from app.errors import UserError

_USUAL_REPLY = 1024


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: tuple[int, ...]


def fit_to_context(
    turns: Sequence[Turn],
    context: int,
    max_tokens: int | None,
    build: Callable[[Sequence[Turn]], Prompt],
) -> tuple[Prompt, int]:
    """Return the prompt, and how many of the oldest turns had to be left out of it.

    The system prompt and the last message always stay, and what stays begins with a user's turn.
    """
    system = [turn for turn in turns[:1] if turn.role == "system"]
    dialogue = turns[len(system) :]
    room = context - min(max_tokens or min(_USUAL_REPLY, context // 4), context // 2)

    @functools.cache
    def without(count: int) -> Prompt:
        return build([*system, *dialogue[count:]])

    cuts = [0, *(i for i, turn in enumerate(dialogue) if i and turn.role == "user")]
    cut = 0
    if len(without(0).ids) > room:
        first = bisect.bisect_left(cuts, True, key=lambda count: len(without(count).ids) <= room)
        cut = cuts[min(first, len(cuts) - 1)]
    if (needed := len(without(cut).ids)) >= context:
        raise UserError(
            f"The message is too long: the prompt needs {needed:,} tokens, and the context holds "
            f"{context:,}. Shorten it, or raise the context size."
        )
    return without(cut), cut
