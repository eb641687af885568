"""A job in progress: the tokens that it needs read, and what it does with their logits."""

import secrets
import time
from collections.abc import Callable

import numpy as np

from app.engine import llama
from app.engine.cells import Cells, check_tokens
from app.engine.events import Candidate, Event, Finished, Logprobs, Reason, Text, Usage
from app.engine.jobs import Generate, Job, Score
from app.engine.logits import likeliest, log_softmax, ranked
from app.engine.text_stream import TextStream
from app.engine.tokenizer import Tokenizer
from app.errors import UserError
from app.formats.tensors import Floats
from app.formats.tokenizer_files import REASONING_TAGS

_SEND_EVERY_SECONDS = 0.04
_RANDOM_SEED = 0xFFFFFFFF  # llama.cpp takes this one value to mean "any"


class Run:
    """As it stands, this reads the prompt and no more, which is all that ReadAhead asks."""

    def __init__(self, job: Job, cells: Cells, model: llama.Model, context_size: int) -> None:
        self.job = job
        self.cells, self.prompt = cells, cells.marks
        # An encoder takes the prompt apart from the sequence that is decoded.
        self.tokens = [model.decoder_start()] if model.has_encoder else list(self.prompt)
        self.next_output = len(self.tokens)  # the first position whose logits are still wanted
        self.cached: int | None = None
        self._model = model
        self._context_size = context_size
        self._started = time.perf_counter()
        self._check_room(len(self.prompt))

    def _check_room(self, needed: int) -> None:
        if needed > self._context_size:
            raise UserError(
                f"The prompt needs {needed:,} tokens, and the context holds "
                f"{self._context_size:,}. Shorten it, or raise the context size."
            )

    def take(self, logits: Floats, emit: Callable[[Event], None]) -> None:
        """Use the logits of the position `next_output`."""
        self.next_output += 1

    def ending(self, read: int) -> Finished | None:
        """Return the job's ending if it is complete, now that `read` tokens are in the cache."""
        return Finished(None, self.usage()) if read == len(self.tokens) else None

    def usage(self) -> Usage:
        return Usage(len(self.prompt), self.cached or 0, 0, time.perf_counter() - self._started)

    def close(self, emit: Callable[[Event], None]) -> None:
        """Give out what is held back, and free what is held."""


class ScoreRun(Run):
    def __init__(self, job: Score, cells: Cells, model: llama.Model, context_size: int) -> None:
        super().__init__(job, cells, model, context_size)
        if not job.tokens:
            raise UserError("There are no tokens to score.")
        check_tokens(job.tokens, model.vocab.size)
        self._targets = job.tokens
        self._scores: list[float] = []
        self.next_output -= 1
        self.tokens += job.tokens[:-1]
        self._check_room(len(self.tokens))

    def take(self, logits: Floats, emit: Callable[[Event], None]) -> None:
        super().take(logits, emit)
        self._scores.append(float(log_softmax(logits)[self._targets[len(self._scores)]]))

    def ending(self, read: int) -> Finished | None:
        complete = len(self._scores) == len(self._targets)
        return Finished(tuple(self._scores), self.usage()) if complete else None


