"""An evaluation's results as a file: CSV, Markdown or JSON, and its loss curve as SVG."""

import csv
import html
import io
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from app.chat.evaluation import Answer, Column, Results
from app.errors import UserError
from app.files import replacing

SUFFIXES = (".csv", ".md", ".json")
_MARKDOWN_SIGNS = re.compile(r"([\\`*_\[\]<>|&~$])")


def answer_at(column: Column, index: int) -> Answer:
    return column.answers[index] if index < len(column.answers) else Answer(error=column.error)


def loss_text(loss: float | None) -> str:
    return "" if loss is None else f"{loss:.4f}"


def _rows(results: Results) -> list[list[str]]:
    scored = any(case.expected for case in results.cases)
    replied = any(a.reply is not None or a.error for c in results.columns for a in c.answers)
    replied = replied or any(column.error for column in results.columns)

    def cells(reply: str, loss: str) -> list[str]:
        return [reply] * replied + [loss] * scored

    rows = [["prompt", *["expected"] * scored]]
    for column in results.columns:
        rows[0] += cells(column.contestant.label, f"{column.contestant.label} loss")
    for index, case in enumerate(results.cases):
        rows.append([case.prompt, *[case.expected or ""] * scored])
        for answer in (answer_at(column, index) for column in results.columns):
            text = " ".join(
                filter(None, [answer.reply, answer.error and f"[Error: {answer.error}]"])
            )
            rows[-1] += cells(text, loss_text(answer.loss))
    return rows


def as_csv(results: Results) -> str:
    def inert(cell: str) -> str:
        """A spreadsheet would run such a cell as a formula."""
        return (
            f"'{cell}" if cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r") else cell
        )

    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in row] for row in _rows(results))
    return text.getvalue()


def as_markdown(results: Results) -> str:
    def table(rows: list[list[str]]) -> str:
        cells = [
            ["<br>".join(_MARKDOWN_SIGNS.sub(r"\\\1", c).splitlines()) for c in r] for r in rows
        ]
        lines = [cells[0], ["---"] * len(cells[0]), *cells[1:]]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    losses = [
        [c.contestant.label, loss_text(c.loss)] for c in results.columns if c.loss is not None
    ]
    return table(_rows(results)) + ("\n" + table([["voice", "loss"], *losses]) if losses else "")


def as_json(results: Results) -> str:
    def voice(column: Column) -> dict[str, object]:
        point = column.contestant.checkpoint
        return {
            "name": column.contestant.label,
            "step": point and point.step,
            "loss": column.loss,
            "error": column.error,
            "answers": [asdict(answer) for answer in column.answers],
        }

    best = results.best_checkpoint
    document = {
        "prompts": [{"prompt": case.prompt, "expected": case.expected} for case in results.cases],
        "voices": list(map(voice, results.columns)),
        "best_checkpoint": best and best.name,
    }
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def check_table_path(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"{path.name} should end in one of {', '.join(SUFFIXES)}.")


def write_table(results: Results, path: Path) -> None:
    check_table_path(path)
    render = {".csv": as_csv, ".md": as_markdown, ".json": as_json}[path.suffix.lower()]
    with replacing(path) as scratch:
        # Without the byte-order mark, Excel reads a CSV in a legacy code page.
        scratch.write_bytes(render(results).encode("utf-8-sig" if render is as_csv else "utf-8"))


@dataclass(frozen=True)
class PlotPoint:
    name: str
    tick: str
    loss: float
    x: float  # from 0 to 1
    y: float  # from 0, for the highest loss, to 1
    is_best: bool


def plot_points(results: Results) -> list[PlotPoint]:
    """Place each checkpoint by its step. The final adapter stands one gap after the last."""
    curve, steps = results.curve, list[float]()
    for checkpoint, _ in curve:
        gap = steps[-1] - steps[-2] if len(steps) > 1 else 1
        steps.append(
            checkpoint.step if checkpoint.step is not None else max(steps, default=0) + gap
        )
    losses = [loss for _, loss in curve]

    def share(value: float, values: list[float]) -> float:
        return (value - min(values)) / span if (span := max(values) - min(values)) else 0.5

    return [
        PlotPoint(
            point.name,
            point.name if point.step is None else str(point.step),
            loss,
            share(step, steps),
            1 - share(loss, losses),
            point is results.best_checkpoint,
        )
        for (point, loss), step in zip(curve, steps, strict=True)
    ]


def as_svg(results: Results) -> str:
    points = [(70 + 540 * p.x, 50 + 230 * p.y, p) for p in plot_points(results)]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y, _ in points)
    marks, every = [], len(points) // 12 + 1
    for index, (x, y, point) in enumerate(points):
        fill = "#0b7d62" if point.is_best else "#fff"
        marks.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{fill}" stroke="#0b7d62"/>')
        if point.is_best or index % every == 0:
            marks.append(f'<text x="{x:.1f}" y="{y - 10:.1f}">{point.loss:.3f}</text>')
            marks.append(f'<text x="{x:.1f}" y="312">{html.escape(point.tick)}</text>')
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 340" font-family="sans-serif" '
        'font-size="12" text-anchor="middle"><rect width="680" height="340" fill="#fff"/>'
        '<text x="340" y="20" font-size="14">Loss by training step</text>'
        '<path d="M40 295H640" stroke="#ccc"/>'
        f'<polyline points="{line}" fill="none" stroke="#0b7d62" stroke-width="2"/>'
        f"{''.join(marks)}</svg>\n"
    )
