"""A table of the user's own scores, as a comparison."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchdrop.data.scores import read_scores
from torchdrop.errors import TorchdropError, suggest
from torchdrop.study.comparing.verdicts import Arm, Context, is_lower_better, judge

_BASELINES = ("default", "baseline", "none")


def judge_table(
    path: Path, metric: str | None, baseline: str | None, lower_is_better: bool | None
) -> dict[str, Any]:
    table = read_scores(path, metric)
    if len(table.scores) < 2:
        raise TorchdropError(f"{path} has one method. Add the scores of one to compare it with.")
    baseline = _baseline(path, list(table.scores), baseline)
    arms = []
    for method, scores in table.scores.items():
        known = {seed: score for seed, score in scores.items() if score is not None}
        on_eval = table.eval_scores.get(method, {})
        arm = Arm(method, known, seconds=table.seconds.get(method, {}))
        arm.eval_scores = {s: x for s in known if (x := on_eval.get(s)) is not None}
        arm.errors = {
            seed: "The table has no score for it." for seed in scores if seed not in known
        }
        if table.eval_scores and known and not arm.eval_scores:
            raise TorchdropError(
                f"{path}: {method} has test scores and no eval scores, by which settings are "
                "chosen. Add them, or remove the eval column."
            )
        arms.append(arm)
    base = next(arm for arm in arms if arm.method == baseline)
    if not any(base.scores.keys() & arm.scores.keys() for arm in arms if arm is not base):
        raise TorchdropError(
            f"{path}: no method has a score for a seed that {baseline} has one for. Runs are "
            "compared in pairs, so give every method the same seeds."
        )
    notes = [
        f"{arm.method} and the baseline do not have the same seeds. Its difference is over the "
        f"{len(arm.scores.keys() & base.scores.keys())} that both have."
        for arm in arms
        if table.scores[arm.method].keys() != table.scores[baseline].keys()
    ]
    seeds = dict.fromkeys(seed for scores in table.scores.values() for seed in scores)
    context = Context(
        metric=table.metric,
        lower_is_better=is_lower_better(table.metric)
        if lower_is_better is None
        else lower_is_better,
        baseline=baseline,
        seeds=sorted(seeds, key=lambda seed: (isinstance(seed, str), seed)),
        about={"Scores": path.name},
        notes=[*notes, *table.notes],
    )
    return judge(arms, context)


def _baseline(path: Path, methods: list[str], wanted: str | None) -> str:
    by_lower = {method.lower(): method for method in methods}
    for name in [wanted.strip().lower()] if wanted else _BASELINES:
        if name in by_lower:
            return by_lower[name]
    missing = f"{wanted!r}.{suggest(wanted, methods)}" if wanted else "default, baseline or none."
    raise TorchdropError(
        f"{path} has no method named {missing} Pass --baseline with one of: {', '.join(methods)}."
    )
