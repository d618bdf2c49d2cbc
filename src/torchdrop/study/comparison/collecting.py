"""Reads finished runs as the arms of a comparison."""

from __future__ import annotations

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from torchdrop.errors import TorchdropError
from torchdrop.scoring.answers import Answers, pack, pool, select, unpack
from torchdrop.storage import write_atomically
from torchdrop.study.comparison.plan import Plan
from torchdrop.study.comparison.statistics import pseudo_values
from torchdrop.study.comparison.verdicts import DIAGNOSTICS, Arm, Context, judge, mean
from torchdrop.tasks.metrics import LOWER_IS_BETTER, score_answers
from torchdrop.training.folder import ANSWERS, read_result

# A model has overfitted once its training loss is this share of its eval loss, or the latter rises.
_FITTED_SHARE, _RISEN = 1 / 3, 1.02


def collect(plan: Plan, out: Path) -> dict[str, Any]:
    """Return the content of ``comparison.json`` for the runs that have finished."""
    results = [r for run in plan.all_runs() if (r := read_result(run.path(out)))]
    has_test = bool(plan.settings["test"])
    arms = {
        name: _read_arm(plan, out, name, has_test) for name in plan.arms if name not in plan.same
    }
    for name, other in plan.same.items():
        arms[name] = replace(arms[other], method=name, same_as=other, errors={})
    for name, arm in arms.items():
        arm.published = plan.published.get(name)
    if not arms[plan.baseline].scores:
        errors = arms[plan.same.get(plan.baseline, plan.baseline)].errors.values()
        raise TorchdropError(
            f"No run of the baseline, {plan.baseline}, has a score, so there is nothing to compare "
            f"with. {next(iter(errors), 'Repeat the command that began it, to resume.')}"
        )
    split = "test" if has_test else "eval"
    rows = results[0]["rows"][split]
    if plan.folds and not has_test:
        folds = plan.runs(plan.baseline, int(next(iter(arms[plan.baseline].scores))))
        rows = sum(len(_read_answers(run.path(out))["eval"]["row"]) for run in folds)
    context = Context(
        metric=plan.metric,
        lower_is_better=plan.metric in LOWER_IS_BETTER,
        baseline=plan.baseline,
        seeds=plan.seeds,
        split="folds" if plan.folds and not has_test else split,
        rows=rows,
        distinct_rows=len(set(plan.copies)) if plan.copies else None,
        about=plan.about,
        notes=[
            *_caveats(plan, out, results),
            *_short_run_notes(plan, arms["default"].curves),
            *_other_eval_notes(plan, results),
            *_strength_notes(plan, results),
            *plan.notes,
            *_frozen_notes(plan, list(arms.values())),
        ],
        settings=plan.settings,
        versions=results[0]["versions"],
        rule=plan.rule,
    )
    comparison = judge([arms[name] for name in plan.arms], context)
    return comparison | {"best": _median_run(arms[comparison["recommended"]], plan, out)}


