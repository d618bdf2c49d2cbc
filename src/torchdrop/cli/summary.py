"""What a finished run prints."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchdrop.report.escaping import plain
from torchdrop.tasks import registry

_MOST_CLASSES = 20
_LONGEST_LABEL = 50


def print_summary(result: dict[str, Any], out: Path) -> None:
    """Print a run's scores and where it is saved, from the content of its ``result.json``."""
    task = registry.find(result["task"], result["modality"])
    decimals = {metric.name: metric.decimals for metric in task.metrics}

    def listed(scores: dict[str, float | None]) -> str:
        leading_first = sorted(scores.items(), key=lambda item: item[0] != result["metric"])
        return ", ".join(
            f"{name} undefined" if value is None else f"{name} {value:.{decimals[name]}f}"
            for name, value in leading_first
        )

    others = result["other_evals"]
    first_path = f" ({result['settings']['eval'][0]})" if others else ""
    lines = []
    if result.get("frozen_metrics"):
        lines.append(("Frozen", f"{listed(result['frozen_metrics'])} (on eval, before training)"))
    if result["metrics"]:
        lines.append(("Eval", listed(result["metrics"]) + first_path))
    lines += [("Eval", f"{listed(other['metrics'])} ({other['path']})") for other in others]
    if result["test_metrics"]:
        lines.append(("Test", listed(result["test_metrics"])))
    if result["metrics"] or result["test_metrics"]:
        lines += task.describe_result(result).items()
    else:
        lines.append(("Eval", "none, since --holdout 0 trained on every row"))
    if result["settings"]["keep"] == "best":
        step = f"step {result['kept_step']:,} of {result['steps']:,}"
        lines.append(("Kept", f"{step}, chosen on eval, so the eval score is optimistic"))
    lines += [("Time", f"{result['seconds']:,.0f} s"), ("Saved", str(out))]
    print()
    for topic, text in lines:
        print(f"{topic:<9} {plain(text)}")
    if result.get("per_class"):
        split = "eval" if result["metrics"] else "test"
        _print_classes(result["per_class"], f"{split} {task.counted}")


def _print_classes(classes: list[dict[str, Any]], counted: str) -> None:
    from torchdrop.report import layout

    shown = [row for row in classes if row["rows"]]
    print()
    if len(shown) > _MOST_CLASSES:
        print(f"The weakest {_MOST_CLASSES} of {len(shown):,} classes. result.json has them all.")
        shown = sorted(shown, key=lambda row: row["f1"])[:_MOST_CLASSES]
    scores = ("precision", "recall", "f1")
    rows = [
        [
            plain(row["label"])[:_LONGEST_LABEL],
            *(f"{row[name]:.3f}" for name in scores),
            f"{row['rows']:,}",
        ]
        for row in shown
    ]
    print(layout.table(["class", *scores, counted], rows, numeric=range(1, 5)))
