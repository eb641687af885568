"""What the engine really uses."""

from PySide6.QtWidgets import QWidget

from app.engine.events import Loaded
from app.ui.state.workspace import Workspace
from app.ui.widgets import STRETCH, StepBar, label, row
from app.wording import counted


def engine_summary(loaded: Loaded) -> str:
    where = f"GPU {loaded.gpu_layers}/{loaded.layers} layers" if loaded.gpu_layers else "CPU"
    flash = f"flash attention {'on' if loaded.flash_attn else 'off'}"
    return f"{where} · {counted(loaded.threads, 'thread')} · {flash}"


class StatusLine(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.text, self._bar = label(kind="small"), StepBar()
        self._bar.setFixedWidth(90)
        self.setLayout(row(STRETCH, self.text, self._bar, STRETCH))
        workspace.engine.changed.connect(self._refresh)
        workspace.chat.messages_changed.connect(self._refresh)
        workspace.chat.reply_changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        engine, chat = self._workspace.engine, self._workspace.chat
        self._bar.setVisible(engine.step is not None)
        if engine.step:
            self._bar.show_step(engine.step)
            self.text.setText(f"{engine.step.label}…")
        elif loaded := engine.loaded:
            model = self._workspace.library.model(engine.model_id)
            other = (
                f"{model.name} is loaded · " if model and model.id != chat.voice.model_id else ""
            )
            size = f"{self._used():,} / {loaded.context:,} tokens"
            self.text.setText(f"{other}{size} · {engine_summary(loaded)}")
        else:
            self.text.setText("No model is loaded")

    def _used(self) -> int:
        usages = (m.details.usage for m in reversed(self._workspace.chat.messages) if m.details)
        return next((u.prompt_tokens + u.completion_tokens for u in usages if u.prompt_tokens), 0)
