"""Turns a candidate into the settings of a run, and estimates how long that run takes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from torchdrop.settings import Settings
from torchdrop.study.fitting.candidates import (
    FROZEN,
    FROZEN_DETAIL,
    TOGETHER,
    UNLABELLED,
    UNLABELLED_LENGTH,
    Candidate,
)
from torchdrop.study.fitting.held_out import FoldResult
from torchdrop.study.fitting.plan import ModelProfile, Plan
from torchdrop.study.fitting.request import FitRequest

MOST_UNLABELLED = 4000

_LENGTH_FLAGS = ("epochs", "max_steps")


@dataclass
class Recipes:
    """The runs of one ``fit``. A flag that the user gave wins over the candidate's choice."""

    request: FitRequest
    metric: str
    profiles: dict[str, ModelProfile]
    plan: Plan
    rows: int
    unlabelled_rows: int
    _update_seconds: dict[tuple[str, str], float] = field(default_factory=dict)
    _load_seconds: dict[tuple[str, bool], float] = field(default_factory=dict)

    @property
    def searched(self) -> list[str]:
        """The factors of a candidate that no flag has fixed."""
        given = self.request.given
        fixed = {"lr": "lr" in given, "strength": "strength" in given}
        fixed["length"] = any(name in given for name in _LENGTH_FLAGS)
        return [name for name, is_fixed in fixed.items() if not is_fixed]

    def updates(self, candidate: Candidate, *, final: bool) -> int:
        """The number of updates in a trial, or in the final run if time allows."""
        if candidate.step == FROZEN:
            return 0
        share = 1 if final or "length" not in self.searched else self.plan.share_of_updates
        if candidate.step == UNLABELLED and "length" in self.searched:
            share *= UNLABELLED_LENGTH
        return max(1, round(share * candidate.length * self.profiles[candidate.model].updates))

    def settings(self, candidate: Candidate, updates: int, fold: int | None) -> Settings:
        """The settings of a run on one fold, from 1, or with None on all rows."""
        given = self.request.settings(candidate.model.removesuffix(TOGETHER))
        profile = self.profiles[candidate.model]
        strength = None if candidate.strength == 1 else f"{candidate.strength:.3g}"
        # Consistency's sharpening gives gradients even where the probe is sure.
        softening = profile.probe_temperature ** {FROZEN: 0, UNLABELLED: 0.5}.get(candidate.step, 1)
        temperature = None if softening == 1 else round(softening, 2)
        return replace(
            given,
            probe_temperature=None if profile.no_probe else given.probe_temperature or temperature,
            method=candidate.method,
            metric=self.metric,
            head="random" if profile.no_probe else "probe",
            lr=given.lr or float(f"{profile.lr * candidate.lr:.3g}"),
            strength=None if candidate.step == FROZEN else given.strength or strength,
            epochs=None,
            max_steps=max(1, updates),
            split_seed=given.data_seed,
            unlabelled=given.unlabelled if candidate.step == UNLABELLED else None,
            holdout=0.0 if fold is None else given.holdout,
            fold=None if fold is None else f"{fold}/{self.plan.folds}",
        )

    def describe(self, candidate: Candidate, *, final: bool = False, updates: int = 0) -> str:
        """Say what a candidate is, for the ladder."""
        model = f"{candidate.model}, " if len(self.profiles) > 1 else ""
        if candidate.step == FROZEN:
            return model + FROZEN_DETAIL
        settings = self.settings(candidate, updates or self.updates(candidate, final=final), None)
        strength = f" at strength {settings.strength}" if settings.strength else ""
        return (
            f"{model}{settings.method}{strength}, lr {settings.lr:g}, {settings.max_steps} updates"
        )

    def record(self, candidate: Candidate, result: FoldResult) -> None:
        """Learn a method's real speed, and the time to set a run up, from a finished run."""
        training = self.updates(candidate, final=False) * result.update_seconds
        loading = result.seconds - training - self.scoring_seconds(candidate.model)
        # The least, since a worker's first run also computes the frozen features.
        key = candidate.model, candidate.step == UNLABELLED
        self._load_seconds[key] = min(loading, self._load_seconds.get(key, loading))
        if result.update_seconds:
            self._update_seconds[candidate.model, candidate.method] = result.update_seconds

    def update_seconds(self, candidate: Candidate) -> float:
        """The time of one update in one worker."""
        plain = self._update_seconds.get((candidate.model, "default"))
        guess = candidate.cost * (plain or self.profiles[candidate.model].update_seconds)
        return self._update_seconds.get((candidate.model, candidate.method), guess)

    def load_seconds(self, candidate: Candidate) -> float:
        """The time to load a candidate's model and fit its head."""
        profile = self.profiles[candidate.model]
        plain = max(profile.load_seconds, self._load_seconds.get((candidate.model, False), 0.0))
        if candidate.step != UNLABELLED or profile.no_probe:
            return plain
        guess = plain + min(self.unlabelled_rows, MOST_UNLABELLED) * profile.row_seconds
        return max(plain, self._load_seconds.get((candidate.model, True), guess))

    def trial_seconds(self, candidate: Candidate) -> float:
        """The time of a candidate's run on one fold."""
        training = self.updates(candidate, final=False) * self.update_seconds(candidate)
        return self.load_seconds(candidate) + training + self.scoring_seconds(candidate.model)

    def scoring_seconds(self, model: str) -> float:
        """The time to predict one fold."""
        return self.rows / self.plan.folds * self.profiles[model].row_seconds
