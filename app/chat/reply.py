"""Writing one reply: from a frozen request to the engine's events, and back to text."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from app.chat.budget import fit_to_context
from app.chat.reasoning import ReasoningParser
from app.chat.records import ReplyDetails, VoiceChoice
from app.chat.speaker import Speakers
from app.chat.turns import Turn
from app.engine.client import Engine
from app.engine.events import Failed, Finished, Logprobs, Stopped, Text, Working
from app.engine.jobs import Generate, Tokens
from app.errors import Cancelled, explain
from app.progress import Progress
from app.settings import EngineSettings, Sampling


@dataclass(frozen=True)
class Request:
    turns: tuple[Turn, ...]
    voice: VoiceChoice
    engine: EngineSettings
    sampling: Sampling
    top_logprobs: int | None = None


@dataclass
class Reply:
    """Grows as it is written. It ends finished, cancelled or failed, and keeps its text."""

    content: str = ""
    reasoning: str = ""
    details: ReplyDetails = field(default_factory=ReplyDetails)
    logprobs: list[Logprobs] = field(default_factory=list)

    def note(self, **details: Any) -> None:
        self.details = self.details.changed(**details)

    def add(self, reasoning: str, answer: str) -> None:
        self.reasoning += reasoning
        self.content += answer


class Writer:
    def __init__(self, speakers: Speakers, engine: Engine) -> None:
        self._speakers = speakers
        self._engine = engine

    def write(
        self,
        request: Request,
        progress: Progress,
        on_change: Callable[[Reply], None] = lambda reply: None,
    ) -> Reply:
        reply = Reply()
        try:
            self._write(request, reply, progress, on_change)
        except Cancelled:
            reply.note(ending="cancelled")
        except Exception as error:
            if (message := explain(error)) is None or isinstance(error, BrokenPipeError):
                raise
            reply.note(ending="failed", error=message)
        return reply

    def _write(
        self, request: Request, reply: Reply, progress: Progress, changed: Callable[[Reply], None]
    ) -> None:
        cast = self._speakers.cast(request.voice, progress)
        reply.note(voice=cast.record())
        changed(reply)
        if cost := self._speakers.cost(cast, progress):
            reply.note(notes=(cost,))
            changed(reply)
        progress.check()
        speaker = self._speakers.ready(cast, request.engine, progress)
        build = partial(self._speakers.prompt, speaker, progress=progress)
        context, sampling = speaker.loaded.context, request.sampling
        turns = speaker.with_system(request.turns)
        prompt, left_out = fit_to_context(turns, context, sampling.max_tokens, build)
        reply.note(left_out=left_out, notes=speaker.notes)
        changed(reply)

        options = sampling.model_dump()
        options["stop"] += speaker.template.stops + cast.stops
        job = Generate(
            voice=speaker.voice,
            prompt=(Tokens(prompt.ids),),
            end_tokens=speaker.end_tokens,
            top_logprobs=request.top_logprobs,
            **options,
        )
        parser, tokens = ReasoningParser(prompt.text), list[int]()
        for event in self._engine.run(job, progress):
            match event:
                case Working(done, total):
                    progress.report("Reading the conversation", done, total)
                case Text(text, logprobs, ids):
                    tokens += ids
                    reply.logprobs += filter(None, [logprobs])
                    reply.add(*parser.feed(text))
                    changed(reply)
                case Finished(reason, usage):
                    reply.note(ending=reason, usage=usage)
                case Stopped(usage):
                    reply.note(ending="cancelled", usage=usage)
                case Failed(message, usage):
                    reply.note(ending="failed", error=message, usage=usage)
        reply.add(*parser.flush())
        reply.note(tokens=tuple(tokens) if cast.active else ())
        changed(reply)
