"""The engine as the rest of Lorikeet sees it. Its methods block, and any thread may call them."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from app.engine import fit, hardware
from app.engine.events import Build, Event, Failed, Finished, Loaded, Working
from app.engine.jobs import Describe, Image, Job, Load, Quantize, Score, Spell, Tokenize, segments
from app.engine.process import EngineProcess
from app.engine.voice import ModelFile, Voice
from app.errors import Cancelled, UserError
from app.formats.gguf_file import Gguf, read_gguf_set
from app.progress import Progress
from app.settings import EngineSettings

AUTO_CONTEXT = 8192
_LEAST_ADAPTER_BYTES = 256 << 20
_ROOM_TO_LOOK = 768 << 20  # the compute buffers of a projector, for the largest image
_NOT_RUNNING = "The engine is not running. Send the message again to restart it."


class Displaced(Cancelled):
    """The model that some work was prepared for has given way to another."""


@dataclass(frozen=True)
class _Running:
    process: EngineProcess
    model: ModelFile
    settings: EngineSettings
    loaded: Loaded


class Engine:
    """Each load gets a new process: that returns all memory, and killing it cancels the load."""

    def __init__(self) -> None:
        self._running: _Running | None = None
        self._loading = threading.Lock()
        self.loads = 0
        self.reserved = False  # While it is, a guest may use the loaded model and load no other.
        self.on_death: Callable[[str], None] | None = None  # called on another thread

    @property
    def loaded(self) -> Loaded | None:
        running = self._running
        return running.loaded if running and running.process.alive else None

    @property
    def model(self) -> ModelFile | None:
        return self._running.model if self._running else None

    @property
    def pid(self) -> int | None:
        return self._running.process.pid if self._running else None

    def holding(self, model: ModelFile, settings: EngineSettings) -> Loaded | None:
        """Return what is loaded, if it is this model with these settings."""
        running = self._running
        if running and (running.model, running.settings) == (model, settings):
            return running.loaded if running.process.alive else None
        return None

    def load(
        self,
        model: ModelFile,
        settings: EngineSettings,
        progress: Progress,
        adapter_bytes: int = 0,
        *,
        guest: bool = False,
    ) -> Loaded:
        """Have this model loaded with these settings. If it is already, nothing happens."""
        with self._loading:
            if loaded := self.holding(model, settings):
                return loaded
            if guest and self.reserved:
                raise Displaced
            progress.report("Loading the model")
            self.unload()
            self._running = self._start(model, settings, progress, adapter_bytes)
            self.loads += 1
            return self._running.loaded

    def _start(
        self, model: ModelFile, settings: EngineSettings, progress: Progress, adapter_bytes: int
    ) -> _Running:
        process = EngineProcess(self._died)
        try:
            header = read_gguf_set(model.path)
            build = process.result(Describe(), progress)
            request = plan_load(model, header, settings, build, adapter_bytes)
            automatic = settings.gpu_layers == "auto"
            for layers in fit.steps_down(request.gpu_layers) if automatic else [request.gpu_layers]:
                attempt = replace(request, gpu_layers=layers)
                try:
                    loaded = process.result(attempt, progress, "Loading the model")
                    break
                except UserError as error:
                    if not (automatic and layers):
                        raise UserError(f"{error} {_remedy(str(error), layers)}".strip()) from error
                    process.close()
                    process = EngineProcess(self._died)
        except BaseException:
            process.close()
            raise
        notes = (*loaded.notes, *_notes(settings, request, loaded, build, header))
        return _Running(process, model, settings, replace(loaded, notes=notes))

    def _died(self, process: EngineProcess, message: str) -> None:
        if self._running and self._running.process is process and self.on_death:
            self.on_death(message)

    def run(self, job: Job, progress: Progress) -> Iterator[Event]:
        """Yield a job's events. Cancelling `progress` stops it, as does closing the iterator."""
        running = self._running
        return running.process.events(job, progress) if running else iter([Failed(_NOT_RUNNING)])

    def run_all(
        self, jobs: Sequence[Job], progress: Progress, on: Loaded
    ) -> Generator[tuple[int, Event], None, None]:
        """Yield each event with its job's index. If the model gives way, they end as Stopped."""
        return self._process(on).events_of(jobs, progress)

    def tokenize(
        self, request: Tokenize, progress: Progress, on: Loaded | None = None
    ) -> tuple[int, ...]:
        return tuple(self._process(on).result(request, progress))

    def spell(
        self, ids: Sequence[int], progress: Progress, on: Loaded | None = None
    ) -> tuple[bytes, ...]:
        return tuple(self._process(on).result(Spell(tuple(ids)), progress))

    def score(
        self,
        voice: Voice,
        prompt: Sequence[int],
        tokens: Sequence[int],
        progress: Progress,
        images: Sequence[Image] = (),
    ) -> tuple[float, ...]:
        """Return the log-probability of each of `tokens`, as they follow the prompt."""
        job = Score(voice=voice, prompt=segments(prompt, images), tokens=tuple(tokens))
        for event in self.run(job, progress):
            match event:
                case Working(done, total):
                    progress.report("Scoring", done, total)
                case Finished(scores):
                    return tuple(scores)
                case Failed(message):
                    raise UserError(message)
        raise Cancelled

    def _process(self, on: Loaded | None) -> EngineProcess:
        running = self._running
        if on and not (running and running.loaded is on):
            raise Displaced
        if running is None:
            raise UserError(_NOT_RUNNING)
        return running.process

    def unload(self) -> None:
        running, self._running = self._running, None
        if running:
            running.process.close()


