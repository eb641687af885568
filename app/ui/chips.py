"""An attached file, shown small."""

from collections.abc import Callable

from PySide6.QtWidgets import QFrame

from app.chat.records import Attachment
from app.ui.dialogs import TextDialog
from app.ui.language import tr
from app.ui.widgets import Button, icon_button, panel, row, tooltip

_LONGEST_LABEL, _LONGEST_SHOWN = 64, 300_000


def attachment_chip(attachment: Attachment, remove: Callable[[], object] | None = None) -> QFrame:
    def show() -> None:
        about = attachment.places.capitalize() if attachment.is_excerpt else tr("The whole file.")
        text = attachment.for_model.rstrip()
        TextDialog(
            chip, attachment.name, about, text[:_LONGEST_SHOWN] + "…" * (len(text) > _LONGEST_SHOWN)
        ).open()

    text = attachment.label
    button = Button(
        text[:_LONGEST_LABEL] + "…" * (len(text) > _LONGEST_LABEL), show, "quiet", "file"
    )
    button.setAccessibleName(text)
    button.setToolTip(tooltip(text))
    button.setMinimumWidth(70)
    closer = (
        [icon_button(tr("Remove {name}", name=attachment.name), remove, "close")] if remove else []
    )
    chip = panel("info", row(button, *closer, spacing=0, margins=(4, 2, 4, 2)))
    return chip
