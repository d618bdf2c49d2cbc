"""Looks up the tasks' metrics, and chooses the one that leads a run."""

from __future__ import annotations

from collections.abc import Collection

from torchdrop.data.corpus import Corpus
from torchdrop.errors import TorchdropError, suggest
from torchdrop.scoring.answers import Answers
from torchdrop.scoring.metrics import Metric
from torchdrop.tasks import registry

LOWER_IS_BETTER = frozenset(
    metric.name for task in registry.TASKS for metric in task.metrics if metric.lower_is_better
)


def choose_metric(corpus: Corpus, wanted: str | None) -> str:
    """Return ``wanted``, or else the name of the task's default metric for this data.

    Raises:
        TorchdropError: If ``wanted`` is not defined on this data.
    """
    task = registry.task_of(corpus)
    known = [metric.name for metric in task.metrics_for(corpus)]
    if wanted is not None and wanted not in known:
        raise TorchdropError(
            f"--metric {wanted} does not apply to this data.{suggest(wanted, known)} "
            f"The choices are: {', '.join(known)}."
        )
    return wanted or task.default_metric(corpus)


def score_answers(metric: str, answers: Answers) -> float | None:
    """Compute the named metric from answers. Return None where it is undefined."""
    return find_metric(metric, answers).score(answers)


def find_metric(name: str, arrays: Collection[str]) -> Metric:
    """Return the metric of this name that is computed from these arrays of answers.

    Two tasks may use one name for different metrics, so the name alone does not identify one.
    """
    for task in registry.TASKS:
        for metric in task.metrics:
            if metric.name == name and all(array in arrays for array in metric.arrays):
                return metric
    raise TorchdropError(
        f"This version of torchdrop cannot compute {name} from the stored answers. "
        "Upgrade torchdrop."
    )
