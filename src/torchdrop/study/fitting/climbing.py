"""Climbs the ladder: runs the search, and then makes the model that is kept."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from torchdrop.errors import TorchdropError
from torchdrop.study.fitting import candidates
from torchdrop.study.fitting.candidates import FINAL, FINE_TUNED, FROZEN, UNLABELLED, Candidate
from torchdrop.study.fitting.dispatch import Dispatcher, result_of
from torchdrop.study.fitting.held_out import pooled
from torchdrop.study.fitting.jobs import Data, MemberJob, ReferenceJob
from torchdrop.study.fitting.ladder import ladder_rows
from torchdrop.study.fitting.plan import FINAL_SHARE, MARGIN, speed_up
from torchdrop.study.fitting.publishing import PublishJob
from torchdrop.study.fitting.recipes import Recipes
from torchdrop.study.fitting.searching import Search
from torchdrop.study.fitting.store import FitFolder
from torchdrop.study.fitting.trials import Trials
from torchdrop.study.runner.events import Ended
from torchdrop.tasks.answers import pool, score_answers
from torchdrop.training.folder import read_result
from torchdrop.training.reporter import Reporter

_MOST_MEMBERS = 4
_SECONDS_TO_PUBLISH = 3
_OVERTIME = 0.08
"""The share of the budget by which the final model may be late."""


@dataclass
class Climb:
    """The steps of one ``fit``, once its models have been profiled.

    Attributes:
        test_rows: The number of rows that the final model will be scored on.
        fields: The fields of ``fit`` in the result that were known from the start.
    """

    data: Data
    recipes: Recipes
    folder: FitFolder
    dispatcher: Dispatcher
    reporter: Reporter
    test_rows: int
    fields: dict[str, Any]

    def run(self) -> dict[str, Any]:
        """Return the content of ``result.json``, when the last model has been saved."""
        self._methods = self._methods_by_step()
        searched = self._methods if self.recipes.plan.share_of_updates else {}
        self._trials = Trials(self.folder.search, self.recipes, searched)
        self._longest_final = FINAL_SHARE * self.dispatcher.left
        self._score_reference()
        Search(
            self.data, self._trials, self.recipes, self.dispatcher, self.reporter, self._set_aside
        ).run()
        return self._save_final_model()

    def _methods_by_step(self) -> dict[str, list[str]]:
        given = self.recipes.request.given
        if "method" in given:
            return {candidates.step_of(given["method"]): [given["method"]]}
        profiles = self.recipes.profiles.values()
        fitting = {
            step: [method for method in methods if all(method in p.methods for p in profiles)]
            for step, methods in candidates.METHODS.items()
            if step != UNLABELLED or "unlabelled" in given
        }
        return {step: methods for step, methods in fitting.items() if methods}

    def _score_reference(self) -> None:
        state, recipes = self.folder.state, self.recipes
        if state.reference is not None:
            return
        frozen = Candidate(FROZEN, next(iter(recipes.profiles)))
        folds = tuple(recipes.settings(frozen, 0, k + 1) for k in range(recipes.plan.depth))

        def scored(ended: Ended) -> None:
            if ended.result is not None:
                name, answers = ended.result
                score = score_answers(recipes.metric, pool(answers))
                state.reference = {"name": name, "score": score}

        self.dispatcher.submit(ReferenceJob(self.data, folds), scored)

    def _publishing_seconds(self, candidate: Candidate) -> float:
        """The time of the final step, less its training."""
        profile, cores = self.recipes.profiles[candidate.model], self.dispatcher.runner.max_workers
        scoring = self.test_rows * profile.row_seconds / speed_up(cores)
        # By then, the workers have the features of any unlabelled rows.
        loading = self.recipes.load_seconds(replace(candidate, step=FROZEN))
        return MARGIN * (2 * loading + scoring) + _SECONDS_TO_PUBLISH

    def _training_seconds(self, candidate: Candidate) -> float:
        """The time in which one worker trains a candidate on all rows."""
        updates = self.recipes.updates(candidate, final=True)
        return MARGIN * updates * self.recipes.update_seconds(candidate)

    def _set_aside(self, candidate: Candidate) -> float:
        training = min(self._training_seconds(candidate), self._longest_final)
        return training + self._publishing_seconds(candidate)

    def _save_final_model(self) -> dict[str, Any]:
        kept, began = self._trials.kept(), self.folder.spent
        ladder = tuple(ladder_rows(self._trials, self.recipes, self._methods))
        # Without a trial to go by, the first guess is trained, and scored on a fold of its own.
        winner = kept[-1].candidate if kept else self._first_guess()
        fold = None if kept or winner.step == FROZEN else 1
        overtime = _OVERTIME * self.dispatcher.budget if read_result(self.folder.out) else None
        members = self._members(winner) if kept else []
        ended = self.dispatcher.run(list(members), overtime)
        done = {m.path: end.result for m, end in zip(members, ended, strict=True) if end.result}

        runner = self.dispatcher.runner
        seconds = self._time_to_train(winner)
        updates = (
            min(done.values()) if done else self._affordable(winner, seconds, runner.max_workers)
        )
        detail = self.recipes.describe(winner, updates=updates)
        detail += ", on all rows" if fold is None else ""
        detail += f"; the mean weights of {len(done)} seeds" if len(done) > 1 else ""
        job = PublishJob(
            self.data,
            self.recipes.settings(winner, updates, fold),
            self.folder.out,
            FINAL,
            detail,
            self._final_fields(),
            trains=winner.step != FROZEN and not done,
            seconds=seconds,
            members=tuple(done),
            held_out=pooled(kept[-1].folds) if kept else None,
            ladder=ladder,
            step_began=began,
        )
        runner.threads *= runner.max_workers  # the last job has the machine to itself
        (last,) = self.dispatcher.run([job], overtime)
        for warning in last.warnings:
            self.dispatcher.note(warning)
        return result_of(last) or self._earlier_model()

    def _first_guess(self) -> Candidate:
        model, profile = next(iter(self.recipes.profiles.items()))
        if not profile.no_probe:
            return Candidate(FROZEN, model)
        step = next(iter(self._methods), FINE_TUNED)
        return Candidate(step, model, self._methods.get(step, ["default"])[0])

    def _time_to_train(self, winner: Candidate) -> float | None:
        """The seconds that are left for training, or None if the user has fixed its length."""
        if "length" not in self.recipes.searched:
            return None
        return max(0.0, self.dispatcher.left - self._publishing_seconds(winner))

    def _affordable(self, winner: Candidate, seconds: float | None, workers: int = 1) -> int:
        """The winner's updates, or as many as the cores of some workers can do in time."""
        updates = self.recipes.updates(winner, final=True)
        if seconds is None or not updates:
            return updates
        possible = seconds * speed_up(workers) / max(self.recipes.update_seconds(winner), 1e-9)
        return max(1, min(updates, int(possible)))

    def _members(self, winner: Candidate) -> list[MemberJob]:
        """Runs whose weights can be averaged, since they start from one fitted head."""
        if winner.step == FROZEN or self.recipes.profiles[winner.model].no_probe:
            return []
        workers, seconds = self.dispatcher.runner.max_workers, self._time_to_train(winner)
        left = self.dispatcher.left - self._publishing_seconds(winner)
        rounds = int(MARGIN * left / max(self._training_seconds(winner), 1e-9))
        count = min(_MOST_MEMBERS, workers * rounds)
        if count < 2:
            return []
        each = seconds and seconds / math.ceil(count / workers)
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

    def _final_fields(self) -> dict[str, Any]:
        trained = [t for t in self._trials.all if t.folds and t.candidate.step != FROZEN]
        return self.fields | {
            "finished": True,
            "seconds": self.folder.spent,
            "reference": self.folder.state.reference,
            "trials": len(trained),
            "notes": [*self.fields["notes"], *self.dispatcher.notes],
        }
