"""The engine's loop: choose a job, run one short step of it, record the result."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from app.engine import llama, runs
from app.engine.adapter_pool import AdapterPool
from app.engine.cells import lay_out
from app.engine.events import Ending, Event, Failed, Stopped, Usage, Working
from app.engine.jobs import Job, Load
from app.engine.pacing import Pacing
from app.engine.slots import Slot, Slots
from app.engine.tokenizer import Tokenizer
from app.errors import UserError, explain

if TYPE_CHECKING:
    from app.engine.mtmd import Projector

_REPORT_EVERY_SECONDS = 0.3
# Where an image's cells attend to each other both ways, all of them must be in one batch.
_WHOLE_IMAGE_BATCH = 2048


@dataclass(eq=False)
class _Entry:
    id: int
    job: Job
    emit: Callable[[Event], None]
    run: runs.Run | None = None
    cancelled: bool = False


class Scheduler:
    """`submit` and `cancel` are for any thread. Only the thread in `run_forever` decodes."""

    def __init__(
        self, model: llama.Model, tokenizer: Tokenizer, request: Load, projector: "Projector | None"
    ) -> None:
        self._model = model
        self._projector = projector
        self._tokenizer = tokenizer
        self._model_file = request.model
        self._interrupted = False
        self._report: Callable[[float], None] = lambda now: None
        self._report_at = 0.0
        batch = _WHOLE_IMAGE_BATCH if projector and projector.looks_both_ways else llama.BATCH
        self.context = llama.Context(model, request, self._between_operations, batch)
        if projector:
            projector.should_abort = self._between_operations
        self._slots = Slots(model, self.context)
        self._adapters = AdapterPool(model, self.context, request.adapter_bytes)
        self._pacing = Pacing(model.parameters, request.threads, on_gpu=request.gpu_layers > 0)
        self._changed = threading.Condition()
        self._entries: dict[int, _Entry] = {}
        self._current: _Entry | None = None
        self._slot: Slot | None = None  # the current job's, until another job has a turn

    def _between_operations(self) -> bool:
        """Return whether to abort. llama.cpp asks this all through a step of several tokens."""
        if (now := time.perf_counter()) > self._report_at:
            self._report_at = now + _REPORT_EVERY_SECONDS
            self._report(now)
        return self._interrupted

    def submit(self, job_id: int, job: Job, emit: Callable[[Event], None]) -> None:
        with self._changed:
            self._entries[job_id] = _Entry(job_id, job, emit)
            if self._current and job.priority < self._current.job.priority:
                self._interrupted = True
            self._changed.notify()

    def cancel(self, job_id: int) -> None:
        with self._changed:
            if entry := self._entries.get(job_id):
                entry.cancelled = True
                self._interrupted |= entry is self._current

    def run_forever(self) -> None:
        while True:
            entry = self._choose()
            ending: Ending | None
            try:
                ending = Stopped(_usage(entry)) if entry.cancelled else self._step(entry)
            except (UserError, OSError, MemoryError) as error:
                if self._slot:
                    self._slots.clear(self._slot)
                ending = Failed(explain(error) or "", _usage(entry))
            if ending:
                self._end(entry, ending)

    def _choose(self) -> _Entry:
        with self._changed:
            self._changed.wait_for(lambda: self._entries)
            entry = min(
                self._entries.values(), key=lambda e: (not e.cancelled, e.job.priority, e.id)
            )
            if entry is not self._current:
                self._current, self._slot = entry, None
            self._interrupted = False
            return entry

    def _end(self, entry: _Entry, ending: Ending) -> None:
        with self._changed:
            del self._entries[entry.id]
            self._current = None
        if entry.run:
            entry.run.close(entry.emit)
        entry.emit(ending)

    def _step(self, entry: _Entry) -> Ending | None:
        if entry.job.voice.model != self._model_file:
            raise UserError("Another model was loaded before this reply began. Send it again.")
        if entry.run is None:
            cells = lay_out(entry.job.prompt, self._model.vocab.size, self._projector)
            entry.run = runs.begin(
                entry.job, cells, self._model, self.context.size, self._tokenizer
            )
        run = entry.run
        if self._slot is None:
            self._slot = self._take_slot(run, entry.emit)
        elif len(self._slot.tokens) in run.cells.tiles:
            self._look(run, self._slot, entry.emit)
        elif len(self._slot.tokens) < len(run.tokens):
            self._decode(run, self._slot, entry.emit)
        return run.ending(len(self._slot.tokens)) if self._slot else None

    def _take_slot(self, run: runs.Run, emit: Callable[[Event], None]) -> Slot | None:
        self._adapters.apply(run.job.voice)
        slot = self._slots.claim(run.job.voice, run.tokens[: run.next_output], run.cells)
        if run.cached is None:
            run.cached = len(slot.tokens)
            emit(Working(0, len(run.tokens) - run.cached))
        if self._model.has_encoder and self.context.encode(run.prompt) != "done":
            return None
        return slot

    def _look(self, run: runs.Run, slot: Slot, emit: Callable[[Event], None]) -> None:
        assert self._projector
        start, self._report = len(slot.tokens), lambda now: None
        tile, cached = run.cells.tiles[start], min(run.cached or 0, start)
        outcome = self._projector.read(tile, self.context, slot.number, run.cells.position(start))
        if outcome == "done":
            slot.tokens += [tile.mark] * tile.size
            emit(Working(len(slot.tokens) - cached, len(run.tokens) - cached))
        else:
            self._recover(run, slot, outcome)

    def _recover(self, run: runs.Run, slot: Slot, outcome: llama.Outcome) -> None:
        if outcome == "aborted" or len(slot.tokens) in run.cells.tiles:
            self._slots.reconcile(slot, run.cells)
        if outcome == "full" and not self._slots.make_room(slot):
            raise UserError("The context is full. Raise the context size.")

    def _decode(self, run: runs.Run, slot: Slot, emit: Callable[[Event], None]) -> None:
        start = len(slot.tokens)
        stop = min(len(run.tokens), start + self._pacing.size, run.next_output + llama.MAX_OUTPUTS)
        stop = run.cells.text_until(start, stop)
        chunk, outputs = run.tokens[start:stop], max(stop - run.next_output, 0)
        began, cached = time.perf_counter(), min(run.cached or 0, start)
        if len(chunk) > 1:

            def estimate(now: float) -> None:
                read = min((now - began) * self._pacing.tokens_per_second, len(chunk) - 1)
                emit(Working(start + int(read) - cached, len(run.tokens) - cached))

            self._report, self._report_at = estimate, began + _REPORT_EVERY_SECONDS
        outcome = self.context.decode(slot.number, chunk, run.cells.position(start), outputs)
        if outcome != "done":
            self._recover(run, slot, outcome)
        else:
            slot.tokens += chunk
            if len(chunk) > 1:
                self._pacing.record(len(chunk), time.perf_counter() - began)
                emit(Working(stop - cached, len(run.tokens) - cached))
            for index in range(len(chunk) - outputs, len(chunk)):
                logits = self.context.logits(index)
                if limit := run.job.voice.token_limit:
                    logits[limit:] = -math.inf
                run.take(logits, emit)


def _usage(entry: _Entry) -> Usage:
    return entry.run.usage() if entry.run else Usage()
