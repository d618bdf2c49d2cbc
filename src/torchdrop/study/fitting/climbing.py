"""Climbs the ladder: a first model at once, then the search, and last the model that is kept."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torchdrop.errors import TorchdropError
from torchdrop.settings import Settings
from torchdrop.study.fitting import candidates
from torchdrop.study.fitting.candidates import FINAL, FINE_TUNED, FROZEN, UNLABELLED, Candidate
from torchdrop.study.fitting.dispatch import Dispatcher, result_of
from torchdrop.study.fitting.held_out import FoldResult, pooled
from torchdrop.study.fitting.jobs import Data, MemberJob, ReferenceJob
from torchdrop.study.fitting.ladder import ladder_rows
from torchdrop.study.fitting.plan import FINAL_SHARE, MARGIN, speed_up
from torchdrop.study.fitting.publishing import PublishJob
from torchdrop.study.fitting.recipes import Recipes
from torchdrop.study.fitting.searching import Search
from torchdrop.study.fitting.store import FitFolder
from torchdrop.study.fitting.trials import Trials
from torchdrop.study.runner.events import Ended
from torchdrop.study.runner.pool import Job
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
        self._save_first_model()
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

    def _save_first_model(self) -> None:
        probed = [name for name, profile in self.recipes.profiles.items() if not profile.no_probe]
        if not probed or "fit" in (read_result(self.folder.out) or {}):
            return
        frozen = Candidate(FROZEN, probed[0])
        settings, detail = self.recipes.settings(frozen, 0, None), self.recipes.describe(frozen)

        def saved(ended: Ended) -> None:
            if result_of(ended) is not None:
                where = self.folder.out / "model"
                self.reporter.fact("Saved", f"a first model, in {where}. The search goes on")

        self.dispatcher.submit(self._publish_job(settings, FROZEN, detail), saved)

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
        return MARGIN * (2 * profile.load_seconds + scoring) + _SECONDS_TO_PUBLISH

    def _training_seconds(self, candidate: Candidate) -> float:
        """The time in which one worker trains a candidate on all rows."""
        updates = self.recipes.updates(candidate, final=True)
        return MARGIN * updates * self.recipes.update_seconds(candidate)

    def _set_aside(self, candidate: Candidate) -> float:
        training = min(self._training_seconds(candidate), self._longest_final)
        return training + self._publishing_seconds(candidate)

    def _save_final_model(self) -> dict[str, Any]:
        kept, began = self._trials.kept(), self.folder.spent
        ladder = ladder_rows(self._trials, self.recipes, self._methods)
        # Without a trial to go by, the first guess is trained, and scored on a fold of its own.
        winner = kept[-1].candidate if kept else self._first_guess()
        held_out = pooled(kept[-1].folds) if kept else None
        runner = self.dispatcher.runner
        workers, left = runner.max_workers, self.dispatcher.left - self._publishing_seconds(winner)
        updates, one_run = self.recipes.updates(winner, final=True), self._training_seconds(winner)
        members: list[MemberJob] = []
        if kept and updates and not self.recipes.profiles[winner.model].no_probe:
            # A little shorter is better than not averaged.
            rounds = int(left / (0.85 * one_run)) if one_run else 1
            members = self._members(winner, min(_MOST_MEMBERS, workers * rounds), left)
        if members:
            updates = int(members[0].settings.max_steps or 0)
        elif updates:
            updates = self._affordable(winner, left * speed_up(workers))
        fold = None if kept or winner.step == FROZEN else 1
        settings = self.recipes.settings(winner, updates, fold)
        overtime = _OVERTIME * self.dispatcher.budget if read_result(self.folder.out) else None

        jobs: list[Job] = [*members]
        self.dispatcher.run(jobs, overtime)
        paths = tuple(member.path for member in members if member.path.exists())
        detail = self.recipes.describe(winner, updates=updates)
        detail += ", on all rows" if fold is None else ""
        detail += f"; the mean weights of {len(paths)} seeds" if len(paths) > 1 else ""
        job = self._publish_job(settings, FINAL, detail, held_out)
        trains = bool(updates) and not paths
        job = replace(job, trains=trains, members=paths, ladder=ladder, step_began=began)
        runner.threads *= workers  # the last job has the machine to itself
        (ended,) = self.dispatcher.run([job], overtime)
        for warning in ended.warnings:
            self.dispatcher.note(warning)
        return result_of(ended) or self._earlier_model()

    def _first_guess(self) -> Candidate:
        model, profile = next(iter(self.recipes.profiles.items()))
        if not profile.no_probe:
            return Candidate(FROZEN, model)
        step = next(iter(self._methods), FINE_TUNED)
        return Candidate(step, model, self._methods.get(step, ["default"])[0])

    def _affordable(self, winner: Candidate, seconds: float) -> int:
        """The winner's updates, or as many as one worker can do in some seconds."""
        updates = self.recipes.updates(winner, final=True)
        if "length" not in self.recipes.searched:
            return updates
        return max(1, int(updates * min(1.0, seconds / max(self._training_seconds(winner), 1e-9))))

    def _members(self, winner: Candidate, count: int, seconds: float) -> list[MemberJob]:
        """Runs whose weights can be averaged, since they start from one fitted head."""
        if count < 2:
            return []
        rounds = -(-count // self.dispatcher.runner.max_workers)
        settings = self.recipes.settings(winner, self._affordable(winner, seconds / rounds), None)
        folder = self.folder.new_members_folder()
        seeds = [(settings.seed + index) % 2**32 for index in range(count)]
        return [
            MemberJob(self.data, replace(settings, seed=seed), folder / f"{seed}.safetensors")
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

    def _publish_job(
        self, settings: Settings, step: str, detail: str, held_out: FoldResult | None = None
    ) -> PublishJob:
        is_final = step == FINAL
        trained = [t for t in self._trials.all if t.folds and t.candidate.step != FROZEN]
        fields = self.fields | {
            "finished": is_final,
            "budget": self.recipes.request.budget,
            "seconds": self.folder.spent,
            "reference": self.folder.state.reference,
            "trials": len(trained),
            "notes": [*self.fields["notes"], *self.dispatcher.notes],
        }
        return PublishJob(
            data=self.data,
            settings=settings,
            out=self.folder.out,
            trains=False,
            members=(),
            held_out=held_out,
            ladder=[],
            step=step,
            detail=detail,
            fields=fields,
            step_began=0.0,
        )
