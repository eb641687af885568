"""Keeping a template's control tokens apart from the same characters in someone's text."""

import itertools
import re
from collections.abc import Iterable, Sequence

from app.adapters.facts import Dialect
from app.chat.reasoning import TAGS
from app.chat.turns import Turn
from app.engine.events import Vocabulary
from app.engine.jobs import Tokenize
from app.engine.tokenizer import any_of

_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].+[|｜]>")
_PRIVATE_USE = 0x100000


class Markers:
    """The tokens that only a template may write.

    Before rendering, each one in a message has its first character swapped for a private-use
    stand-in. The rendered prompt is split at those that remain, and the stand-ins are swapped back.
    Nothing is cut at a message's edges, so the ids are those of the whole text.
    """

    def __init__(self, vocabulary: Vocabulary, dialect: Dialect, sample: str) -> None:
        added = [token for token in dialect.added if token.id < vocabulary.size]
        think = {tag for pair in TAGS for tag in pair}
        # Some GGUFs leave the tokens that open a turn typed as ordinary added words.
        turn_marks = {
            text: token
            for text, token in vocabulary.user_defined.items()
            if _LOOKS_LIKE_CONTROL.fullmatch(text)
            or (text.startswith(("<", "[")) and text in sample and text not in think)
        }
        # A trainer may rename a control token, or put a new one in a spare row.
        self._guarded = vocabulary.control | turn_marks | {t.text: t.id for t in added if t.special}
        self._literal = frozenset(self._guarded.values())
        self.ids = {token.text: token.id for token in added} | self._guarded
        self._strips_left = {token.text for token in added if token.strips_left}
        self._strips_right = {token.text for token in added if token.strips_right}
        self._any_marker = any_of(self.ids)
        self._starts = re.compile(f"(?={any_of(self._guarded).pattern}).", re.DOTALL)

    def guard(self, turns: Sequence[Turn]) -> tuple[list[Turn], dict[int, str]]:
        """Return the turns with their markers disguised, and the table that undoes it."""
        used = set("".join(turn.content for turn in turns))
        spare: Iterable[str] = (c for c in map(chr, itertools.count(_PRIVATE_USE)) if c not in used)
        stand_ins = dict(
            zip(sorted({text[0] for text in self._guarded if text}), spare, strict=False)
        )
        guarded = [
            Turn(turn.role, self._starts.sub(lambda match: stand_ins[match[0]], turn.content))
            for turn in turns
        ]
        return guarded, {ord(stand_in): first for first, stand_in in stand_ins.items()}

    def split(self, prompt: str, undo: dict[int, str]) -> Tokenize:
        pieces = self._any_marker.split(prompt)
        for i in range(1, len(pieces), 2):
            if pieces[i] in self._strips_left:
                pieces[i - 1] = pieces[i - 1].rstrip()
            if pieces[i] in self._strips_right:
                pieces[i + 1] = pieces[i + 1].lstrip()
        parts = (self.ids[p] if i % 2 else p.translate(undo) for i, p in enumerate(pieces))
        return Tokenize(tuple(parts), self._literal)
