"""Climbs the ladder: runs the search, and then makes the model that is kept."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torchdrop.scoring.answers import pool
from torchdrop.study.fitting import candidates
from torchdrop.study.fitting.candidates import FROZEN, UNLABELLED, Candidate
from torchdrop.study.fitting.dispatch import Dispatcher
from torchdrop.study.fitting.finishing import FinalStep
from torchdrop.study.fitting.jobs import Data, ReferenceJob
from torchdrop.study.fitting.recipes import Recipes
from torchdrop.study.fitting.searching import Search
from torchdrop.study.fitting.store import FitFolder
from torchdrop.study.fitting.trials import Trials
from torchdrop.study.runner.events import Ended
from torchdrop.tasks.metrics import score_answers
from torchdrop.training.reporter import Reporter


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
        data, recipes, folder, dispatcher = self.data, self.recipes, self.folder, self.dispatcher
        methods, has_trials = self._methods_by_step(), recipes.plan.share_of_updates > 0
        trials = Trials(folder.search, recipes, methods if has_trials else {})
        final = FinalStep(
            data, recipes, trials, methods, folder, dispatcher, self.test_rows, self.fields
        )
        self._score_reference()
        if not has_trials:  # so the frozen features are computed once
            dispatcher.use_one_worker()
        Search(data, trials, recipes, dispatcher, self.reporter, final.seconds).run()
        return final.run()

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
