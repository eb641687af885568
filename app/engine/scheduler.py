"""The engine's loop: choose a batch of jobs, run one short step of it, record the result."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from app.engine import llama, runs
from app.engine.adapter_pool import AdapterPool
from app.engine.cells import lay_out
from app.engine.events import Ending, Event, Failed, Stopped, Usage, Working
from app.engine.jobs import Job, Load
from app.engine.pacing import Pacing
from app.engine.roster import Entry, Roster, Seat
from app.engine.slots import Slots
from app.engine.tokenizer import Tokenizer
from app.errors import UserError, explain

if TYPE_CHECKING:
    from app.engine.mtmd import Projector

_REPORT_EVERY_SECONDS = 0.3
# Where an image's cells attend to each other both ways, all of them must be in one batch.
_WHOLE_IMAGE_BATCH = 2048
# A voice whose adapters had to be read from the disk keeps its turn for this many times as long.
_WORK_PER_LOADING = 10
_FAULTS = (UserError, OSError, MemoryError)

Plan = list[tuple[Seat, llama.Part]]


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
        self._roster = Roster(self._slots, self.context.size, request.parallel)
        self._adapters = AdapterPool(model, self.context, request)
        self._pacing = Pacing(model.parameters, request.threads, on_gpu=request.gpu_layers > 0)
        self._changed = threading.Condition()
        self._entries: dict[int, Entry] = {}
        self._unsettled = False  # whether something has happened that may change who is seated
        self._batch: list[Seat] = []

    def _between_operations(self) -> bool:
        """Return whether to abort. llama.cpp asks this all through a step that reads a prompt."""
        if (now := time.perf_counter()) > self._report_at:
            self._report_at = now + _REPORT_EVERY_SECONDS
            self._report(now)
        return self._interrupted

    def submit(self, job_id: int, job: Job, emit: Callable[[Event], None]) -> None:
        with self._changed:
            self._entries[job_id] = Entry(job_id, job, emit)
            self._interrupted |= any(job.priority < seat.entry.job.priority for seat in self._batch)
            self._unsettled = True
            self._changed.notify()

    def cancel(self, job_id: int) -> None:
        with self._changed:
            if entry := self._entries.get(job_id):
                entry.cancelled = self._unsettled = True
                # Another job's half-read prompt is not thrown away for one token of this one's.
                reading = [seat.entry for seat in self._batch if seat.unread > 1]
                self._interrupted |= entry in reading or not reading

    def run_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._entries)
                unsettled, self._unsettled = self._unsettled, False
                self._interrupted = False
                self._batch = batch = [] if unsettled else self._roster.batch()
            if unsettled:
                self._settle()
            else:
                with self._failing(*(seat.entry for seat in batch)):
                    self._step(batch)

    @contextlib.contextmanager
    def _failing(self, *entries: Entry) -> Iterator[None]:
        """End these jobs, and no others, if the block fails."""
        try:
            yield
        except _FAULTS as error:
            for entry in entries:
                if entry.slot:
                    self._slots.clear(entry.slot)
                self._end(entry, Failed(explain(error) or "", _usage(entry)))

    def _end(self, entry: Entry, ending: Ending) -> None:
        with self._changed:
            if self._entries.pop(entry.id, None) is None:
                return
            self._unsettled = True
        self._roster.unseat(entry)
        if entry.run:
            entry.run.close(entry.emit)
        entry.emit(ending)

    def _end_if_complete(self, seat: Seat) -> None:
        if ending := seat.run.ending(len(seat.slot.tokens)):
            self._end(seat.entry, ending)

    def _present(self) -> list[Entry]:
        with self._changed:
            return list(self._entries.values())

    def _settle(self) -> None:
        """End the jobs that were cancelled, and seat all that there is room for."""
        for cancelled in (entry for entry in self._present() if entry.cancelled):
            self._end(cancelled, Stopped(_usage(cancelled)))
        while entry := self._roster.next_to_seat(self._present()):
            with self._failing(entry):
                run = entry.run = entry.run or self._begin(entry.job)
                if (seat := self._roster.seat(entry, run)) is None:
                    return
                if run.cached is None:
                    run.cached = len(seat.slot.tokens)
                    entry.emit(Working(0, len(run.tokens) - run.cached))
                self._end_if_complete(seat)

    def _begin(self, job: Job) -> runs.Run:
        if job.voice.model != self._model_file:
            raise UserError("Another model was loaded before this reply began. Send it again.")
        cells = lay_out(job.prompt, self._model.vocab.size, self._projector)
        return runs.begin(job, cells, self._model, self.context.size, self._tokenizer)

    def _step(self, batch: Sequence[Seat]) -> None:
        first = batch[0]
        self._roster.lengthen_turn(_WORK_PER_LOADING * self._adapters.apply(first.run.job.voice))
        if looking := next((s for s in batch if len(s.slot.tokens) in s.run.cells.tiles), None):
            with self._failing(looking.entry):
                self._look(looking)
        elif (
            not self._model.has_encoder
            or first.slot.tokens
            or self.context.encode(first.run.prompt) == "done"
        ):
            self._decode(self._plan(batch))

    def _look(self, seat: Seat) -> None:
        assert self._projector
        run, slot = seat.run, seat.slot
        start, self._report = len(slot.tokens), lambda now: None
        tile = run.cells.tiles[start]
        outcome = self._projector.read(tile, self.context, slot.number, run.cells.position(start))
        if outcome == "done":
            slot.tokens += [tile.mark] * tile.size
            _report_reading(seat, 0)
        else:
            self._slots.reconcile(slot, run.cells)
            self._recover([], outcome)

    def _recover(self, seats: Sequence[Seat], outcome: llama.Outcome) -> None:
        self._unsettled = True
        if outcome == "aborted":
            for seat in seats:
                self._slots.reconcile(seat.slot, seat.run.cells)
        elif not self._roster.make_room():
            raise UserError("The context is full. Raise the context size.")

    def _plan(self, batch: Sequence[Seat]) -> Plan:
        """Give each reply its next token, and the rest of the step to the oldest prompts."""
        writing = [seat for seat in batch if seat.unread == 1]
        reading = [seat for seat in batch if seat.unread > 1]
        keeps_waiting = len(reading) < len(self._roster.seats)
        tokens = len(writing) + (self._pacing.shared_size if keeps_waiting else self._pacing.size)
        tokens, outputs, plan = min(tokens, self.context.batch), self.context.outputs, []
        for seat in (*writing, *reading):
            run, start = seat.run, len(seat.slot.tokens)
            stop = min(len(run.tokens), start + tokens, run.next_output + outputs)
            if (stop := run.cells.text_until(start, stop)) > start:
                part = llama.Part(
                    seat.slot.number,
                    run.tokens[start:stop],
                    run.cells.position(start),
                    max(stop - run.next_output, 0),
                )
                plan.append((seat, part))
                tokens, outputs = tokens - len(part.tokens), outputs - part.outputs
        return sorted(plan, key=lambda planned: planned[1].slot)

    def _decode(self, plan: Plan) -> None:
        began, size = time.perf_counter(), sum(len(part.tokens) for _, part in plan)
        reading = [(seat, len(part.tokens)) for seat, part in plan if len(part.tokens) > 1]

        def estimate(now: float) -> None:
            share = (now - began) * self._pacing.tokens_per_second / size
            for seat, count in reading:
                _report_reading(seat, min(int(share * count), count - 1))

        self._report, self._report_at = estimate, began + _REPORT_EVERY_SECONDS
        if (outcome := self.context.process([part for _, part in plan])) != "done":
            self._recover([seat for seat, _ in plan], outcome)
            return
        if reading:
            self._pacing.record(size, time.perf_counter() - began)
            self._unsettled = True  # Another job may be waiting to share what has been read.
        row = 0
        for seat, part in plan:
            seat.slot.tokens += part.tokens
            row += len(part.tokens)
            if len(part.tokens) > 1:
                _report_reading(seat, 0)
            with self._failing(seat.entry):
                self._take(seat, range(row - part.outputs, row))

    def _take(self, seat: Seat, rows: range) -> None:
        for row in rows:
            logits = self.context.logits(row)
            if limit := seat.run.job.voice.token_limit:
                logits[limit:] = -math.inf
            seat.run.take(logits, seat.entry.emit)
        self._end_if_complete(seat)


def _report_reading(seat: Seat, more: int) -> None:
    read = len(seat.slot.tokens) + more
    cached = min(seat.run.cached or 0, read)
    seat.entry.emit(Working(read - cached, len(seat.run.tokens) - cached))


def _usage(entry: Entry) -> Usage:
    return entry.run.usage() if entry.run else Usage()