class GenerateRun(Run):
    def __init__(
        self,
        job: Generate,
        cells: Cells,
        model: llama.Model,
        context_size: int,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(job, cells, model, context_size)
        self.next_output -= 1
        self._job = job
        self._tokenizer = tokenizer
        self._stream = TextStream(job.stop)
        self._reason: Reason | None = None
        self._written = 0
        self._unsent, self._sent_to = "", len(self.tokens)
        self._first_at = self._last_at = self._sent_at = 0.0

        window = min(context_size if job.repeat_last_n < 0 else job.repeat_last_n, context_size)
        window = 0 if job.repeat_penalty == 1 else window
        seed = secrets.randbelow(_RANDOM_SEED) if job.seed is None else job.seed % _RANDOM_SEED
        self._chain = llama.SamplerChain(job, model.vocab.size, window, seed)
        for token in [t for t in self.prompt if t >= 0][-window:] if window else ():
            self._chain.accept(token)
        # A penalty pushes at most `window` tokens down, so the winners come from this many.
        kept = 1 if job.temperature <= 0 else job.top_k
        self._contenders = kept + window if kept and job.repeat_penalty >= 1 else model.vocab.size

    def take(self, logits: Floats, emit: Callable[[Event], None]) -> None:
        super().take(logits, emit)
        logprobs = None if self._job.top_logprobs is None else log_softmax(logits)
        token = self._sample(logits)
        self._written += 1
        self._last_at = time.perf_counter()
        self._first_at = self._first_at or self._last_at
        self.tokens.append(token)
        ended = self._is_end(token)
        text = "" if ended else self._stream.feed(self._shown(token))
        self._unsent += text
        # Waking the parent for each token would take a core from llama.cpp each time.
        if logprobs is not None or self._last_at - self._sent_at >= _SEND_EVERY_SECONDS:
            self._send(emit, None if logprobs is None else self._report(token, logprobs))
        if ended:
            self._reason = "end"
        elif self._stream.stopped:
            self._reason = "stop_string"
        elif self._written == self._job.max_tokens:
            self._reason = "token_limit"
        elif len(self.tokens) >= self._context_size:
            self._reason = "context_full"

    def _send(self, emit: Callable[[Event], None], logprobs: Logprobs | None) -> None:
        emit(Text(self._unsent, logprobs, tuple(self.tokens[self._sent_to :])))
        self._unsent, self._sent_to, self._sent_at = "", len(self.tokens), self._last_at

    def _sample(self, logits: Floats) -> int:
        if self._model.vocab.suppressed:
            logits[self._model.vocab.suppressed] = -np.inf
        ids = likeliest(logits, self._contenders)
        token = self._chain.choose(ids, logits[ids])
        self._chain.accept(token)
        return token

    def _is_end(self, token: int) -> bool:
        vocab = self._model.vocab
        if token in self._job.end_tokens or token in self._tokenizer.end_tokens:
            return True
        # A control token is never shown, so a stop string that names one is matched here.
        named = token in self._tokenizer.control and vocab.text(token) in self._job.stop
        return named or vocab.ends_generation(token)

    def _shown(self, token: int) -> bytes:
        vocab = self._model.vocab
        # Some models make their reasoning marks control tokens, and the reply is parsed by them.
        if token in self._tokenizer.control and vocab.text(token) not in REASONING_TAGS:
            return b""
        piece = vocab.piece(token)
        opens_reply = self._written == 1 and self._tokenizer.adds_space and not self._job.continues
        return piece.removeprefix(b" ") if opens_reply else piece

    def _report(self, token: int, logprobs: Floats) -> Logprobs:
        def candidate(i: int) -> Candidate:
            return Candidate(i, self._model.vocab.piece(i), float(logprobs[i]))

        top = ranked(logprobs, self._job.top_logprobs or 0)
        return Logprobs(candidate(token), tuple(map(candidate, top)))

    def ending(self, read: int) -> Finished | None:
        return Finished(self._reason, self.usage()) if self._reason else None

    def usage(self) -> Usage:
        reading = (self._first_at or time.perf_counter()) - self._started
        writing = self._last_at - self._first_at
        return Usage(len(self.prompt), self.cached or 0, self._written, reading, writing)

    def close(self, emit: Callable[[Event], None]) -> None:
        self._unsent += self._stream.flush()
        if self._unsent or self._sent_to < len(self.tokens):
            self._send(emit, None)
        self._chain.free()


def begin(
    job: Job, cells: Cells, model: llama.Model, context_size: int, tokenizer: Tokenizer
) -> Run:
    if isinstance(job, Generate):
        return GenerateRun(job, cells, model, context_size, tokenizer)
    if isinstance(job, Score):
        return ScoreRun(job, cells, model, context_size)
    return Run(job, cells, model, context_size)
