"""The cache's slots: which tokens each holds, and under which voice they were read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from app.engine import llama
from app.engine.cells import Cells
from app.engine.voice import Voice

# Some templates open a reply with a few tokens that they leave out once it is history.
_REPLY_OPENING = 4


@dataclass(eq=False)
class Slot:
    number: int
    voice: Voice | None = None
    tokens: list[int] = field(default_factory=list)
    claimed: int = 0  # the length of the last prompt, before its reply
    last_used: int = 0
    busy: bool = False  # a job is running in it


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differing, min(len(left), len(right)))


class Slots:
    """llama.cpp leaves the cache alone when adapters change, so the voice is tracked here."""

    def __init__(self, model: llama.Model, context: llama.Context) -> None:
        self._model = model
        self._context = context
        self._slots = [Slot(number) for number in range(context.slots)]
        self.count = context.slots
        self._clock = itertools.count(1)

    def claim(self, voice: Voice, tokens: Sequence[int], cells: Cells) -> Slot:
        """Return a slot that holds the longest start of `tokens` already read under `voice`.

        One of the slots must be idle.
        """
        reusable = {slot: self._reusable(slot, voice, tokens, cells) for slot in self._slots}
        slot = source = max(self._slots, key=lambda slot: (reusable[slot], not slot.busy))
        keep = reusable[source]
        # Going on or retrying discards no more than a reply. Anything else is another
        # conversation, which shares the start and leaves this one whole.
        goes_on = keep >= min(source.claimed - _REPLY_OPENING, len(source.tokens))
        if source.busy or keep == 0 or not goes_on:
            slot = min((s for s in self._slots if not s.busy), key=lambda slot: slot.last_used)
        if slot is not source:
            self.clear(slot)
            if keep:
                self._context.share(source.number, slot.number)
                slot.tokens = list(source.tokens)
        self._rewind(slot, keep, cells.position(keep))
        slot.voice, slot.claimed, slot.busy = voice, len(tokens), True
        return slot

    def release(self, slot: Slot) -> None:
        slot.busy, slot.last_used = False, next(self._clock) if slot.tokens else 0

    def _reusable(self, slot: Slot, voice: Voice, tokens: Sequence[int], cells: Cells) -> int:
        if slot.voice != voice or self._model.has_encoder:
            return 0
        common = common_length(slot.tokens, tokens)
        if common < len(slot.tokens) and not self._model.can_rewind:
            return 0
        # A sliding window lets old cells go, and the next token may need some that have gone.
        needed_from = max(cells.position(common) - self._model.sliding_window, 0)
        if self._model.can_rewind and self._context.held(slot.number).start > needed_from:
            return 0 if common < len(slot.tokens) else common
        return common

    def _rewind(self, slot: Slot, length: int, position: int) -> None:
        if length == 0:
            self.clear(slot)
        elif length < len(slot.tokens):
            if self._context.truncate(slot.number, position):
                del slot.tokens[length:]
            else:
                self.clear(slot)

    def reconcile(self, slot: Slot, cells: Cells) -> None:
        """After an interrupted step, make the record and the cache agree again."""
        position = cells.position(len(slot.tokens))
        # A recurrent state is changed in place, so half a step spoils it.
        sound = self._model.can_rewind and self._context.truncate(slot.number, position)
        # The cells of a tile may all be filed under its first position.
        after_tile = bool(slot.tokens) and slot.tokens[-1] < 0
        if not sound or not (after_tile or self._context.held(slot.number).stop == position):
            self.clear(slot)

    def clear_stalest(self) -> bool:
        """Empty an idle slot. Return False if there is none left to empty."""
        idle = [slot for slot in self._slots if slot.tokens and not slot.busy]
        if idle:
            self.clear(min(idle, key=lambda slot: slot.last_used))
        return bool(idle)

    def clear(self, slot: Slot) -> None:
        self._context.truncate(slot.number, -1)
        slot.tokens, slot.last_used = [], 0
