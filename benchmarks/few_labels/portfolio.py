"""Usage: python -m benchmarks.few_labels.portfolio [--table] [--part K/N]

The study that chose ``fit``'s portfolio of recipes. It sees development rows alone. Each arm
fine-tunes the small encoder with the least frozen loss, from its probe, for as many updates.
Every finished run is stored, and is not run again.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.few_labels.results import difference, markdown
from benchmarks.few_labels.sets import SETS, read_csv, write_csv
from benchmarks.few_labels.suites import FEW_SHOT_SETS, SUITES

RESULTS = Path(__file__).with_name("portfolio.jsonl")
BASELINE = "default"
METHODS = {
    BASELINE: "default",
    "none": "none",
    "MoReDropL": "moredropl:p=0.3",
    "light UniDrop": "unidrop:feature=0.05,structure=0,data=0.05",
    "MoReDrop": "moredrop:p=0.1",
    "R-Drop": "rdrop:p=0.1",
}
# Each draw of training rows has clean labels, or a share of wrong ones.
WRONG_BY_DRAW = {1: 0.0, 2: 0.15, 3: 0.0, 4: 0.15}
_DEV_ROWS = 500
_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 5, 30, 100


def with_wrong_labels(rows: list[Any], share: float, seed: int) -> list[Any]:
    """Give a share of the rows the label of another row, which differs from their own."""
    rng, rows = random.Random(seed), list(rows)
    labels = [label for _, label in rows]
    for i in rng.sample(range(len(rows)), round(share * len(rows))):
        rows[i] = rows[i][0], rng.choice([label for label in labels if label != labels[i]])
    return rows


def load_runs() -> list[dict[str, Any]]:
    return list(map(json.loads, RESULTS.read_text().splitlines())) if RESULTS.exists() else []


def run_arms(name: str, draw: int, folder: Path) -> None:
    """Score the frozen model and each arm on one draw of a set, and store what is new."""
    from torchdrop.scoring.calibration import fit_temperature, per_row_loss
    from torchdrop.settings import Settings
    from torchdrop.tasks import registry
    from torchdrop.training.evaluation import predict, scores_of
    from torchdrop.training.inputs import read
    from torchdrop.training.reporter import Reporter
    from torchdrop.training.session import train_in_memory
    from torchdrop.training.setup import set_up_on
    from torchdrop.training.workbench import Workbench

    done = {run["arm"] for run in load_runs() if (run["set"], run["draw"]) == (name, draw)}
    if not (arms := [arm for arm in ("frozen", *METHODS) if arm not in done]):
        return
    chosen = SETS[name]
    files = chosen.write(Path(os.environ["TORCHDROP_DATA"]), folder, False, draw)
    rows = with_wrong_labels(read_csv(files.train), WRONG_BY_DRAW[draw], draw)
    known = {part for _, label in rows for part in label.split(";")}
    scored = [row for row in read_csv(files.scored) if known.issuperset(row[1].split(";"))]
    given = Settings(
        model="",
        method=BASELINE,
        train=write_csv(files.train, rows),
        eval=write_csv(files.scored, scored[:_DEV_ROWS]),
        task="multilabel" if "multilabel" in chosen.flags else "classification",
        head="probe",
        seed=draw,
    )
    corpus = read(given)
    encoders = [e for e in registry.task_of(corpus).suggest_encoders(corpus)[0] if not e.is_large]
    benches = [Workbench(replace(given, model=e.name, prefix=e.prefix), corpus) for e in encoders]
    probes = {bench: bench.fit_probe(range(len(rows))) for bench in benches}
    bench, probe = min(probes.items(), key=lambda item: item[1].loss)
    usual = set_up_on(bench, bench.settings, probe)
    updates = min(max(_FEWEST_UPDATES, _EPOCHS * usual.steps_per_epoch), _MOST_UPDATES)
    for arm in arms:
        bench.reset()
        settings = replace(
            usual.settings,
            method=METHODS.get(arm, "none"),
            max_steps=updates,
            probe_temperature=None
            if arm == "frozen"
            else bench.task_model.defaults.probe_temperature,
        )
        setup, started = set_up_on(bench, settings, probe), time.process_time()
        steps = 0 if arm == "frozen" else train_in_memory(setup, Reporter())
        seconds, outputs = time.process_time() - started, predict(setup, setup.splits["eval"])
        temperature = fit_temperature(*outputs)
        answers = bench.task_model.answers(outputs, setup.splits["eval"])
        loss = per_row_loss(outputs.predictions / temperature, outputs.label_ids).mean()
        run = {"set": name, "draw": draw, "arm": arm, "encoder": settings.model, "updates": steps}
        measured = {
            "score": scores_of(corpus, answers)[chosen.metric],
            "loss": float(loss),
            "temperature": temperature,
            "seconds": seconds,
        }
        with RESULTS.open("a") as file:
            print(json.dumps(run | {k: round(v, 4) for k, v in measured.items()}), file=file)


def table(runs: list[dict[str, Any]]) -> str:
    """Return each arm's mean gain over the baseline. A set's draws count as one observation."""
    found = {(run["set"], run["draw"], run["arm"]): run for run in runs}
    lines = []
    for arm in ["frozen", *METHODS]:
        if arm == BASELINE:
            continue
        gains: dict[bool, dict[str, list[float]]] = {b: defaultdict(list) for b in (False, True)}
        costs = []
        for (name, draw, own), run in found.items():
            if own == arm and (base := found.get((name, draw, BASELINE))):
                gains[WRONG_BY_DRAW[draw] > 0][name].append(100 * (run["score"] - base["score"]))
                costs.append(run["seconds"] / base["seconds"])
        cells = [difference([np.mean(each) for each in by.values()]) for by in gains.values()]
        lines.append([arm, *cells, f"{np.median(costs):.1f}" if costs else "", str(len(costs))])
    return markdown(["Recipe", "Clean labels", "15% wrong", "Training time", "Runs"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="store_true", help="only print the stored scores")
    parser.add_argument("--part", default="1/1", help="run part K of N, beside the other parts")
    options = parser.parse_args()
    part, parts = map(int, options.part.split("/"))
    jobs = [(name, draw) for draw in WRONG_BY_DRAW for name in SUITES["peers"].sets]
    jobs.sort(key=lambda job: ((job[1] - 1) // 2, job[0] not in FEW_SHOT_SETS))
    for name, draw in [] if options.table else jobs[part - 1 :: parts]:
        with tempfile.TemporaryDirectory() as folder:
            run_arms(name, draw, Path(folder))
    print(table(load_runs()))


if __name__ == "__main__":
    main()
