"""The recipes that ``fit`` tries: a portfolio that was chosen beforehand, and then a search."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torchdrop.study.fitting.candidate import FEWEST_UPDATES, Candidate
from torchdrop.study.fitting.recipes import Recipe
from torchdrop.study.fitting.trials import Trial
from torchdrop.study.timing import method_fits

# No method was clearly better than the model's own dropout at its cost, so that comes first. The
# others follow by their mean gain: see benchmarks/few_labels/README.md, and for images
# docs/evidence.md. A method that does not fit the model is left out.
PORTFOLIO = (
    "default",
    "patchdropout:p=0.5",
    "moredrop:p=0.1",
    "rdrop:p=0.1",
    "moredropl:p=0.3",
    "none",
    "unidrop:feature=0.05,structure=0,data=0.05",
)
SEARCHED_METHODS = (*PORTFOLIO, "droppath", "mixout:p=0.5", "dropout:p=0.2", "dropblock", "cutout")
UNLABELLED_METHODS = (
    "unidrop:structure=0+consistency",
    "cutout+consistency",
    "consistency:p=0.1",
    "consistency:p=0.1,align=true",
)
_PLAIN = ("default", "none")
_RANGES = {"lr": (0.3, 4.0), "length": (0.5, 3.0), "strength": (0.5, 2.5)}
_RANDOM_TRIALS = 4
_UNLABELLED_LENGTH = 0.8
"""A factor on the usual number of updates, since each sees more rows."""


def first_recipe(candidate: Candidate) -> Recipe:
    return candidate.frozen.under(candidate.problem.method or PORTFOLIO[0])


def only_recipe(candidate: Candidate) -> Recipe:
    """Return the recipe for a single run: with the unlabelled rows, if there is time for them."""
    for recipe in _with_unlabelled(candidate)[:1]:
        if 2 * FEWEST_UPDATES * candidate.update_seconds(recipe) < candidate.time_left:
            return recipe
    return first_recipe(candidate)


def further_recipes(
    best: Candidate, loaded: Sequence[Recipe], earlier: Sequence[Recipe]
) -> list[Recipe]:
    """Return the challengers of the first recipe, in the order in which to try them.

    Args:
        loaded: The frozen recipe of each model that is loaded.
        earlier: The recipes that led an earlier search on these rows.
    """
    first, corpus, unlabelled = first_recipe(best), best.problem.corpus, _with_unlabelled(best)
    others = [each.under(str(first.method)) for each in loaded if each.model != first.model]
    # Frozen features tell whether two texts are alike, but hardly whether one implies the other.
    if corpus.classes and len(corpus.input_columns) == 2 and best.bench.task_model.readings:
        others.append(replace(first, read_as="cross-encoder"))
    methods = map(best.frozen.under, _suitable(best, PORTFOLIO))
    return [*unlabelled[:1], *others, *earlier, *unlabelled[1:], *methods]


def proposed_recipe(best: Candidate, trials: Sequence[Trial], seed: int) -> Recipe:
    """Return the recipe that Optuna's TPE would try next. What the user gave stays fixed.

    Its study is built anew from the trials, so stored ones stay usable when the methods change.
    """
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    problem, leader = best.problem, min(trials, key=lambda trial: trial.loss).recipe
    fixed = {
        "lr": problem.settings.lr,
        "length": problem.has_fixed_length,
        "strength": problem.settings.strength or problem.method in _PLAIN,
    }
    ranges = {name: limits for name, limits in _RANGES.items() if not fixed[name]}
    methods = _suitable(best, UNLABELLED_METHODS if leader.unlabelled else SEARCHED_METHODS)
    space: dict[str, BaseDistribution] = {"method": CategoricalDistribution(methods)}
    space |= {name: FloatDistribution(*limits, log=True) for name, limits in ranges.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed % 2**32)
    study = optuna.create_study(sampler=sampler)
    for trial in trials:
        values = {name: getattr(trial.recipe, name) for name in space}
        is_inside = all(low <= values[name] <= high for name, (low, high) in ranges.items())
        if is_inside and trial.recipe.method in methods and trial.recipe.name == leader.name:
            study.add_trial(
                optuna.create_trial(params=values, distributions=space, value=trial.loss)
            )
    asked = study.ask(space).params
    method = asked.pop("method")
    factors = {k: round(v, 2) for k, v in asked.items() if k != "strength" or method not in _PLAIN}
    return replace(Recipe(leader.model, leader.read_as).under(method), **factors)


def _with_unlabelled(candidate: Candidate) -> list[Recipe]:
    problem = candidate.problem
    if problem.method or not problem.corpus.unlabelled:
        return []
    start = replace(candidate.frozen, length=1 if problem.has_fixed_length else _UNLABELLED_LENGTH)
    return list(map(start.under, _suitable(candidate, UNLABELLED_METHODS)))


def _suitable(candidate: Candidate, methods: Sequence[str]) -> list[str]:
    if method := candidate.problem.method:
        return [method]
    setup = candidate.set_up(candidate.frozen)
    return [method for method in methods if method_fits(setup, method)]
