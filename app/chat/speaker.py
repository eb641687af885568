"""A voice made ready to speak: its model loaded, its adapters prepared, its template chosen."""

from collections.abc import Sequence
from dataclasses import dataclass

from app.adapters.facts import Dialect
from app.adapters.library import Adapter, AdapterLibrary
from app.chat.budget import Prompt
from app.chat.markers import Markers
from app.chat.records import AdapterUsed, VoiceChoice, VoiceUsed
from app.chat.templates import Template, Templates
from app.chat.turns import Turn
from app.engine.client import Engine
from app.engine.events import Loaded
from app.engine.voice import AdapterFile, Voice
from app.errors import UserError
from app.models.library import Model, ModelLibrary
from app.progress import Progress
from app.settings import EngineSettings

# An encoder is given a task, not a dialogue to continue.
_ENCODER_TEMPLATE = "{{ messages | map(attribute='content') | join('\n') }}{{ eos_token }}"


@dataclass(frozen=True)
class Speaker:
    voice: Voice
    loaded: Loaded
    template: Template
    markers: Markers
    end_tokens: frozenset[int]
    notes: tuple[str, ...]


class Speakers:
    def __init__(self, models: ModelLibrary, adapters: AdapterLibrary, engine: Engine) -> None:
        self._models = models
        self._adapters = adapters
        self._engine = engine
        self.templates = Templates()

    def _entries(self, choice: VoiceChoice) -> tuple[Model, list[tuple[Adapter, float]]]:
        if (model := self._models.get(choice.model_id)) is None:
            raise UserError("This conversation's model is not in the library. Choose a model.")
        stack = []
        for chosen in choice.adapters:
            if (adapter := self._adapters.get(chosen.id)) is None:
                raise UserError(
                    "This conversation's adapter is no longer in the library. "
                    "Choose another, or None."
                )
            stack.append((adapter, chosen.strength))
        return self._models.current(model), stack

    def describe(self, choice: VoiceChoice) -> VoiceUsed:
        model, stack = self._entries(choice)
        return VoiceUsed(
            model_id=model.id,
            model_name=model.name,
            fingerprint=model.facts.fingerprint,
            adapters=tuple(
                AdapterUsed(id=a.id, strength=strength, name=a.name, digest=a.digest)
                for a, strength in stack
            ),
        )

    def ready(
        self,
        choice: VoiceChoice,
        settings: EngineSettings,
        progress: Progress,
        template: str | None = None,
    ) -> Speaker:
        model, stack = self._entries(choice)
        files = tuple(
            AdapterFile(adapter.digest, strength, self._adapters.prepare(adapter, model, progress))
            for adapter, strength in stack
        )
        loaded = self._engine.load(model.file, settings, progress, self._adapter_room(model))

        active = [adapter for adapter, strength in stack if strength]
        notes = [f"{a.name} {n}" for a in active if (n := self._adapters.fit(a, model).note)]
        # In a stack, the first adapter that brings a template of its own decides.
        leader = next((a for a in active if a.facts.dialect.template), next(iter(active), None))
        dialect = leader.facts.dialect if leader else Dialect()
        candidates = [
            ("the chosen template", template),
            ("the adapter's chat template", dialect.template),
            ("the template chosen for this model", model.template),
            ("the model's chat template", _ENCODER_TEMPLATE if loaded.has_encoder else None),
            ("the model's chat template", loaded.template),
        ]
        named = loaded.vocabulary.named | dialect.named
        chosen, note = self.templates.choose(candidates, loaded.vocabulary, named, progress)
        markers = Markers(loaded.vocabulary, dialect, chosen.sample)
        dialects = [adapter.facts.dialect for adapter in active]
        ends = {token for d in dialects for token in d.end_ids}
        ends |= {markers.ids[eos] for d in dialects if (eos := d.named.get("eos")) in markers.ids}
        notes += filter(None, [note])
        voice = Voice(model.file, files)
        return Speaker(voice, loaded, chosen, markers, frozenset(ends), tuple(notes))

    def _adapter_room(self, model: Model) -> int:
        """Leave room on the GPU for the two largest adapters that could be chosen."""
        fitting = (a for a in self._adapters.all() if not self._adapters.fit(a, model).problem)
        return sum(sorted(adapter.facts.engine_bytes for adapter in fitting)[-2:])

    def prompt(self, speaker: Speaker, turns: Sequence[Turn], progress: Progress) -> Prompt:
        guarded, undo = speaker.markers.guard(turns)
        text = self.templates.render(speaker.template, guarded, progress)
        ids = self._engine.tokenize(speaker.markers.split(text, undo), progress)
        return Prompt(text.translate(undo), ids)
