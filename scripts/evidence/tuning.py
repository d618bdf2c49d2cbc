"""Scores each setting of each method on development rows, and keeps the scores in one file a study.

Usage: python -m scripts.evidence.tuning STUDY ...
"""

from __future__ import annotations

import json
import shlex
import sys
import tempfile
from pathlib import Path

from scripts.evidence.designs import DESIGNS
from scripts.evidence.samples import write_samples
from torchdrop.cli import main
from torchdrop.study.comparison.arms import expand

TUNING = Path(__file__).parents[2] / "docs" / "evidence" / "tuning"
SEED = 100
"""No comparison uses it, so a setting that was lucky with this seed gains nothing by that."""


def scores(name: str) -> dict[str, float]:
    file = TUNING / f"{name}.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def chosen(name: str) -> dict[str, str]:
    """Return each method's best setting. A tie goes to the one listed first."""
    found = scores(name)
    methods = DESIGNS[name].methods
    return {method: max(expand(sweep), key=found.__getitem__) for method, sweep in methods.items()}


def tune(name: str) -> None:
    """Run the settings that have no score yet."""
    design = DESIGNS[name]
    write_samples()
    flags = shlex.split(" ".join([*design.flags, design.tuning, f"--seed {SEED} --split-seed 0"]))
    TUNING.mkdir(exist_ok=True)
    for spec in (spec for sweep in design.methods.values() for spec in expand(sweep)):
        if spec in scores(name):
            continue
        with tempfile.TemporaryDirectory() as out:
            if status := main(["train", *flags, "--method", spec, "--out", out]):
                sys.exit(status)
            result = json.loads(Path(out, "result.json").read_bytes())
        score = (result["test_metrics"] or result["metrics"])[result["metric"]]
        text = json.dumps(scores(name) | {spec: round(score, 4)}, indent=2)
        (TUNING / f"{name}.json").write_text(f"{text}\n", "utf-8")


if __name__ == "__main__":
    for study in sys.argv[1:]:
        tune(study)
