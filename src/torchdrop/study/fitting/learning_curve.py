"""Scores the frozen model on fewer and fewer labels, to show what more would bring."""

from __future__ import annotations

from torchdrop.linear_probe.solver import NO_FOLD
from torchdrop.study.fitting.search import Search
from torchdrop.study.fitting.trials import Trial, score_trial

_SHARE_OF_TIME, _MOST_SECONDS = 0.03, 60
_HALVINGS = 3
_FEWEST_ROWS, _FEWEST_ROWS_A_CLASS = 10, 1.2


def learning_curve(search: Search) -> list[tuple[int, Trial]]:
    """Return trials on the same held-out rows, each with the mean number of rows it learnt from."""
    best, problem = search.best, search.best.problem
    if (probe := best.probes.get(False)) is None:
        return []
    whole, known = search.trials[0], set(probe.rows)
    order = [row for row in problem.order if row in known]
    held_folds = [search.folds[row] for row in whole.rows]
    classes = len(problem.corpus.classes or ()) if problem.corpus.task == "classification" else 0
    deadline = problem.clock.deadline(min(_SHARE_OF_TIME * best.time_left, _MOST_SECONDS))

    def learnt_from(rows: list[int]) -> int:
        return round(len(rows) - sum(search.folds[r] != NO_FOLD for r in rows) / search.plan.scored)

    curve = [(learnt_from(order), whole)]
    for halving in range(1, _HALVINGS + 1):
        rows = sorted(order[: len(order) >> halving])
        folds = [search.folds[row] for row in rows]
        is_enough = len(rows) >= max(_FEWEST_ROWS, _FEWEST_ROWS_A_CLASS * classes)
        if not is_enough or not set(held_folds) <= set(folds) or deadline.has_passed():
            break
        smaller = best.bench.fit_probe(rows, folds, is_late=deadline.has_passed)
        if not deadline.has_passed():  # an unfinished head would make few rows look worse
            outputs = best.bench.held_out(smaller, whole.rows, held_folds)
            trial = score_trial(best.bench, best.frozen, [(whole.rows, outputs)], 0)
            curve.insert(0, (learnt_from(rows), trial))
    best.bench.install(probe)
    return curve if curve[1:] else []