def _median_run(arm: Arm, plan: Plan, out: Path) -> dict[str, Any]:
    """Describe an arm's run with the median score, since its best one's would be optimistic.

    With an even number of seeds, the worse of the two middle runs is taken.
    """
    ranked = sorted(
        ((x, int(seed)) for seed, x in arm.scores.items()), reverse=plan.metric in LOWER_IS_BETTER
    )
    _, seed = ranked[(len(ranked) - 1) // 2]
    run = plan.runs(arm.method, seed)[0]
    answers = _read_answers(run.path(out))["test" if plan.settings["test"] else "eval"]
    return {
        "run": run.path(Path()).as_posix(),
        "seed": seed,
        "fold": run.fold,
        "score": score_answers(plan.metric, answers),
        "rows": len(answers["row"]),
    }


def single_run(folder: Path, result: dict[str, Any]) -> dict[str, Any]:
    """Return a run of ``torchdrop train`` as a comparison with one arm.

    Raises:
        TorchdropError: If the run was scored on no rows.
    """
    if not result["metrics"] and not result["test_metrics"]:
        raise TorchdropError(
            f"The run in {folder} has no score to report, since --holdout 0 trained on every row. "
            "Give such a run --test, or hold some rows out."
        )
    metric, seed, settings = result["metric"], result["seed"], result["settings"]
    split = "test" if result["test_metrics"] else "eval"
    arm = Arm(result["method"], diagnostics=result["diagnostics"][split])
    arm.curves = mean_curves([folder], metric)
    if (score := (result["test_metrics"] or result["metrics"])[metric]) is not None:
        arm.scores[seed] = score
    if split == "test" and result["metrics"] and result["metrics"][metric] is not None:
        arm.eval_scores[seed] = result["metrics"][metric]
    context = Context(
        metric=metric,
        lower_is_better=metric in LOWER_IS_BETTER,
        baseline=arm.method,
        seeds=[seed],
        split=split,
        rows=result["rows"][split],
        about={
            "Model": settings["model"],
            "Data": settings["train"],
            "Rows": ", ".join(f"{n:,} {name}" for name, n in result["rows"].items() if n),
            "Training": f"{result['steps']:,} steps, lr {settings['lr']:g}, {result['device']}, "
            f"{settings['precision']}, {result['seconds']:,.0f} s",
        },
        notes=_selection_bias_notes(settings),
        per_class=result.get("per_class"),
        settings=settings,
        versions=result["versions"],
    )
    return judge([arm], context)


def _read_arm(plan: Plan, out: Path, name: str, has_test: bool) -> Arm:
    arm, finished, diagnostics = Arm(name), [], []
    for seed in plan.seeds:
        runs = plan.runs(name, seed)
        folders = [run.path(out) for run in runs]
        results = [result for folder in folders if (result := read_result(folder))]
        if len(results) < len(runs):
            if failure := next(filter(None, (run.read_failure(out) for run in runs)), None):
                arm.errors[seed] = failure.error
            continue
        answers = [_read_answers(folder) for folder in folders]
        on_eval = pool([splits["eval"] for splits in answers])
        judged = [splits["test"] for splits in answers] if has_test else [on_eval]
        scores = [score_answers(plan.metric, one) for one in (on_eval, *judged)]
        if None in scores[1:]:
            arm.errors[seed] = f"Its {plan.metric} is undefined: every prediction is the same."
            continue
        arm.scores[seed] = float(np.mean(np.array(scores[1:])))
        if has_test and scores[0] is not None:
            arm.eval_scores[seed] = scores[0]
        by_row = [row_scores(plan.metric, one, plan.copies) for one in judged]
        if all(one is not None for one in by_row):
            arm.row_scores[seed] = np.mean(by_row, axis=0)
        arm.seconds[seed] = sum(result["train_seconds"] for result in results)
        diagnostics += [result["diagnostics"]["test" if has_test else "eval"] for result in results]
        finished += folders
    arm.diagnostics = {key: mean(one[key] for one in diagnostics) for key in DIAGNOSTICS}
    arm.curves = mean_curves(finished, plan.metric, bool(plan.settings.get("patience")))
    return arm


def _read_answers(folder: Path) -> dict[str, Answers]:
    try:
        return unpack(folder / ANSWERS)
    except (OSError, ValueError, EOFError, BadZipFile):
        raise _damaged(folder / ANSWERS) from None


def renumber(folder: Path, numbers: list[int]) -> None:
    """Give a finished fold's eval rows the numbers by which the other folds will be joined to it.

    Earlier releases counted the lines of a CSV file, and a cell may have several.
    """
    answers = _read_answers(folder)
    if answers["eval"]["row"].tolist() != numbers:
        answers["eval"]["row"] = np.array(numbers)
        write_atomically(folder / ANSWERS, pack(answers))


def _damaged(file: Path) -> TorchdropError:
    return TorchdropError(
        f"{file} is missing or damaged. Delete its folder, and repeat the command to run it again."
    )


def row_scores(metric: str, answers: Answers, copies: list[int] | None) -> Any:
    return pseudo_values(
        lambda kept: score_answers(metric, select(answers, kept)), len(answers["row"]), copies
    )


def mean_curves(
    folders: list[Path], metric: str, may_stop_early: bool = False
) -> dict[str, list[Any]] | None:
    """Return the training curves, averaged over the runs at each evaluation.

    Where runs may stop early, the curves end with the shortest.
    """
    keys = {"step": "step", "eval_score": f"eval_{metric}", "eval_loss": "eval_loss"}
    keys |= {name: f"probe_{name}" for name in ("dense_loss", "sub_loss", "gap")}
    runs = [[line for line in read_history(folder) if "eval_loss" in line] for folder in folders]
    # Folds may differ by a step, and an earlier release evaluated more often.
    fewest = min(runs, key=len, default=[])
    if may_stop_early:
        runs = [run[: len(fewest)] for run in runs]
    points = [[_nearest(run, line["step"] / fewest[-1]["step"]) for run in runs] for line in fewest]
    curves = {name: [mean(x.get(key) for x in at) for at in points] for name, key in keys.items()}
    return curves if points else None


def _nearest(lines: list[dict[str, Any]], share: float) -> dict[str, Any]:
    """Return the line that is nearest to a share of the way through its run."""
    return min(lines, key=lambda line: abs(line["step"] / lines[-1]["step"] - share))


def read_history(folder: Path) -> list[dict[str, Any]]:
    try:
        return list(map(json.loads, (folder / "history.jsonl").read_bytes().splitlines()))
    except (OSError, ValueError):
        raise _damaged(folder / "history.jsonl") from None


def _caveats(plan: Plan, out: Path, results: list[dict[str, Any]]) -> list[str]:
    notes, runs = _selection_bias_notes(plan.settings), plan.all_runs()
    failed = sum(run.read_failure(out) is not None for run in runs)
    if left := len(runs) - len(results) - failed:
        notes.append(
            f"{left:,} of {len(runs):,} runs have not finished. Repeat the command that began "
            "them, to resume."
        )
    if plan.left_out:
        flags = " ".join(f"--method {shlex.quote(arm)}" for arm in plan.left_out)
        notes.append(f"--budget left no time for some arms. To add them, repeat with {flags}.")
    setups = {(r["device"], r["threads"], r["settings"]["precision"]) for r in results}
    if len(setups) > 1 or any(r["versions"] != results[0]["versions"] for r in results):
        notes.append(
            "The runs differ in device, threads, precision or library versions, so their costs "
            "do not compare well."
        )
    return notes


def _short_run_notes(plan: Plan, curves: dict[str, list[Any]] | None) -> list[str]:
    """Warn if the untouched model never overfits, since noise then only slows its learning."""
    held_out = [x for x in curves["eval_loss"] if x is not None] if curves else []
    trained = curves["dense_loss"][-1] if curves else None
    if not held_out or trained is None:
        return []
    if trained < _FITTED_SHARE * held_out[-1] or held_out[-1] > _RISEN * min(held_out):
        return []
    patience = "--patience, and " if plan.settings.get("patience") else ""
    return [
        "These runs may be too short for a regulariser to matter. The untouched model had not "
        f"overfitted: its loss was still {trained:.3g} on training rows, against "
        f"{held_out[-1]:.3g} on eval rows, where it had not begun to rise. Until then, noise only "
        f"slows learning. Raise {patience}--epochs or --max-steps, in another --out."
    ]


def _other_eval_notes(plan: Plan, results: list[dict[str, Any]]) -> list[str]:
    """Give each arm's mean, with no verdict, on further eval sets such as MNLI's second."""
    notes = []
    for i, other in enumerate(results[0]["other_evals"]):
        means = []
        for arm in plan.arms:
            runs = (result for result in results if result["method"] == arm)
            score = mean(run["other_evals"][i]["metrics"][plan.metric] for run in runs)
            if score is not None:
                means.append(f"{arm} {score:.4g}")
        notes.append(f"Mean {plan.metric} on {other['path']}: {'; '.join(means)}.")
    return notes


def _strength_notes(plan: Plan, results: list[dict[str, Any]]) -> list[str]:
    if plan.settings.get("strength") is None:
        return []
    means = {
        arm: mean(result["strength"] for result in results if result["method"] == arm)
        for arm in plan.arms
    }
    listed = "; ".join(f"{arm} {value:.3g}" for arm, value in means.items() if value is not None)
    return [f"--strength multiplied the rates. Its mean for each arm: {listed}."] if listed else []


def _frozen_notes(plan: Plan, arms: list[Arm]) -> list[str]:
    """Give the frozen model's score, and say what to do if no arm reaches it."""
    score = (plan.frozen or {}).get(plan.metric)
    if score is None:
        return []
    note = f"For reference, a linear head on the frozen model has {plan.metric} {score:.4g}."
    sign = -1 if plan.metric in LOWER_IS_BETTER else 1
    means = (mean(arm.scores.values()) for arm in arms)
    if all(sign * score > sign * other for other in means if other is not None):
        start = "" if plan.settings["head"] == "probe" else "start from it with --head probe, or "
        note += f" That is ahead of every arm, so {start}let `torchdrop fit` find the best recipe."
    return [note]


def _selection_bias_notes(settings: dict[str, Any]) -> list[str]:
    if settings["keep"] == "best" and not settings["test"]:
        return ["--keep best chose each run's step on these rows, so the scores are optimistic."]
    return []
