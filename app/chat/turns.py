"""A conversation as a template sees it, and the reshapings that strict templates need."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from app.engine.jobs import Image


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    # They come before the text. An imported conversation's id is made from the repr of its turns.
    images: tuple[Image, ...] = field(default=(), repr=False)


def joined(turns: Sequence[Turn]) -> list[Turn]:
    """Make one turn of each run of turns with the same role."""
    return [
        Turn(role, "\n\n".join(turn.content for turn in run))
        for role, run in groupby(turns, lambda turn: turn.role)
    ]


def without_system(turns: Sequence[Turn]) -> list[Turn]:
    """Fold system text into the user's turn that follows it."""
    folded: list[Turn] = []
    for previous, turn in zip([None, *turns], turns, strict=False):
        if previous and previous.role == "system" and turn.role != "assistant":
            folded[-1] = Turn("user", f"{folded[-1].content}\n\n{turn.content}")
        else:
            folded.append(Turn("user", turn.content) if turn.role == "system" else turn)
    return folded


def without_oldest(turns: Sequence[Turn], count: int) -> list[Turn]:
    """Leave out the first turns after the system prompt."""
    system = [turn for turn in turns[:1] if turn.role == "system"]
    return [*system, *turns[len(system) + count :]]
