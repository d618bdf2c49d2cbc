"""Reads the Trainer's log: as the lines of history.jsonl, and for the best step."""

from __future__ import annotations

import math
from typing import Any

from torchdrop.scoring.metrics import Metric

_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


def history_lines(log: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge the log into one line per step."""
    lines: dict[int, dict[str, Any]] = {}
    for entry in log:
        if "train_runtime" in entry:  # the Trainer's closing summary
            continue
        line = lines.setdefault(entry["step"], {"step": entry["step"]})
        for name, value in entry.items():
            if name.endswith(_TIMINGS):
                continue
            # The Trainer's loss is a mean since the last line; the handle's is of this step.
            name = "mean_loss" if name == "loss" else name.removeprefix("torchdrop/")
            line[name] = value if value is None or math.isfinite(value) else None
    return list(lines.values())


def best_step(log: list[dict[str, Any]], metric: Metric) -> int | None:
    """Return the first step with the best eval score, or None if no score is defined."""
    key, sign = f"eval_{metric.name}", -1 if metric.lower_is_better else 1
    scored = [entry for entry in log if entry.get(key) is not None]
    return max(scored, key=lambda entry: sign * entry[key])["step"] if scored else None
