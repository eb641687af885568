import pytest
from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QApplication

from app.ui import theme
from app.ui.text_view import MarkdownView

TEXT = """# Title 🦜

Some **bold** and `code`.
A second line.

1. one
   - nested

2. two
   ```python
   x = "🦜"
   ```

| a | b |
|---|--:|
| 1 | 2 |

```
plain

code
```

> quoted

---
The end.
"""


@pytest.fixture
def new_view(qtbot):
    theme.apply(QApplication.instance(), "light")

    def make():
        qtbot.addWidget(view := MarkdownView())
        return view

    return make


@pytest.mark.parametrize("step", [1, 3, 17])
def test_streaming_gives_the_same_document_as_one_pass(new_view, step):
    streamed, whole = new_view(), new_view()
    for end in range(0, len(TEXT), step):
        streamed.show_text(TEXT[:end], final=False)
    for view in (streamed, whole):
        view.show_text(TEXT, final=True)
    assert streamed.toHtml() == whole.toHtml()
    assert not set("#*`|>") & set(whole.toPlainText())


def test_a_selection_survives_streaming(new_view):
    view = new_view()
    view.show_text(TEXT, final=False)
    cursor = view.textCursor()
    cursor.setPosition(0)
    cursor.setPosition(5, QTextCursor.MoveMode.KeepAnchor)
    view.setTextCursor(cursor)
    view.show_text(TEXT + "\nMore.", final=False)
    assert view.textCursor().selectedText() == "Title"


def test_a_reply_can_load_nothing(new_view):
    view = new_view()
    view.show_text(
        '<img src="/etc/x"> ![alt](http://127.0.0.1/x.png) [a](ftp://x) [b](https://example.com)',
        final=True,
    )
    assert view.toPlainText() == '<img src="/etc/x"> [Image: alt] a b'
    assert ("<img" in view.toHtml(), view.toHtml().count("href=")) == (False, 1)
