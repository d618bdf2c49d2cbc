"""Scores a finished model, and states how it was chosen, as ``result.json`` holds that."""

from __future__ import annotations

import random
from dataclasses import dataclass, field, replace

import torch

from torchdrop.data.copies import copy_groups
from torchdrop.data.examples import Examples
from torchdrop.report.fit.analysis import analyse
from torchdrop.report.fit.reading import CurvePoint, EncoderScore, Fit, LadderStep, Reference
from torchdrop.scoring.answers import Answers
from torchdrop.scoring.calibration import calibration, per_row_metrics
from torchdrop.scoring.intervals import score_interval
from torchdrop.study.fitting.candidate import Candidate
from torchdrop.study.fitting.novelty import measure_novelty
from torchdrop.study.fitting.problem import Problem
from torchdrop.study.fitting.recipes import FINAL, FINE_TUNED, FROZEN, REGULARISED, UNLABELLED
from torchdrop.study.fitting.refit import FinalModel
from torchdrop.study.fitting.search import Search
from torchdrop.study.fitting.trials import Trial
from torchdrop.tasks.metrics import find_metric
from torchdrop.training.evaluation import SplitResult, predict, scores_of, split_result
from torchdrop.training.row_files import HELD_OUT, NOVELTY, pack_held_out
from torchdrop.training.session import TrainingResult
from torchdrop.training.setup import Setup


@dataclass(frozen=True)
class FittedModel:
    """A model in memory, which ``setup`` holds, with all that a run folder says of it."""

    setup: Setup
    trained: TrainingResult
    ladder: list[LadderStep]
    fit: Fit
    is_fallback: bool
    """Whether it stands in for a model that there was no time to train."""
    files: dict[str, bytes] = field(default_factory=dict)
    """What ``review`` and novelty need, by the file's name."""


def early_result(problem: Problem, final: FinalModel) -> FittedModel:
    """Describe a frozen model that is saved while the fit goes on."""
    trial = final.trial
    ladder = [_step(problem, FROZEN, trial, trial.seconds, final.detail, kept=True)]
    return _fitted(problem, final, ladder, [encoder_score(problem, trial)])


def final_result(
    search: Search,
    final: FinalModel,
    encoders: list[EncoderScore],
    reference: Reference | None,
    curve: list[tuple[int, Trial]],
) -> FittedModel:
    """Describe the model that is kept, and score it on the test rows if there are any."""
    problem, tested = search.best.problem, _test(search.candidate(final.recipe), final.setup)
    _note_what_was_left_out(search, final, encoders)
    fitted = _fitted(problem, final, _ladder(search, final), encoders, tested)
    fit = fitted.fit
    fit["finished"], fit["reference"] = True, reference
    fit["trials"] = sum(trial.recipe.method is not None for trial in search.trials)
    fit["optimistic"] = not tested and max(len(search.trials), len(encoders)) > 1
    last = _step(problem, FINAL, None, final.seconds, final.detail, kept=True)
    if tested or final.trial.recipe == final.recipe:
        last["score"], last["interval"] = fit["score"], fit["interval"]
    fitted.ladder.append(last)
    fit["learning_curve"] = [_point(problem, rows, trial) for rows, trial in curve]
    if measured := measure_novelty(search.candidate(final.recipe), final):
        fitted.files[NOVELTY], fit["novelty"] = measured
    trial, task_model = final.trial, final.setup.task_model
    if trial.recipe.method and not task_model.generates:
        held_out = problem.train.select(trial.rows)
        fitted.files[HELD_OUT] = pack_held_out(held_out, task_model.lines(trial.outputs))
    return fitted


def _test(candidate: Candidate, setup: Setup) -> tuple[Examples, SplitResult] | None:
    """Score the test rows, or as large a random sample of them as there is time for."""
    problem, examples = candidate.problem, setup.corpus.splits.get("test")
    if examples is None:
        return None
    seconds = problem.clock.left + problem.grace / 2
    count = min(len(examples), max(1, int(seconds / max(candidate.row_seconds, 1e-9))))
    rows = sorted(random.Random(problem.split_seed).sample(range(len(examples)), count))
    split = setup.splits["test"].select(rows)
    outputs = predict(setup, split, lambda: problem.clock.left < -2 * problem.grace)
    if outputs is None or count < len(examples):
        problem.note(
            f"There was time to score {count if outputs else 0:,} of the {len(examples):,} test "
            "rows. Pass a larger --budget."
        )
    return outputs and (examples.select(rows), split_result(setup, split, outputs))


def _note_what_was_left_out(
    search: Search, final: FinalModel, encoders: list[EncoderScore]
) -> None:
    problem, recipes = search.best.problem, [final.recipe, *(t.recipe for t in search.trials)]
    wanted = search.candidate(final.recipe).updates(final.recipe) if final.updates else 0
    if problem.has_fixed_length and final.updates < wanted:
        problem.note(
            f"Time ran out after {final.updates:,} of {wanted:,} updates. Pass a larger --budget."
        )
    was_tried = any(recipe.unlabelled and recipe.method for recipe in recipes)
    if problem.corpus.unlabelled and not (was_tried or final.recipe.unlabelled):
        more = " A larger --budget may fine-tune on them." if problem.fine_tune else ""
        problem.note(f"The unlabelled rows were not used.{more}")
    tried = {*(recipe.model for recipe in recipes), *(each["model"] for each in encoders)}
    for name in [name for name in problem.models if name not in tried]:
        problem.note(f"{name} was not tried. Pass it alone, or a larger --budget.")


