"""The settings screen. A change is saved and applied at once."""

from functools import partial

from PySide6.QtWidgets import QWidget

from app.engine import hardware
from app.engine.client import AUTO_CONTEXT
from app.errors import UserError
from app.settings import engine_variables
from app.ui.fields import Choice, Field, Number, OptionalNumber
from app.ui.language import tr
from app.ui.notice_area import NoticeArea
from app.ui.sampling_fields import Rows, sampling_rows
from app.ui.server_address import ServerAddress
from app.ui.state.workspace import Workspace
from app.ui.status_line import StatusLine
from app.ui.token_field import TokenField
from app.ui.widgets import card_of, centred, column, described, label, scrolling


def _engine_rows() -> Rows:
    def auto(low: int, high: int, usual: int, step: int = 1) -> Field:
        return OptionalNumber("auto", tr("Auto"), Number(low, high, step), usual)

    return {
        "gpu_layers": (
            tr("GPU layers"),
            tr("Auto puts as many on the GPU as its free memory holds. 0 uses the CPU alone."),
            auto(0, 999, 0),
        ),
        "flash_attn": (
            tr("Flash attention"),
            tr(
                "Auto turns it on wherever the device supports it. Off can garble replies on a GPU."
            ),
            Choice({"auto": tr("Auto"), "on": tr("On"), "off": tr("Off")}),
        ),
        "context": (
            tr("Context size"),
            tr(
                "How many tokens the model sees. Auto is the model's limit, up to "
                "{auto_context:,}.",
                auto_context=AUTO_CONTEXT,
            ),
            auto(32, 2**24, AUTO_CONTEXT, 1024),
        ),
        "threads": (
            tr("Threads"),
            tr("Auto uses one for each physical core."),
            auto(1, 512, hardware.default_threads()),
        ),
    }


def _server_rows() -> Rows:
    return {
        "enabled": (
            tr("Serve the API"),
            tr("Programs on this computer can use every model and adapter. Your chats go first."),
            Choice({False: tr("Off"), True: tr("On")}),
        ),
        "port": (tr("Port"), tr("0 takes any that is free."), Number(0, 65535)),
        "parallel": (
            tr("Requests at once"),
            tr("How many with the same voice are written together. The rest wait."),
            Number(1, 64),
        ),
    }


class SettingsPage(QWidget):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.fields: dict[str, Field] = {}
        themes = Choice({"system": tr("System"), "light": tr("Light"), "dark": tr("Dark")})
        content = column(label(tr("Settings"), "title"), spacing=10, margins=(0, 26, 0, 18))
        appearance: Rows = {
            "theme": (tr("Theme"), tr("System follows your desktop."), themes),
            "text_size": (tr("Text size"), tr("Of messages, in pixels."), Number(10, 32)),
        }
        self.address = ServerAddress(workspace.server)
        address = described(tr("Base URL"), tr("For any OpenAI client."), self.address)
        hint = tr(
            "For gated and private repositories. It is kept in the system's keyring. Without one, "
            "HF_TOKEN or your `hf auth login` is used."
        )
        self.token = TokenField(workspace)
        for title, rows in (
            (tr("Engine"), self._rows(_engine_rows())),
            (tr("Replies"), self._rows(sampling_rows())),
            (tr("Appearance"), self._rows(appearance)),
            (tr("Server"), [*self._rows(_server_rows()), address]),
            (tr("Hugging Face"), [described(tr("Access token"), hint, self.token)]),
        ):
            content.addLayout(column(10, label(title, "heading"), card_of([*rows])))
        content.addStretch()
        bottom = column(NoticeArea(workspace), StatusLine(workspace), margins=(0, 0, 0, 10))
        self.setLayout(column(scrolling(centred(content)), centred(bottom), spacing=0))
        workspace.settings_changed.connect(self._refresh)
        self._refresh()

    def _rows(self, rows: Rows) -> list[QWidget]:
        return [self._row(key, *parts) for key, parts in rows.items()]

    def _row(self, key: str, title: str, hint: str, field: Field) -> QWidget:
        self.fields[key] = field
        field.set_name(title)
        field.edited.connect(partial(self._save, key))
        if key in engine_variables():
            field.setEnabled(False)
            hint = tr("Set by the environment variable LORIKEET_{name}.", name=key.upper())
        return described(title, hint, field)

    def _refresh(self) -> None:
        settings = self._workspace.settings
        try:
            engine = settings.engine.with_environment()
        except UserError:
            engine = settings.engine  # Loading a model reports the variable that is wrong.
        values = (
            dict(engine)
            | dict(settings.sampling)
            | dict(settings.server)
            | {"theme": settings.theme, "text_size": settings.text_size}
        )
        for key, field in self.fields.items():
            field.show_value(values[key])

    def _save(self, key: str, value: object) -> None:
        changes = {key: value}
        for name, section in self._workspace.settings:
            if key in getattr(type(section), "model_fields", ()):
                changes = {name: dict(section) | {key: value}}
        self._workspace.save_settings(**changes)
