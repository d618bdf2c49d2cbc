"""The last step of a fit: makes the model that is kept, in the time that the search has left."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from torchdrop.errors import TorchdropError
from torchdrop.study.fitting.candidates import FINAL, FINE_TUNED, FROZEN, UNLABELLED, Candidate
from torchdrop.study.fitting.dispatch import Dispatcher, result_of
from torchdrop.study.fitting.held_out import pooled
from torchdrop.study.fitting.jobs import Data, FoldJob, HeadJob, MemberJob
from torchdrop.study.fitting.ladder import ladder_rows
from torchdrop.study.fitting.plan import FEWEST_UPDATES, FINAL_SHARE, MARGIN, speed_up
from torchdrop.study.fitting.publishing import PublishJob, ladder_row
from torchdrop.study.fitting.recipes import Recipes
from torchdrop.study.fitting.store import FitFolder
from torchdrop.study.fitting.trials import Trial, Trials
from torchdrop.training.folder import read_result

_MOST_MEMBERS = 4
_SECONDS_TO_PUBLISH = 3
_OVERTIME = 0.08
"""The share of the budget by which the final model may be late."""


@dataclass
class FinalStep:
    """Make it before the search, which asks it how much time to leave.

    Attributes:
        methods: The methods that each step of the ladder may use.
        test_rows: The number of rows that the final model will be scored on.
        fields: The fields of ``fit`` in the result that were known from the start.
    """

    data: Data
    recipes: Recipes
    trials: Trials
    methods: dict[str, list[str]]
    folder: FitFolder
    dispatcher: Dispatcher
    test_rows: int
    fields: dict[str, Any]

    def __post_init__(self) -> None:
        self._longest = FINAL_SHARE * self.dispatcher.left
        self._workers = self.dispatcher.runner.max_workers
        self._long_trials = 0

    def seconds(self, candidate: Candidate) -> float:
        """The time to set aside, if a candidate should win."""
        training = min(self._training_seconds(candidate), self._longest)
        return self._loading_seconds(candidate) + training + self._publishing_seconds(candidate)

    def run(self) -> dict[str, Any]:
        """Return the content of ``result.json``, when the model has been saved."""
        kept = self.trials.kept()
        self._began = self.folder.spent
        self._ladder = ladder_rows(self.trials, self.recipes, self.methods)
        has_model = read_result(self.folder.out) is not None
        self._overtime = _OVERTIME * self.dispatcher.budget if has_model else None
        job = None
        if kept and kept[-1].candidate.step == FROZEN and self.recipes.plan.shortens_trials:
            job = self._long_trial(kept[-1])
        job = job or self._winner(kept[-1] if kept else None)
        self.dispatcher.use_one_worker()
        (last,) = self.dispatcher.run([job], self._overtime)
        for warning in last.warnings:
            self.dispatcher.note(warning)
        return result_of(last) or self._earlier_model()

    def _winner(self, trial: Trial | None) -> PublishJob:
        """Train a trial's recipe on all rows. Without one, a first guess is scored on a fold."""
        winner = trial.candidate if trial else self._first_guess()
        fold = None if trial or winner.step == FROZEN else 1
        members = self._members(winner) if trial else []
        ended = self.dispatcher.run(list(members), self._overtime)
        done = {m.path: end.result for m, end in zip(members, ended, strict=True) if end.result}
        seconds = self._time_to_train(winner)
        updates = min(done.values()) if done else self._affordable(winner, seconds, self._workers)
        detail = self.recipes.describe(winner, updates=updates)
        detail += ", on all rows" if fold is None else ""
        detail += f"; the mean weights of {len(done)} seeds" if len(done) > 1 else ""
        return replace(
            self._publishing(winner, updates, fold, detail),
            trains=winner.step != FROZEN and not done,
            seconds=seconds,
            members=tuple(done),
            # Without trials, a frozen head's own cross-validation covers more rows than its fold.
            held_out=pooled(trial.folds) if trial and self.recipes.plan.share_of_updates else None,
        )

    def _long_trial(self, frozen: Trial) -> PublishJob | None:
        """Give one recipe all the time that is left, and publish it if it beats the frozen head.

        Trials that were cut short, or left out, do not show that fine-tuning cannot help.
        """
        recipes, dispatcher = self.recipes, self.dispatcher
        tried = [trial for step in self.methods if (trial := self.trials.best(step))]
        guess = self._first_trained(frozen.candidate.model)
        candidate = min(tried, key=lambda trial: trial.loss).candidate if tried else guess
        scoring = MARGIN * recipes.scoring_seconds(candidate.model) / speed_up(self._workers)

        def seconds() -> float:
            return max(0.0, dispatcher.left - scoring - self._publishing_seconds(candidate))

        def is_worth_it() -> bool:
            possible = self._possible(candidate, seconds(), self._workers)
            usual = recipes.updates(candidate, final=True)
            if "length" not in recipes.searched:
                return not tried and possible >= usual
            short = recipes.updates(candidate, final=False) if tried else 0
            return min(possible, usual) >= max(min(FEWEST_UPDATES, usual), MARGIN * short)

        if not is_worth_it():
            return None
        dispatcher.use_one_worker()
        fallback = HeadJob(self.data, recipes.settings(frozen.candidate, 0, None))
        dispatcher.run([fallback], self._overtime)
        if not is_worth_it():
            return None
        limit = seconds() if "length" in recipes.searched else None
        updates = self._affordable(candidate, limit, self._workers)
        path = self.folder.new_members_folder() / "long.safetensors"
        job = FoldJob(self.data, recipes.settings(candidate, updates, 1), False, limit, path)
        (ended,) = dispatcher.run([job], 0)
        if (result := ended.result) is None:
            if ended.error is not None:
                dispatcher.note(f"Fine-tuning failed, so the frozen head is kept. {ended.error}")
            return None
        self._long_trials, self._began = 1, self.folder.spent
        wins, updates = result.loss < frozen.folds[0].loss, result.updates
        detail = recipes.describe(candidate, updates=updates)
        place = [row["name"] for row in self._ladder].index(candidate.step)
        self._ladder[place] = ladder_row(
            candidate.step,
            recipes.metric,
            result.answers,
            seconds=round(self._ladder[place]["seconds"] + result.seconds, 1),
            loss=result.loss,
            kept=wins,
            detail=f"{detail} (one long trial)",
        )
        if not wins:
            return None
        publishing = self._publishing(candidate, updates, 1, f"{detail}, less the held-out rows")
        return replace(publishing, members=(path,), held_out=result)

    def _publishing(
        self, candidate: Candidate, updates: int, fold: int | None, detail: str
    ) -> PublishJob:
        trained = [t for t in self.trials.all if t.folds and t.candidate.step != FROZEN]
        untried = any(row["name"] == UNLABELLED and row["score"] is None for row in self._ladder)
        if untried and UNLABELLED in self.methods and candidate.step != UNLABELLED:
            self.dispatcher.note("The unlabelled rows were not used. Pass a larger --budget.")
        fields = self.fields | {
            "finished": True,
            "seconds": self.folder.spent,
            "reference": self.folder.state.reference,
            "trials": len(trained) + self._long_trials,
            "notes": [*self.fields["notes"], *self.dispatcher.notes],
        }
        if kept := self.trials.kept():  # the ladder's rows, which may be fewer than the model's
            fields["held_out_rows"] = len(pooled(kept[-1].folds).answers["row"])
        settings = self.recipes.settings(candidate, updates, fold)
        job = PublishJob(self.data, settings, self.folder.out, FINAL, detail, fields)
        return replace(job, ladder=tuple(self._ladder), step_began=self._began)

    def _first_guess(self) -> Candidate:
        model, profile = next(iter(self.recipes.profiles.items()))
        return self._first_trained(model) if profile.no_probe else Candidate(FROZEN, model)

    def _first_trained(self, model: str) -> Candidate:
        """The first recipe of the first step that trains the model."""
        step = next(iter(self.methods), FINE_TUNED)
        return Candidate(step, model, self.methods.get(step, ["default"])[0])

    def _members(self, winner: Candidate) -> list[MemberJob]:
        """Runs whose weights can be averaged, since they start from one fitted head."""
        if winner.step == FROZEN or self.recipes.profiles[winner.model].no_probe:
            return []
        left = self.dispatcher.left - self._publishing_seconds(winner)
        one_run = self._loading_seconds(winner) + self._training_seconds(winner) / MARGIN
        count = min(_MOST_MEMBERS, self._workers * int(left / max(one_run, 1e-9)))
        if count < 2:
            return []
        seconds = self._time_to_train(winner)
        each = seconds and seconds / math.ceil(count / self._workers)
        settings = self.recipes.settings(winner, self._affordable(winner, each), None)
        folder = self.folder.new_members_folder()
        seeds = [(settings.seed + index) % 2**32 for index in range(count)]
        return [
            MemberJob(self.data, replace(settings, seed=seed), folder / f"{seed}.safetensors", each)
            for seed in seeds
        ]

    def _earlier_model(self) -> dict[str, Any]:
        result = read_result(self.folder.out)
        if result is None:
            raise TorchdropError("No model was finished within the budget. Pass a larger --budget.")
        self.dispatcher.note(
            "The final model did not finish within the budget, so an earlier one is kept. Repeat "
            "the command with a larger --budget: the search is not lost."
        )
        return result

    def _loading_seconds(self, candidate: Candidate) -> float:
        # By then, the workers have the features of any unlabelled rows.
        return self.recipes.load_seconds(replace(candidate, step=FROZEN))

    def _training_seconds(self, candidate: Candidate) -> float:
        """The time in which one worker trains a candidate on all rows."""
        updates = self.recipes.updates(candidate, final=True)
        return MARGIN * updates * self.recipes.update_seconds(candidate)

    def _publishing_seconds(self, candidate: Candidate) -> float:
        """The time to load a trained model in a worker that has its head cached, and to save it."""
        profile = self.recipes.profiles[candidate.model]
        scoring = self.test_rows * profile.row_seconds / speed_up(self._workers)
        return MARGIN * (2 * profile.load_seconds + scoring) + _SECONDS_TO_PUBLISH

    def _time_to_train(self, winner: Candidate) -> float | None:
        """The seconds that are left for training, or None if the user has fixed its length."""
        if "length" not in self.recipes.searched:
            return None
        return max(0.0, self.dispatcher.left - self._publishing_seconds(winner))

    def _possible(self, candidate: Candidate, seconds: float, workers: int) -> int:
        """The updates that the cores of some workers can do in a time."""
        return int(seconds * speed_up(workers) / max(self.recipes.update_seconds(candidate), 1e-9))

    def _affordable(self, winner: Candidate, seconds: float | None, workers: int = 1) -> int:
        """The winner's updates, or as many as are possible in time."""
        updates = self.recipes.updates(winner, final=True)
        if seconds is None or not updates:
            return updates
        return max(1, min(updates, self._possible(winner, seconds, workers)))