def _fitted(
    problem: Problem,
    final: FinalModel,
    ladder: list[LadderStep],
    encoders: list[EncoderScore],
    tested: tuple[Examples, SplitResult] | None = None,
) -> FittedModel:
    setup, trial, seconds = final.setup, final.trial, round(problem.clock.spent, 1)
    corpus, examples = setup.corpus, problem.train.select(trial.rows)
    diagnostics = None
    if corpus.classes is not None:
        diagnostics = calibration(per_row_metrics(*map(torch.as_tensor, trial.outputs)))
        diagnostics["shift"] = None
    held_out = SplitResult(scores_of(corpus, trial.answers), trial.answers, diagnostics)
    # A run's `metrics` are its own model's, and another model's may not stand in for them.
    is_own = trial.recipe == final.recipe
    splits = {"eval": held_out} if is_own else {}
    own_score, own_interval = _score(problem, trial)
    score, interval, scored = own_score, own_interval, held_out
    if tested:
        examples, scored = tested
        splits["test"] = scored
        score, interval = _scored(problem, scored.answers, copy_groups(examples))
    fit: Fit = {
        "finished": False,
        "budget": problem.clock.budget,
        "seconds": seconds,
        "model_reason": None if problem.models else _reason(problem, encoders),
        "score": score,
        "interval": interval,
        "scored_on": "test" if tested else "held-out",
        "scored_rows": len(examples),
        "optimistic": False,
        "held_out_rows": len(trial.rows),
        "held_out_step": trial.recipe.step,
        "held_out_score": own_score,
        "held_out_interval": own_interval,
        "encoders": encoders,
        "reference": None,
        "temperature": final.temperature,
        "threshold": trial.threshold,
        "calibration_error": None,
        "trials": 0,
        "notes": problem.notes,
        "analysis": analyse(corpus, examples, scored.answers),
    }
    if tested or is_own:
        fit["calibration_error"] = (scored.diagnostics or {}).get("calibration_error")
    strength = setup.settings.strength
    trained = TrainingResult(
        splits,
        steps=final.updates,
        kept_step=final.updates,
        seconds=seconds,
        train_seconds=round(final.seconds, 3),
        history=[],
        strength=float(strength) if strength and strength != "auto" else None,
        frozen_scores=None if is_own else held_out.scores,
    )
    rows = {"train": corpus.splits["train"]}
    rows |= {"eval": problem.train.select(trial.rows)} if is_own else {}
    rows |= {"test": examples} if tested else {}
    setup = replace(setup, corpus=replace(corpus, splits=rows))
    return FittedModel(setup, trained, ladder, fit, final.is_fallback)


def _ladder(search: Search, final: FinalModel) -> list[LadderStep]:
    """Return the best trial of each step, or why the step has none."""
    problem, rows = search.best.problem, []
    steps = [FROZEN, FINE_TUNED, REGULARISED, *([UNLABELLED] if problem.corpus.unlabelled else [])]
    for step in steps:
        trials = [trial for trial in search.trials if trial.recipe.step == step]
        is_kept = step == final.recipe.step or (step == FROZEN and bool(trials))
        if not trials:
            rows.append(
                _step(problem, step, None, 0, _why_unscored(search, step, is_kept), is_kept)
            )
            continue
        favoured = (final.recipe, search.first)
        ranked = sorted(trials, key=lambda t: (*(t.recipe != own for own in favoured), t.loss))
        best, seconds = ranked[0], sum(trial.seconds for trial in trials)
        detail = search.candidate(best.recipe).describe(best.recipe, best.updates)
        detail += f" (of {len(trials)} recipes)" if trials[1:] else ""
        rows.append(_step(problem, step, best, seconds, detail, is_kept))
    return rows


def _why_unscored(search: Search, step: str, is_kept: bool) -> str:
    problem = search.best.problem
    if step == FROZEN:
        return str(search.best.no_probe)
    if is_kept:
        return "There was no time to score it. It is kept since it usually helps."
    if not problem.fine_tune:
        return "--no-fine-tune was given."
    if problem.method and step != search.first.step:
        return "--method was given."
    return "No recipe was scored within the budget."


def _step(
    problem: Problem, name: str, trial: Trial | None, seconds: float, detail: str, kept: bool
) -> LadderStep:
    score, interval = _score(problem, trial) if trial else (None, None)
    return {
        "name": name,
        "score": score,
        "interval": interval,
        "seconds": round(seconds, 1),
        "loss": trial.loss if trial else None,
        "kept": kept,
        "detail": detail,
    }


def encoder_score(problem: Problem, trial: Trial) -> EncoderScore:
    score, interval = _score(problem, trial)
    return {
        "model": trial.recipe.model,
        "read_as": trial.recipe.read_as,
        "score": score,
        "interval": interval,
        "loss": trial.loss,
        "rows": len(trial.rows),
        "seconds": round(trial.seconds, 1),
    }


def _point(problem: Problem, rows: int, trial: Trial) -> CurvePoint:
    score, interval = _score(problem, trial)
    return {"rows": rows, "score": score, "interval": interval}


def _reason(problem: Problem, encoders: list[EncoderScore]) -> str:
    count = len({each["model"] for each in encoders})
    return problem.model_reason + (f" It did best of {count} encoders." if count > 1 else "")


def _score(problem: Problem, trial: Trial) -> tuple[float | None, list[float] | None]:
    return _scored(problem, trial.answers, [problem.groups[row] for row in trial.rows])


def _scored(
    problem: Problem, answers: Answers, groups: list[int]
) -> tuple[float | None, list[float] | None]:
    metric = find_metric(problem.metric, answers)
    interval = score_interval(metric, answers, groups)
    return metric.score(answers), None if interval is None else list(interval)
