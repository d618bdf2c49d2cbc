"""Reads a study's stored scores, and compares its methods as ``torchdrop compare`` does."""

from __future__ import annotations

from typing import Any

import numpy as np

from scripts.evidence import pruning
from scripts.evidence.designs import DESIGNS
from scripts.evidence.running import RESULTS, chosen, read, runs_file, timing_file
from scripts.evidence.studies import STUDIES
from torchdrop.study.comparison.verdicts import DIAGNOSTICS, Arm, Context, judge, mean


def specs(name: str) -> dict[str, str]:
    """Return what each method of a study ran, by the method's name in the tables."""
    if name in STUDIES:
        return {arm["method"]: arm["method"] for arm in compared(name)["arms"]}
    return {label: label for label in pruning.LABELS} if name == "prune" else chosen(name)


def runs(name: str) -> dict[str, list[dict[str, Any]]]:
    """Return each method's record for each seed. A study with a run missing is a KeyError."""
    seeds = range(pruning.SEEDS if name == "prune" else DESIGNS[name].seeds)
    files = [read(runs_file(name, seed)) for seed in seeds]
    if name in DESIGNS and DESIGNS[name].timing:
        timed = read(timing_file(name))
        for seed, file in enumerate(files):
            for spec, seconds in timed[str(seed)].items():
                file[spec]["seconds"] = seconds
    return {method: [file[spec] for file in files] for method, spec in specs(name).items()}


def _arm(method: str, records: list[dict[str, Any]]) -> Arm:
    arm = Arm(method)
    for seed, record in enumerate(records):
        arm.scores[seed], arm.seconds[seed] = record["score"], record["seconds"]
        arm.row_scores[seed] = np.array(record["row_scores"])
    if curves := records[0].get("curves"):
        arm.curves = {
            key: [mean(at) for at in zip(*(r["curves"][key] for r in records), strict=True)]
            for key in curves
        }
        arm.diagnostics = {key: mean(r["diagnostics"][key] for r in records) for key in DIAGNOSTICS}
    return arm


def compared(name: str, baseline: str | None = None) -> dict[str, Any]:
    """Return a study as ``comparison.json`` has it, against its own baseline or another method."""
    if name in STUDIES:
        return _stored(read(RESULTS / f"{name}.json"), baseline)
    records = runs(name)
    baseline = baseline or (pruning.LABELS[0] if name == "prune" else DESIGNS[name].baseline)
    first, seeds = records[baseline][0], list(range(len(records[baseline])))
    context = Context(first["metric"], False, baseline, seeds, "test", first["rows"])
    arms = [_arm(*item) for item in records.items()]
    result = judge(arms, context, arms_are_specs=False)
    for arm in result["arms"]:
        arm["chosen"] = None  # names that differ in a number are no sweep here
    return result


def _stored(result: dict[str, Any], baseline: str | None) -> dict[str, Any]:
    """The file has no scores by row, so against another baseline only the seeds count."""
    if baseline in (None, result["baseline"]):
        return result
    costs = {arm["method"]: arm["cost"] for arm in result["arms"]}
    arms = [
        Arm(arm["method"], dict(enumerate(arm["scores"])), seconds={0: costs[arm["method"]]})
        for arm in result["arms"]
    ]
    seeds = list(range(len(result["seeds"])))
    context = Context(result["metric"], False, baseline, seeds, result["split"], result["rows"])
    return judge(arms, context)


def arm_of(comparison: dict[str, Any], method: str) -> dict[str, Any]:
    return next(arm for arm in comparison["arms"] if arm["method"] == method)


def in_points(comparison: dict[str, Any], arm: dict[str, Any]) -> tuple[str, str]:
    """Return an arm's difference and its interval, in points of BLEU or of a hundred."""
    scale = 1 if comparison["metric"] == "bleu" else 100
    ends = ", ".join(f"{scale * end:+.1f}" for end in arm["interval"] or ())
    return f"{scale * arm['difference']:+.1f}", f"[{ends}]" if ends else ""
