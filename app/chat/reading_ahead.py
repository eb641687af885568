"""Reading a conversation into the engine's cache before its next message is sent."""

from app.chat.core import Core
from app.chat.meter import Meter
from app.chat.records import Draft, VoiceChoice
from app.engine.events import Ending
from app.engine.jobs import ReadAhead, segments
from app.progress import Progress


def plan_reading(
    core: Core, choice: VoiceChoice, leaf_id: str | None, draft: Draft, owner: str | None
) -> ReadAhead | None:
    """Return None unless the voice's model is loaded: nothing is loaded or derived for a guess."""
    progress, speakers, settings = Progress(), core.speakers, core.settings.load()
    cast = speakers.cast(choice, progress, follow=False)
    if not settings.read_ahead or (speaker := speakers.for_counting(cast, progress)) is None:
        return None
    engine = settings.engine.with_environment()
    voice = speakers.voice(cast, engine, progress)
    if core.engine.holding(voice.model, engine) is not speaker.loaded:
        return None
    # A recurrent model cannot take back what is typed and then changed.
    draft = draft if speaker.loaded.can_rewind else Draft()
    meter = Meter(core, speaker, (choice.sampling or settings.sampling).max_tokens, progress)
    prompt = meter.settled(leaf_id, meter.with_excerpts(draft))
    job = ReadAhead(voice=voice, prompt=segments(prompt.ids, prompt.images), owner=owner)
    return job if prompt.ids else None


def read_ahead(core: Core, job: ReadAhead, progress: Progress) -> Ending:
    *_, ending = core.engine.run(job, progress)
    assert isinstance(ending, Ending)
    return ending
