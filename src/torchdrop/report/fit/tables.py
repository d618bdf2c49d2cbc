"""The tables of a model's mistakes, and of its thresholds. A fit and an evaluation share them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchdrop.report.columns import class_cells
from torchdrop.report.fit.metrics import span
from torchdrop.report.fit.reading import Analysis, Level, Mistake
from torchdrop.report.reading import known
from torchdrop.report.scale import Scale

_NOTHING = "(nothing)"

Bar = tuple[float, float, float]
"""An interval's low end, the score, and the high end, in percent of an axis."""


@dataclass(frozen=True)
class TitledTable:
    """A titled table. Its first ``words`` columns hold text, and the others numbers."""

    title: str
    caption: str
    titles: list[str]
    rows: list[list[str]]
    words: int = 1
    bars: list[Bar | None] | None = None


@dataclass(frozen=True)
class Listing:
    """A titled list of the user's rows. Each is a line about the row, then lines of its text."""

    title: str
    caption: str
    entries: list[list[str]]


def classes(analysis: Analysis) -> TitledTable:
    titles = ["Class", "Precision", "Recall", "F1", analysis["counted"].capitalize()]
    rows = list(map(class_cells, analysis["classes"]))
    return TitledTable("Classes, weakest first", "", titles, rows)


def confusions(analysis: Analysis) -> TitledTable:
    """Return the commonest pairs of a true label and a wrong answer."""
    rows = [
        [_label(pair["truth"]), _label(pair["predicted"]), f"{pair['count']:,}"]
        for pair in analysis["confusions"]
    ]
    return TitledTable("Commonest confusions", "", ["Labelled", "Predicted", "Times"], rows, 2)


def coverage(analysis: Analysis) -> TitledTable:
    """Return how many answers each threshold on confidence keeps, and how many are right."""
    caption = (
        "predict --abstain-below gives no answer where its confidence is below a threshold. A row "
        "with several labels or entities is right only if all of them are."
    )
    return thresholds("Answering only when sure", caption, analysis["coverage"])


def thresholds(title: str, caption: str, levels: Sequence[Level]) -> TitledTable:
    rows = [
        [
            f"{level['threshold']:g}",
            f"{level['share']:.0%}",
            "" if level["accuracy"] is None else f"{level['accuracy']:.1%}",
            span(level["interval"], Scale("", 100, ".1f")),
        ]
        for level in levels
    ]
    titles = ["Threshold", "Answered", "Right", "95% interval"]
    if all(level["accuracy"] is None for level in levels):
        return TitledTable(title, caption, titles[:2], [row[:2] for row in rows])
    scores = [(level["accuracy"], level["interval"]) for level in levels]
    return TitledTable(title, caption, titles, rows, bars=bars(scores))


def mistakes(analysis: Analysis) -> Listing:
    """Return the rows that are worth reading: confident mistakes, or else the largest errors."""
    where = f"Row numbers are those of {analysis['path']}."
    if analysis["worst"]:
        return Listing("Worst rows", where, list(map(_entry, analysis["worst"])))
    entries = list(map(_entry, analysis["mistakes"]))
    return Listing("Confident mistakes, which are often wrong labels", where, entries)


def _entry(mistake: Mistake) -> list[str]:
    row, truth, predicted = f"Row {mistake['row']}", mistake["truth"], mistake["predicted"]
    if mistake["error"] is not None and isinstance(truth, str):  # a text that the model writes
        written = [] if predicted is None else [f"Model: {predicted}"]
        return [row, mistake["input"], f"Reference: {truth}", *written]
    sure = f" (confidence {mistake['confidence']:.2f})" if known(mistake["confidence"]) else ""
    line = f"{row}: labelled {_label(truth)}, predicted {_label(predicted)}{sure}"
    return [line, mistake["input"]]


def _label(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return _NOTHING if value is None else str(value)


def bars(scores: list[tuple[float | None, list[float] | None]]) -> list[Bar | None]:
    """Place scores and their intervals on one axis that just holds them all."""
    ends = [end for score, interval in scores if known(score) for end in (score, *(interval or ()))]
    start = min(ends, default=0)
    length = max(ends, default=0) - start or 1
    placed: list[Bar | None] = []
    for score, interval in scores:
        if known(score):
            low, high = (100 * (end - start) / length for end in interval or (score, score))
            placed.append((low, 100 * (score - start) / length, high))
        else:
            placed.append(None)
    return placed
