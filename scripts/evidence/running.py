"""Does a study's runs, one at a time, and keeps each one's scores as soon as it has finished."""

from __future__ import annotations

import json
import shlex
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scripts.evidence.designs import DESIGNS, TUNING_SEED
from torchdrop.cli import main
from torchdrop.scoring.answers import Answers, unpack
from torchdrop.study.comparison.arms import expand
from torchdrop.study.comparison.collecting import mean_curves, row_scores
from torchdrop.training.folder import ANSWERS, read_result

RESULTS = Path(__file__).parents[2] / "docs" / "evidence"
_UNRECORDED = Path("runs/evidence/unrecorded")


def read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def add(file: Path, key: str, value: Any) -> None:
    """Add an entry on a line of its own, with five digits for each number."""
    value = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = [f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in (read(file) | {key: value}).items()]
    file.parent.mkdir(exist_ok=True)
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def tuning_file(name: str) -> Path:
    return RESULTS / "tuning" / f"{name}.json"


def runs_file(name: str, seed: int) -> Path:
    return RESULTS / "runs" / f"{name}-{seed}.json"


def timing_file(name: str) -> Path:
    return RESULTS / "timing" / f"{name}.json"


def settings_of(sweep: str) -> list[str]:
    return expand(sweep) if "/" in sweep else sweep.split(" | ")


def chosen(name: str) -> dict[str, str]:
    """Return each method's best setting on development rows. A tie goes to the one listed first."""
    scores, best = read(tuning_file(name)), {}
    for method, sweep in DESIGNS[name].methods.items():
        settings = settings_of(sweep)
        best[method] = max(settings, key=scores.__getitem__) if len(settings) > 1 else sweep
    return best


@contextmanager
def trained(*flags: str, seed: int) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Run ``torchdrop train``, and yield its folder and result. All seeds share their rows.

    The folder is deleted only when the block has ended, so a run that was stopped resumes.
    """
    command = " ".join([*flags, f"--seed {seed} --split-seed 0"])
    out = _UNRECORDED / f"{zlib.crc32(command.encode()):08x}"
    if not read_result(out) and (status := main(["train", *shlex.split(command), f"--out={out}"])):
        raise SystemExit(status)
    yield out, read_result(out)
    shutil.rmtree(out)


def tune(name: str) -> None:
    design = DESIGNS[name]
    sweeps = [settings_of(sweep) for sweep in design.methods.values()]
    for spec in (spec for sweep in sweeps if len(sweep) > 1 for spec in sweep):
        if spec not in read(tuning_file(name)):
            flags = (*design.flags, design.tuning, f"--method {spec}")
            with trained(*flags, seed=TUNING_SEED) as (_, result):
                scores = result["test_metrics"] or result["metrics"]
                add(tuning_file(name), spec, scores[result["metric"]])


def run(name: str, seed: int) -> None:
    """Do the runs of one seed that are missing."""
    design, file = DESIGNS[name], runs_file(name, seed)
    for spec in chosen(name).values():
        if spec in read(file):
            continue
        with trained(*design.flags, design.final, f"--method {spec}", seed=seed) as (out, result):
            answers = unpack(out / ANSWERS)
            record = {
                "metric": result["metric"],
                "seconds": result["train_seconds"],
                "precision": result["settings"]["precision"],
                "curves": mean_curves([out], result["metric"]),
                **_scores_on("test", answers, result),
                "eval": _scores_on("eval", answers, result),
            }
            add(file, spec, record)


def time_methods(name: str, seed: int) -> None:
    """Time a short run of each method, and keep all of a seed's times or none."""
    design, file, seconds = DESIGNS[name], timing_file(name), {}
    if design.timing and str(seed) not in read(file):
        for spec in chosen(name).values():
            flags = (*design.flags, design.timing, f"--method {spec}")
            with trained(*flags, seed=seed) as (_, result):
                seconds[spec] = result["train_seconds"]
        add(file, str(seed), seconds)


def _scores_on(split: str, answers: dict[str, Answers], result: dict[str, Any]) -> dict[str, Any]:
    metric = result["metric"]
    return {
        "rows": result["rows"][split],
        "score": result["test_metrics" if split == "test" else "metrics"][metric],
        "diagnostics": result["diagnostics"][split],
        "row_scores": row_scores(metric, answers[split], None).tolist(),
    }
