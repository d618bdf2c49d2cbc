"""A model that a fit has loaded, with its probes and what has been measured of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch

from torchdrop.errors import TorchdropError
from torchdrop.linear_probe.solver import NO_FOLD
from torchdrop.settings import ReadAs, TrainingSettings
from torchdrop.study.fitting.problem import Problem
from torchdrop.study.fitting.recipes import Recipe
from torchdrop.study.fitting.trials import Trial, score_trial
from torchdrop.study.timing import Speed, measure_speed
from torchdrop.tasks import registry
from torchdrop.tasks.common.encoders import Encoder
from torchdrop.tasks.common.hub import is_downloaded, local_folder
from torchdrop.tasks.model import Outputs
from torchdrop.training.hardware import usable_threads
from torchdrop.training.setup import Setup, set_up_on
from torchdrop.training.workbench import Probe, Workbench

FEWEST_UPDATES = 30
"""Shorter training says nothing about a recipe, and is not worth its risk."""
MARGIN = 1.1
"""Estimates of time are multiplied by this."""
_EPOCHS_FROM_A_PROBE = 5
_MOST_LENGTHENING = 10
"""How many times its usual epochs a model from scratch may be trained for."""
# Shares of the time that is left. A probe on all rows is worth more of it than one on some more.
_LONGEST_STEP, _WHOLE_PROBE, _SIDE_STEP = 0.8, 0.35, 0.15
_SECONDS_TO_FINISH, _PARAMETERS_SAVED_A_SECOND, _SPARE_SHARE = 2.0, 50e6, 0.01


def download(problem: Problem, name: str) -> None:
    """Fetch a model, unless it is at hand. A download is not charged to the budget."""
    trust, started = problem.settings.trust_remote_code, problem.clock.spent
    if not registry.built_in_task(name) and not is_downloaded(name, trust):
        local_folder(name, trust)
        if is_downloaded(name, trust):  # and not just given up on
            problem.clock.charge(started - problem.clock.spent)


class Candidate:
    """A loaded model, with one way to read the columns.

    Attributes:
        frozen: The recipe that leaves it frozen. Its other recipes are made from this.
        no_probe: Why it has no frozen step, if it has none.
        embedded: The rows whose frozen features are known.
        probes: Its latest probe, by whether that may learn from the unlabelled rows.
        seconds: The time that features and probes have taken.
    """

    def __init__(self, problem: Problem, bench: Workbench) -> None:
        self.problem, self.bench = problem, bench
        self.frozen = Recipe(bench.settings.model, bench.settings.read_as)
        self.no_probe = bench.task_model.probe_problem()
        if self.no_probe and (problem.head == "probe" or problem.settings.probe_temperature):
            raise TorchdropError(f"A probe was asked for, and cannot be used. {self.no_probe}")
        if problem.head == "random":
            self.no_probe = "--head random was given."
        self.embedded: list[int] = []
        self.probes: dict[bool, Probe] = {}
        self.seconds = self._embedding_seconds = 0.0
        self._head_seconds = 0.0  # for each row
        self._update_seconds: dict[str | None, float] = {}
        self._fitted: dict[tuple[object, ...], tuple[float, Probe]] = {}

    @classmethod
    def load(cls, problem: Problem, encoder: Encoder) -> Self:
        download(problem, encoder.name)
        given, takes_prefix = problem.settings, "prefix" in problem.task.flags
        settings = replace(
            given,
            model=encoder.name,
            head=problem.head or "probe",
            metric=problem.metric,
            prefix=encoder.prefix if given.prefix is None and takes_prefix else given.prefix,
        )
        return cls(problem, Workbench(settings, problem.corpus))

    def read_as(self, reading: ReadAs) -> Candidate:
        return Candidate(self.problem, self.bench.read_as(reading))

    def embed(self, rows: Sequence[int], seconds: float | None = None) -> bool:
        """Compute frozen features, for ``seconds`` at most. Return whether all rows have them."""
        torch.set_num_threads(usable_threads())
        clock = self.problem.clock
        deadline = clock.deadline(self.longest_step if seconds is None else seconds)
        done = self.bench.embed(rows, deadline.has_passed)
        self.embedded = sorted({*self.embedded, *done})
        self._embedding_seconds += (taken := clock.now() - deadline.started)
        self.seconds += taken
        return len(done) == len(rows)

    def embed_more(self) -> None:
        """Go on from a sample to all rows, or to as many as leave time for their head.

        Where there is time to fine-tune, that gets most of it.
        """
        order, left = self.problem.order, self.time_left
        affordable = left / max(self.row_seconds + self._head_seconds, 1e-9)
        training = 4 * FEWEST_UPDATES * self.least_update_seconds
        share = _LONGEST_STEP
        if self.problem.fine_tune and training < left:
            is_near = len(order) - len(self.embedded) < _WHOLE_PROBE * affordable
            share = _WHOLE_PROBE if is_near else _SIDE_STEP
        if (more := int(share * affordable)) > 0:
            known = set(self.embedded)
            self.embed([row for row in order if row not in known][:more], MARGIN * share * left)

    def self_train(self, folds: Sequence[int]) -> Trial | None:
        """Fit a probe on the unlabelled rows too. Return its trial, unless they do not help it."""
        share = _SIDE_STEP if self.problem.fine_tune else _LONGEST_STEP / 2
        self.bench.embed_unlabelled(self.problem.clock.deadline(share * self.time_left).has_passed)
        trial = self.fit_probe(folds, unlabelled=True)
        if self.probes[True].head.used_unlabelled:
            return trial
        del self.probes[True]
        return None

    def fit_probe(
        self, folds: Sequence[int], seconds: float | None = None, unlabelled: bool = False
    ) -> Trial:
        """Fit a probe on the rows that have features, and return its cross-validation.

        Args:
            folds: The fold of each training row, or ``NO_FOLD``.
            seconds: After these, the best head so far is taken.
        """
        clock, rows = self.problem.clock, self.embedded
        expected = min(2 * len(rows) * self._head_seconds, self.longest_step)
        deadline = clock.deadline(seconds or max(expected, _SIDE_STEP * self.time_left))
        key = unlabelled, *(own := [folds[row] for row in rows])
        # A head that was cut short is fitted again only with much more time.
        if key not in self._fitted or 2 * self._fitted[key][0] < deadline.seconds:
            probe = self.bench.fit_probe(
                rows, own, with_unlabelled=unlabelled, is_late=deadline.has_passed
            )
            self._fitted[key] = deadline.seconds if deadline.has_passed() else math.inf, probe
            self._head_seconds = (clock.now() - deadline.started) / len(rows)
        probe = self.probes[unlabelled] = self._fitted[key][1]
        self.seconds += (taken := clock.now() - deadline.started)
        places = [place for place, fold in enumerate(own) if fold != NO_FOLD]
        part = [rows[place] for place in places], Outputs(*(x[places] for x in probe.held_out))
        recipe = replace(self.frozen, unlabelled=unlabelled)
        return score_trial(self.bench, recipe, [part], taken if unlabelled else self.seconds)

    def set_up(self, recipe: Recipe, updates: int = 0) -> Setup:
        """Put the model back to its start, ready to train on all rows."""
        self.bench.reset()
        return set_up_on(self.bench, self.settings(recipe, updates), self.probe_for(recipe))

    def probe_for(self, recipe: Recipe) -> Probe | None:
        return self.probes.get(recipe.unlabelled, self.probes.get(False))

    def settings(self, recipe: Recipe, updates: int) -> TrainingSettings:
        """Return the settings of a recipe. A flag that the user gave wins over its choices."""
        given, defaults = self.bench.settings, self.bench.task_model.defaults
        settings = replace(given, head="random" if self.no_probe else "probe")
        if recipe.method is None:
            return replace(settings, method="default", strength=None, probe_temperature=None)
        # Consistency's sharpening gives gradients even where the probe is sure.
        softer = round(defaults.probe_temperature ** (0.5 if recipe.unlabelled else 1), 2)
        temperature = given.probe_temperature or (None if softer == 1 else softer)
        return replace(
            settings,
            method=recipe.method,
            probe_temperature=None if self.no_probe else temperature,
            lr=float(f"{self._usual[0] * recipe.lr:.3g}"),
            strength=given.strength or (None if recipe.strength == 1 else f"{recipe.strength:g}"),
            epochs=None,
            max_steps=max(1, updates),
        )

    def updates(self, recipe: Recipe) -> int:
        """Return how many updates a recipe gets on all rows, if time allows."""
        return max(1, round(recipe.length * self._usual[1]))

    @cached_property
    def _usual(self) -> tuple[float, int]:
        """The learning rate and the number of updates that a recipe's factors multiply."""
        setup, given = self.set_up(self.frozen), self.problem.settings
        updates, fewest = setup.steps, setup.task_model.defaults.fewest_updates
        if not (given.epochs or given.max_steps):
            if self.no_probe:
                updates = max(updates, min(fewest, _MOST_LENGTHENING * updates))
            else:
                updates = max(FEWEST_UPDATES, fewest, _EPOCHS_FROM_A_PROBE * setup.steps_per_epoch)
        return float(setup.settings.lr or 0), updates

    def describe(self, recipe: Recipe, updates: int = 0) -> str:
        """Say what a recipe is, for the ladder."""
        model = "" if self.problem.models[:2] == (recipe.name,) else f"{recipe.name}, "
        if recipe.method is None:
            head = "self-trained head" if recipe.unlabelled else "linear head"
            return f"{model}a {head} on frozen features"
        settings = self.settings(recipe, updates)
        strength = f" at strength {settings.strength}" if settings.strength else ""
        return f"{model}{recipe.method}{strength}, lr {settings.lr:g}, {updates:,} updates"

    @cached_property
    def _speed(self) -> Speed:
        torch.set_num_threads(usable_threads())
        return measure_speed(self.set_up(self.frozen), self.problem.clock.now)

    @property
    def row_seconds(self) -> float:
        """The time to answer one row."""
        if self.no_probe or not self.embedded:
            return self._speed.row_seconds
        return self._embedding_seconds / len(self.embedded)

    @property
    def least_update_seconds(self) -> float:
        """A bound that needs no training to find: an update takes twice its batch's features."""
        rows = self.bench.settings.batch_size or self.bench.task_model.defaults.batch_size
        return 2 * rows * self.row_seconds

    def update_seconds(self, recipe: Recipe) -> float:
        """Return the time of one of a recipe's updates in this process, as it was last seen."""
        known = self._update_seconds
        plain = known.get("default") or self._speed.update_seconds
        return max(known.get(recipe.method) or plain * recipe.update_cost, 1e-9)

    def record(self, recipe: Recipe, update_seconds: float) -> None:
        self._update_seconds[recipe.method] = update_seconds

    @property
    def time_left(self) -> float:
        """The seconds left, less those to score this model on any test rows and save it."""
        clock, is_timed = self.problem.clock, bool(self.embedded or self.no_probe)
        saving = self.bench.task_model.model.num_parameters() / _PARAMETERS_SAVED_A_SECOND
        finishing = _SPARE_SHARE * clock.budget + saving + _SECONDS_TO_FINISH
        return clock.left - finishing - (self.test_seconds if is_timed else 0)

    @property
    def test_seconds(self) -> float:
        rows = len(self.problem.corpus.splits.get("test", ()))
        return rows and min(MARGIN * rows * self.row_seconds, self.problem.most_test_seconds)

    @property
    def longest_step(self) -> float:
        return _LONGEST_STEP * self.time_left
