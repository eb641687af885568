"""Guessing the legacy code page of a text.

charset-normalizer misjudges short texts and takes most Latin ones for Western, so it is asked only
where the letters that each language uses do not decide.
"""

import re
from collections import Counter

_HIGH_BYTES = re.compile(rb"[\x80-\xff]+")
# A few of the commonest characters in each, which hardly ever come of reading it as another.
_MULTI_BYTE = {
    "gb18030": "的一是不了在有人这个为我你他们么和要用无请",
    "big5": "的一是不了在有人這個為我你他們麼和要用無請",
    **dict.fromkeys(("cp932", "euc_jp"), "のにはをがでとしたてすまいかー"),
    "cp949": "이다는의에을를하고가지한로은니요",
}
# Each language's letters beyond ASCII.
_ALPHABETS = {
    "cp1252": [
        *("äöüßé", "àâçéèêëîïôùûüœ", "áéíóúñü", "áàâãçéêíóôõú", "àèéìòù", "åäöé", "æøåé"),
        *("àçèéíïòóúü", "äöõüšž", "éëïöüèáó"),
    ],
    "cp1254": ["çğıİöşüâî"],
    "cp1250": ["ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áäčďéíĺľňóôŕšťúýž", "áéíóöőúüű", "čćđšž", "ăâîşţ"],
    "cp1257": ["ąčęėįšųūž", "āčēģīķļņšūž"],
}
_PUNCTUATION = "\xa0\xad€£¥©®°±·§«»‘’‚“”„–—…•™¿¡²³µ×½ºª"
# The letters that make up about two thirds of a text in each other script.
_COMMONEST = {
    **dict.fromkeys(("cp1251", "koi8_u", "cp866"), "оеаинтсрвлкі"),
    "cp1253": "αοιετσνηυρπκς",
    "cp1255": "יוהלמאתרבשנ",
    "cp1256": "اليمونرتبةعد",
    "cp874": "านรอกเงมยล่้วัีด",
}


def code_page(data: bytes) -> str:
    from charset_normalizer import from_bytes  # Slow to import, and seldom needed.

    # A log may be UTF-8 with a stray byte, or cut off inside a character.
    as_utf8 = (data := data[: 1 << 18]).decode(errors="replace")
    faults = as_utf8.count("\ufffd")
    if sum(not c.isascii() for c in as_utf8) - faults >= 2 * faults:
        return "utf-8"
    runs = _HIGH_BYTES.findall(data)
    high = Counter(b"".join(runs))
    latin = _latin_page(high)
    # In Latin scripts an accented letter stands among plain ones. In others they come in runs.
    if sum(len(run) for run in runs if len(run) > 2) * 3 < high.total():
        candidates = ["cp932", "big5"] * (_misfits(high, latin) * 3 > high.total())
    else:
        other = max(_COMMONEST, key=lambda page: _count(high, page, _COMMONEST[page]))
        if _count(high, other, _COMMONEST[other]) > max(high.total() * 0.55, 4):
            return other
        if telling := _most_telling(data):
            return telling
        candidates = [*_MULTI_BYTE, other]
    best = from_bytes(data, cp_isolation=candidates).best() if candidates else None
    return best.encoding if best else latin


def _most_telling(data: bytes) -> str | None:
    def score(page: str) -> float:
        text = data.decode(page, "replace")
        is_valid = text.count("\ufffd") <= 1 + len(text) / 1000  # It may be cut in a character.
        found = sum(map(text.count, _MULTI_BYTE[page]))
        return is_valid * found / sum(not c.isascii() for c in text) if found else 0

    scores = {page: score(page) for page in _MULTI_BYTE}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] > 0.04 else None


def _count(high: Counter[int], page: str, wanted: str) -> int:
    return sum(high[byte] for byte in {*wanted.encode(page, "ignore")})


def _misfits(high: Counter[int], page: str) -> int:
    """Count the characters that the page's likeliest language does not use."""
    allowed = (letters + letters.upper() + _PUNCTUATION for letters in _ALPHABETS[page])
    return high.total() - max(_count(high, page, characters) for characters in allowed)


def _latin_page(high: Counter[int]) -> str:
    """A list of names from all over fits no language, so Western needs clear evidence against."""
    best = min(_ALPHABETS, key=lambda page: _misfits(high, page))
    return best if _misfits(high, best) * 2 < _misfits(high, "cp1252") else "cp1252"