def plan_load(
    model: ModelFile, header: Gguf, settings: EngineSettings, build: Build, adapter_bytes: int
) -> Load:
    """Turn each "auto" into a number."""
    trained = header.number("context_length") or AUTO_CONTEXT
    context = min(trained, AUTO_CONTEXT) if settings.context == "auto" else settings.context
    adapter_bytes = max(adapter_bytes, _LEAST_ADAPTER_BYTES)
    free = [gpu.free for gpu in build.gpus]
    if free and model.projector:
        free[0] -= model.projector.stat().st_size + _ROOM_TO_LOOK
    if settings.gpu_layers == "auto":
        flash_attn = settings.flash_attn != "off"
        layers = fit.layers_that_fit(header, free, context, adapter_bytes, flash_attn=flash_attn)
    else:
        layers = settings.gpu_layers if free else 0
    threads = hardware.default_threads() if settings.threads == "auto" else settings.threads
    sharing = (settings.parallel, settings.max_adapters)
    return Load(model, context, layers, settings.flash_attn, threads, adapter_bytes, *sharing)


def _remedy(message: str, gpu_layers: int) -> str:
    if "unknown model architecture" in message or "unknown pre-tokenizer" in message:
        return "This version of Lorikeet cannot run that kind of model."
    if not message.startswith("llama.cpp"):
        return ""
    if gpu_layers:
        return "Set GPU layers to auto, or lower the context size."
    if "context" in message or "alloc" in message:
        return "Lower the context size, or choose a smaller model."
    return "Download the model again, or choose another."


def _notes(
    settings: EngineSettings, planned: Load, loaded: Loaded, build: Build, header: Gguf
) -> Iterator[str]:
    if settings.gpu_layers != 0 and not build.gpus:
        if note := hardware.unused_gpu_note(build, hardware.graphics_cards()):
            yield note
        elif settings.gpu_layers != "auto":
            yield "No GPU was found, so the model runs on the CPU."
    if loaded.gpu_layers < min(planned.gpu_layers, loaded.layers):
        yield (
            f"Loading failed with {planned.gpu_layers} layers on the GPU, "
            f"so {loaded.gpu_layers} are there instead."
        )
    if 0 < (trained := header.number("context_length")) < loaded.context:
        yield f"This model was made for {trained:,} tokens of context, and does worse beyond that."


def describe_build() -> Build:
    with EngineProcess() as process:
        build: Build = process.result(Describe(), Progress())
    return build


def quantize(source: Path, target: Path, file_type: int, progress: Progress) -> None:
    """Quantize in a process of its own, so that a chat can go on meanwhile."""
    with EngineProcess() as process:
        request = Quantize(source, target, file_type, hardware.default_threads())
        process.result(request, progress, "Quantizing")
