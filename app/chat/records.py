"""The values that are stored with conversations. Fields may be added, with defaults."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from app.engine.events import Reason, Usage
from app.settings import Sampling


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True, protected_namespaces=())

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class AdapterChoice(_Record):
    id: str
    strength: float = 1.0


class VoiceChoice(_Record):
    """The library entries that a conversation follows, whatever their current versions."""

    model_id: str | None = None
    adapters: tuple[AdapterChoice, ...] = ()
    # None leaves each of these to the adapter, the model or the settings.
    system: str | None = None
    sampling: Sampling | None = None
    template: str | None = None


class AdapterUsed(AdapterChoice):
    name: str
    digest: str


class VoiceUsed(_Record):
    """The exact versions that wrote a reply, with their names at the time."""

    model_id: str = ""
    model_name: str = ""
    fingerprint: str = ""
    adapters: tuple[AdapterUsed, ...] = ()
    system: str = ""
    template: str | None = None

    @property
    def adapter_label(self) -> str:
        return " + ".join(adapter_label(a.name, a.strength) for a in self.adapters)


def adapter_label(name: str, strength: float) -> str:
    return name if strength == 1 else f"{name} ×{strength:g}"


class ReplyDetails(_Record):
    voice: VoiceUsed = VoiceUsed()
    # A reply that is still "writing" when nobody is writing it was cut off by a crash.
    ending: Literal["writing", "cancelled", "failed"] | Reason = "writing"
    error: str | None = None
    usage: Usage = Usage()
    left_out: int = 0  # how many of the oldest turns did not fit in the context
    notes: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()  # as they were sampled, kept for shading if an adapter spoke


@dataclass(frozen=True)
class Message:
    id: str
    parent_id: str | None
    role: str
    content: str
    reasoning: str = ""
    details: ReplyDetails | None = None


@dataclass(frozen=True)
class Conversation:
    id: str
    title: str
    voice: VoiceChoice
    leaf_id: str | None
    updated_at: float
