"""The Markdown that replies are read as: CommonMark with tables and LaTeX maths, and no HTML."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode as Node

_LONGEST = 2000  # An opening mark that is not closed by then was no formula.
_MOST_LINES = 60
_CLOSERS = {"$$": "$$", "\\[": "\\]", "\\(": "\\)"}
# As in Pandoc, the dollars must touch what is between them, and no letter or digit may follow
# the second. That leaves "$5 and $10" and "$5-$10" alone.
_DOLLARS = re.compile(r"\$(?![\s$])((?:\\.|[^$\\`\n])+?)(?<!\s)\$(?!\w)", re.ASCII)
_BAR = re.compile(r"(?<!\\)\|")


def _inline_maths(state: StateInline, silent: bool) -> bool:
    start, limit = state.pos, min(state.posMax, state.pos + _LONGEST)
    opener = state.src[start : start + 2]
    if closer := _CLOSERS.get(opener):
        end = state.src.find(closer, start + 2, limit)
        if end < 0 or not (tex := state.src[start + 2 : end].strip()):
            return False
        end += 2
    elif match := _DOLLARS.match(state.src, start, limit):
        tex, end = match[1], match.end()
    else:
        return False
    if not silent:
        token = state.push("maths", "", 0)
        token.content, token.info = tex, "display" if opener in ("$$", "\\[") else ""
    state.pos = end
    return True


def _block_maths(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Lines of a formula often start with a sign that would begin a list."""
    start = state.bMarks[first] + state.tShift[first]
    if (opener := state.src[start : start + 2]) not in ("$$", "\\[") or state.is_code_block(first):
        return False
    lines = []
    for line in range(first, min(end, first + _MOST_LINES)):
        text = state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]
        tex, closed, rest = text[2 if line == first else 0 :].partition(_CLOSERS[opener])
        lines.append(tex)
        if rest.strip() or not text.strip():
            return False
        if closed:
            if not silent:
                token = state.push("maths_block", "", 0)
                token.content, token.map = " ".join(lines).strip(), [first, line + 1]
                state.line = line + 1
            return True
    # The text ends inside it. While it streams, it must not be taken for anything else.
    is_open = first + len(lines) == state.lineMax and not lines[0].strip()
    if is_open and not silent:
        token = state.push("maths_unclosed", "", 0)
        token.content, token.map = opener + "\u2028".join(lines), [first, state.lineMax]
        state.line = state.lineMax
    return is_open


_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
# A link's definition could change text that is already settled, so definitions stay plain text.
_PARSER.disable("reference")
_PARSER.inline.ruler.before("escape", "maths", _inline_maths)
_PARSER.block.ruler.before(
    "fence", "maths", _block_maths, {"alt": ["paragraph", "blockquote", "list"]}
)


def parse(text: str) -> list[Node]:
    return Node(_PARSER.parse(_without_bars_in_maths(text))).children


def _without_bars_in_maths(text: str) -> str:
    """In a table's row, a bar inside a formula would end the cell."""
    if "|" not in text or "$" not in text:
        return text
    lines, in_code = text.split("\n"), False
    for number, line in enumerate(lines):
        in_code ^= line.lstrip().startswith(("```", "~~~"))
        if not in_code and line.startswith("|") and len(line) < _LONGEST:
            lines[number] = _DOLLARS.sub(lambda found: _BAR.sub(r"\\vert{}", found[0]), line)
    return "\n".join(lines)
