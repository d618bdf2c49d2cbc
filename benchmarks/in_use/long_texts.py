"""Whether reading IMDb's reviews whole beats cutting them at 128 tokens."""

from __future__ import annotations

from pathlib import Path

import torchdrop as td
from benchmarks.few_labels.results import markdown
from benchmarks.in_use.shared import MINILM, Run, over_rows, with_interval
from torchdrop.scoring.answers import unpack

CASES = [{"model": MINILM, "fine_tune": False}, {"model": None, "fine_tune": True}]
_ARMS = {"whole": {}, "cut": {"max_length": 128}}


def measure(data: Path, work: Path, model: str | None, fine_tune: bool) -> Run:
    right, found, flags = {}, {}, {"test": data / "imdb" / "test", "budget": "5m"}
    for arm, own in _ARMS.items():
        result = td.study.fit(
            data / "imdb" / "train",
            model=model,
            fine_tune=fine_tune,
            out=work / arm,
            **flags,
            **own,
        )
        answers = unpack(work / arm / "answers.npz")["test"]
        right[arm] = 100 * (answers["predicted"] == answers["truth"])
        found[arm] = [right[arm].mean(), result["fit"]["seconds"], result["ladder"][-1]["detail"]]
    gains = right["whole"] - right["cut"]
    return found | {"lead": over_rows(lambda rows: gains[rows].mean(), len(gains))}


def table(runs: list[Run]) -> str:
    rows = [
        [
            (run["model"] or "`fit`'s choice").rpartition("/")[2],
            "as time allows" if run["fine_tune"] else "no",
            *(f"{run[arm][0]:.1f}" for arm in _ARMS),
            with_interval(run["lead"]),
            " / ".join(f"{run[arm][1]:.0f}" for arm in _ARMS),
        ]
        for run in runs
    ]
    return markdown(["Encoder", "Fine-tuned", "Whole", "Cut at 128", "Lead", "Seconds"], rows)
