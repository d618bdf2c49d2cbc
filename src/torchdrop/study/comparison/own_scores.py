"""Makes a comparison from a table of the user's own scores."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchdrop.errors import TorchdropError, suggest
from torchdrop.study.comparison.direction import direction
from torchdrop.study.comparison.score_tables.reading import read_scores
from torchdrop.study.comparison.verdicts import LARGEST_SCORE, Arm, Context, judge, mean

_BASELINES = ("default", "baseline", "none")
_NO_SCORE = "The table has no usable score for it."


def judge_table(
    path: Path, metric: str | None, baseline: str | None, lower_is_better: bool | None
) -> dict[str, Any]:
    """Read a table of scores, and return the content of its ``comparison.json``."""
    table = read_scores(path, metric)
    if len(table.scores) < 2:
        raise TorchdropError(f"{path} has one method. Add the scores of one to compare it with.")
    baseline = _baseline(path, list(table.scores), baseline)
    arms = []
    for method, scores in table.scores.items():
        known = {s: x for s, x in scores.items() if x is not None and abs(x) < LARGEST_SCORE}
        on_eval = table.eval_scores.get(method, {})
        arm = Arm(method, known, seconds=table.seconds.get(method, {}))
        arm.eval_scores = {s: x for s in known if (x := on_eval.get(s)) is not None}
        # A row that is absent may be a run that failed, like one that is empty.
        wanted = {**table.scores[baseline], **scores}
        arm.errors = {seed: _NO_SCORE for seed in wanted if seed not in known}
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
    lower, notes = direction(table.metric, lower_is_better)
    sizes = [abs(mean(arm.scores.values()) or 0) for arm in arms if arm.scores]
    if 0 < min(sizes) <= 1 and 30 * min(sizes) < max(sizes) <= 100:
        notes.append("Some methods' scores are below 1, and others far above. Check their units.")
    seeds = dict.fromkeys(seed for scores in table.scores.values() for seed in scores)
    context = Context(
        metric=table.metric,
        lower_is_better=lower,
        baseline=baseline,
        seeds=sorted(seeds, key=lambda seed: (isinstance(seed, str), seed)),
        about={"Scores": path.name},
        notes=[*notes, *table.notes],
    )
    found = judge(arms, context, arms_are_specs=False)
    # A table's "none" may mean that nothing was added, and not that all dropout was off.
    return found | {"apply": None} if found["recommended"] == baseline else found


def _baseline(path: Path, methods: list[str], wanted: str | None) -> str:
    by_lower = {method.lower(): method for method in methods}
    for name in [wanted.strip().lower()] if wanted else _BASELINES:
        if name in by_lower:
            return by_lower[name]
    missing = f"{wanted!r}.{suggest(wanted, methods)}" if wanted else "default, baseline or none."
    raise TorchdropError(
        f"{path} has no method named {missing} Pass --baseline with one of: {', '.join(methods)}."
    )
