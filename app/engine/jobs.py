"""What the engine can be asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from pathlib import Path

from app.engine.voice import ModelFile, Voice


class Priority(IntEnum):
    """A job overtakes any job with a higher number."""

    INTERACTIVE = 0
    NORMAL = 1
    BACKGROUND = 2


@dataclass(frozen=True)
class Tokens:
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Image:
    data: bytes  # a picture file's
    width: int
    height: int


Prompt = tuple[Tokens | Image, ...]


def segments(ids: Sequence[int], images: Sequence[Image] = ()) -> Prompt:
    """Make a prompt of what Tokenize gave, with the images back in their places."""
    runs = groupby(ids, lambda token: min(token, 0))
    return tuple(images[-1 - mark] if mark else Tokens(tuple(run)) for mark, run in runs)


@dataclass(frozen=True, kw_only=True)
class Generate:
    """Write a reply. The fields from `temperature` to `max_tokens` are `settings.Sampling`'s."""

    voice: Voice
    prompt: Prompt
    priority: Priority = Priority.INTERACTIVE
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    presence_penalty: float = 0.0  # These two count the reply's own tokens, as OpenAI's do.
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: str | None = None  # in llguidance's Lark
    end_tokens: frozenset[int] = frozenset()  # besides the model's own
    top_logprobs: int | None = None
    continues: bool = False  # the prompt ends inside a reply, so a first space is part of it
    written: tuple[int, ...] = ()  # what an earlier run of this job sent, which is not sent again
    # Waking the parent for each token would take a core from llama.cpp each time.
    send_every: float = 0.04


@dataclass(frozen=True, kw_only=True)
class Score:
    """Give the log-probability of each of `tokens`, as they follow the prompt."""

    voice: Voice
    prompt: Prompt
    tokens: tuple[int, ...]
    priority: Priority = Priority.NORMAL


@dataclass(frozen=True, kw_only=True)
class ReadAhead:
    """Read a prompt into the cache, so that a later job finds it there."""

    voice: Voice
    prompt: Prompt
    priority: Priority = Priority.BACKGROUND


Job = Generate | Score | ReadAhead


@dataclass(frozen=True)
class Tokenize:
    """Turn a prompt into ids. A number is a token already; text never yields a control token.

    `literal` holds the ids of further special tokens that text must not yield. Of an image only
    the size is read: the first yields -1 for each token that it takes, the second -2, and so on.
    """

    parts: tuple[str | int | Image, ...]
    literal: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Spell:
    """Give the bytes of each token."""

    ids: tuple[int, ...]


@dataclass(frozen=True)
class Describe:
    """Report the build and its devices."""


@dataclass(frozen=True)
class Load:
    """Load the process's one model."""

    model: ModelFile
    context: int
    gpu_layers: int
    flash_attn: str
    threads: int
    adapter_bytes: int  # how much idle adapters may hold
    parallel: int = 4  # how many jobs of one voice share a batch
    max_adapters: int = 8


@dataclass(frozen=True)
class Quantize:
    source: Path
    target: Path
    file_type: int
    threads: int


@dataclass(frozen=True)
class Cancel:
    """Stop the job whose id this is sent under."""


Request = Job | Tokenize | Spell | Describe | Load | Quantize
