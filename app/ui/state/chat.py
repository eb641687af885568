"""The conversation on show, and the replies being written."""

import asyncio
from dataclasses import dataclass, field, replace

from PySide6.QtCore import QObject, Signal

from app.chat.core import Core
from app.chat.records import Conversation, Message, ReplyDetails, VoiceChoice
from app.chat.store import title_from
from app.progress import Progress, Step
from app.ui.state.engine import EngineState
from app.ui.state.notices import sentence_for
from app.ui.state.tasks import Latest, Tasks


@dataclass
class Writing:
    message: Message
    progress: Progress = field(default_factory=Progress)
    step: Step | None = None
    waiting: asyncio.Task[None] | None = None  # set until it has its turn at the engine


class ChatState(QObject):
    list_changed = Signal()
    messages_changed = Signal()
    reply_changed = Signal(object)
    voice_changed = Signal()

    def __init__(self, core: Core, tasks: Tasks, engine: EngineState) -> None:
        super().__init__()
        self._core = core
        self._store = core.conversations
        self._tasks = tasks
        self._engine = engine
        self._writing: dict[str, Writing] = {}  # by conversation
        self.conversation_id: str | None = None  # None until a new chat has its first message
        self.voice = VoiceChoice()
        self.messages: list[Message] = []

    @property
    def writing(self) -> Writing | None:
        return self._writing.get(self.conversation_id or "")

    def conversations(self) -> list[Conversation]:
        return self._store.all()

    def siblings(self, message: Message) -> list[str]:
        return self._store.siblings(self.conversation_id or "", message)

    def open(self, conversation_id: str | None) -> None:
        """Show a conversation, or with None a new one in the same voice."""
        conversation = self._store.get(conversation_id)
        self.conversation_id = conversation.id if conversation else None
        self.voice = conversation.voice if conversation else self.voice
        self._reload()
        self.list_changed.emit()
        self.voice_changed.emit()
        # Merely reading an old conversation must not push a large model out of memory.
        if self._engine.is_at_hand(self.voice):
            self._engine.warm(self.voice)

    def _reload(self) -> None:
        conversation = self._store.get(self.conversation_id)
        self.messages = self._store.branch(conversation.leaf_id if conversation else None)
        if self.writing and self.messages and self.messages[-1].id == self.writing.message.id:
            self.messages[-1] = self.writing.message
        self.messages_changed.emit()

    def set_voice(self, voice: VoiceChoice) -> None:
        self.voice = voice
        if self.conversation_id:
            self._store.set_voice(self.conversation_id, voice)
            self.list_changed.emit()
        self.voice_changed.emit()
        self._engine.warm(voice)

    def rename(self, conversation_id: str, title: str) -> None:
        if title.strip():
            self._store.rename(conversation_id, title.strip())
        self.list_changed.emit()

    def delete(self, conversation_id: str) -> None:
        self.stop(conversation_id)
        self._store.delete(conversation_id)
        if conversation_id == self.conversation_id:
            self.open(None)
        self.list_changed.emit()

    def show_branch(self, message_id: str) -> None:
        if self.conversation_id and not self.writing:
            self._store.show_branch(self.conversation_id, message_id)
            self._reload()

    def send(self, text: str, **sampling: object) -> bool:
        """Return whether the message was taken. `sampling` overrides the saved settings."""
        if self.writing or not text.strip():
            return False
        if self.conversation_id is None:
            self.conversation_id = self._store.create(title_from(text), self.voice).id
        parent_id = self.messages[-1].id if self.messages else None
        message = self._store.append(self.conversation_id, parent_id, "user", text)
        self._reply_to(self.conversation_id, message.id, sampling)
        return True

    def retry(self, reply: Message) -> None:
        """Answer again in the current voice, as a new branch beside the old reply."""
        if self.conversation_id and not self.writing:
            self._reply_to(self.conversation_id, reply.parent_id, {})

    def stop(self, conversation_id: str | None = None) -> None:
        if writing := self._writing.get(conversation_id or self.conversation_id or ""):
            writing.progress.cancel()
            if writing.waiting:
                self._engine.stop_warming()
                self._tasks.post(writing.waiting.cancel)  # by when it has begun, and can tidy up

    def stop_all(self) -> None:
        for conversation_id in self._writing:
            self.stop(conversation_id)

    def _reply_to(
        self, conversation_id: str, parent_id: str | None, sampling: dict[str, object]
    ) -> None:
        message = self._store.append(conversation_id, parent_id, "assistant", "", ReplyDetails())
        writing = self._writing[conversation_id] = Writing(message)
        writing.progress = self._tasks.progress(lambda step: self._stepped(writing, step))
        work = self._write(conversation_id, writing, self.voice, sampling)
        writing.waiting = self._tasks.spawn(work)
        self._reload()
        self.list_changed.emit()

    async def _write(
        self,
        conversation_id: str,
        writing: Writing,
        voice: VoiceChoice,
        sampling: dict[str, object],
    ) -> None:
        update: Latest[Message] = Latest(lambda message: self._grew(writing, message))
        try:
            async with self._engine.turn:
                writing.waiting = None
                self._engine.using(voice)
                request = self._core.request(self._store.branch(writing.message.parent_id), voice)
                request = replace(request, sampling=request.sampling.changed(sampling))
                await self._tasks.in_thread(
                    lambda: self._core.write_into(
                        writing.message, request, writing.progress, update
                    ),
                    writing.progress,
                )
        except asyncio.CancelledError:
            update.flush()
            self._end(writing, ending="cancelled")
        except Exception as error:
            update.flush()
            self._end(writing, ending="failed", error=sentence_for(error))
        finally:
            update.flush()
            del self._writing[conversation_id]
            self._engine.settle()
            self._grew(writing, writing.message)

    def _end(self, writing: Writing, **details: object) -> None:
        ended = (writing.message.details or ReplyDetails()).changed(**details)
        writing.message = replace(writing.message, details=ended)
        self._store.save_reply(writing.message)

    def _stepped(self, writing: Writing, step: Step) -> None:
        writing.step = step
        self._engine.changed.emit()
        self._grew(writing, writing.message)

    def _grew(self, writing: Writing, message: Message) -> None:
        writing.message = message
        if self.messages and self.messages[-1].id == message.id:
            self.messages[-1] = message
            self.reply_changed.emit(message)
