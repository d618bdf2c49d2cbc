"""What a finished run prints."""

from __future__ import annotations

from pathlib import Path
from typing import Any

_MOST_CLASSES = 20


def print_summary(result: dict[str, Any], out: Path) -> None:
    print()
    others = result["other_evals"]
    _print_scores("Eval", result["metrics"], result, others and result["settings"]["eval"][0])
    for other in others:
        _print_scores("Eval", other["metrics"], result, other["path"])
    if result["test_metrics"]:
        _print_scores("Test", result["test_metrics"], result, None)
    if "bleu_signature" in result:
        print(f"{'BLEU':<9} {result['bleu_signature']}, beam {result['settings']['beams']}")
    if result["settings"]["keep"] == "best":
        print(
            f"{'Kept':<9} step {result['kept_step']:,} of {result['steps']:,}, "
            "chosen on eval, which flatters the eval score"
        )
    print(f"{'Time':<9} {result['seconds']:,.0f} s")
    print(f"{'Saved':<9} {out}")
    if result.get("per_class"):
        _print_classes(result["per_class"])


def _print_scores(split: str, scores: dict[str, Any], result: dict[str, Any], path: Any) -> None:
    digits = 2 if result["task"] == "translation" else 4
    names = sorted(scores, key=lambda name: name != result["metric"])
    shown = ("undefined" if scores[n] is None else f"{scores[n]:.{digits}f}" for n in names)
    line = ", ".join(map(" ".join, zip(names, shown, strict=True)))
    print(f"{split:<9} {line}" + (f" ({path})" if path else ""))


def _print_classes(classes: list[dict[str, Any]]) -> None:
    shown = [row for row in classes if row["rows"]]
    print()
    if len(shown) > _MOST_CLASSES:
        print(f"The weakest {_MOST_CLASSES} of {len(shown):,} classes. result.json has them all.")
        shown = sorted(shown, key=lambda row: row["f1"])[:_MOST_CLASSES]
    labels = [" ".join(row["label"].split())[:50] for row in shown]
    width = max(map(len, ["class", *labels]))
    print(f"{'class':<{width}}  precision  recall     f1  eval rows")
    for label, row in zip(labels, shown, strict=True):
        scores = f"{row['precision']:>9.3f}  {row['recall']:>6.3f}  {row['f1']:>5.3f}"
        print(f"{label:<{width}}  {scores}  {row['rows']:>9,}")
