"""Formats the tables' cells, which the terminal, Markdown, LaTeX and HTML share."""

from __future__ import annotations

from dataclasses import dataclass

from torchdrop.report.escaping import plain
from torchdrop.report.reading import ArmResult, ClassScores, Results, interval_of, is_single, known
from torchdrop.report.scale import TIMES, Scale, scale_of

CHOSEN = "†"
VERDICT_SIGNS = {"better": "▲", "worse": "▼"}


@dataclass(frozen=True)
class TextColumn:
    key: str
    title: str
    cells: list[str]

    @property
    def numeric(self) -> bool:
        return self.key not in ("method", "verdict")

    @property
    def secondary(self) -> bool:
        """Whether it moves to a second table where one would be too wide."""
        return self.key in ("eval_mean", "published", "log_loss", "calibration_error", "shift")


def columns_of(comparison: Results) -> list[TextColumn]:
    """Return the Method column, then each column that some arm has a value for."""
    arms, scale = comparison["arms"], scale_of(comparison)
    others = arms[1:]
    level = f"{percent(comparison['confidence'])} interval"
    methods = [plain(arm["method"]) + (f" {CHOSEN}" if arm["chosen"] else "") for arm in arms]
    columns = [
        TextColumn("mean", plain(scale.title), [_score(arm, scale) for arm in arms]),
        TextColumn(
            "difference", "Difference", ["", *(scale.signed(a["difference"]) for a in others)]
        ),
        TextColumn("interval", level, ["", *(_interval(arm, scale) for arm in others)]),
    ]
    if not is_single(comparison):
        costs = [f"{arm['cost']:.2f}{TIMES}" if known(arm["cost"]) else "" for arm in arms]
        columns.append(TextColumn("verdict", "Verdict", [verdict_of(arm) for arm in arms]))
        columns.append(TextColumn("cost", "Cost", costs))
    columns += [
        TextColumn("eval_mean", "Eval", [scale.score(arm["eval_mean"]) for arm in arms]),
        TextColumn("published", "Published", [scale.score(arm["published"]) for arm in arms]),
        TextColumn("log_loss", "Log loss", [_measure(arm["log_loss"]) for arm in arms]),
        TextColumn(
            "calibration_error", "ECE", [_measure(arm["calibration_error"]) for arm in arms]
        ),
        TextColumn("shift", "Shift", [_measure(arm["shift"]) for arm in arms]),
    ]
    return [TextColumn("method", "Method", methods), *(c for c in columns if any(c.cells))]


def split_in_two(columns: list[TextColumn]) -> list[list[TextColumn]]:
    """Split the columns into the main table and, if there are any, the secondary columns."""
    second = [column for column in columns if column.secondary]
    first = [column for column in columns if not column.secondary]
    return [first, [columns[0], *second]] if second else [first]


def rows_of(columns: list[TextColumn]) -> list[tuple[str, ...]]:
    return list(zip(*(column.cells for column in columns), strict=True))


def class_cells(scores: ClassScores) -> list[str]:
    """Return a class's label, precision, recall, F1 and number of rows."""
    measures = scores["precision"], scores["recall"], scores["f1"]
    return [scores["label"], *map(_measure, measures), f"{scores['rows']:,}"]


def verdict_of(arm: ArmResult) -> str:
    return arm["verdict"] if known(arm["mean"]) or arm["verdict"] == "baseline" else "no score"


def percent(share: float) -> str:
    return f"{share * 100:g}%"


def _score(arm: ArmResult, scale: Scale) -> str:
    mean, spread = scale.score(arm["mean"]), scale.score(arm["std"])
    if mean and spread:
        mean += f" ± {spread}"
    seeds = sum(map(known, arm["scores"]))
    return f"(n={seeds}) {mean}" if mean and seeds < len(arm["scores"]) else mean


def _interval(arm: ArmResult, scale: Scale) -> str:
    interval = interval_of(arm)
    return f"[{', '.join(map(scale.signed, interval))}]" if interval else ""


def _measure(value: float | None) -> str:
    if not known(value):
        return ""
    return f"{value:.3f}" if abs(value) < 1e4 else f"{value:.2e}"
