"""What the writer of a document tells its painter."""

from PySide6.QtGui import QTextFormat

IS_CODE, IS_RULE, QUOTES, SOURCE = (QTextFormat.Property.UserProperty + n for n in range(4))
PADDING, CODE_HEADER = 12, 36  # around code, and above it


def is_web_address(address: str) -> bool:
    return address.lower().startswith(("http://", "https://"))
