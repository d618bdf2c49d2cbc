"""Scores entities. One is right only if its first word, its last word and its type all are."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torchdrop.data.examples import Examples
from torchdrop.scoring.metrics import Metric
from torchdrop.tasks.outcomes import RowOutcome
from torchdrop.tasks.tokens.tags import find_entities, list_labels

_COUNTS = _RIGHT, _PREDICTED, _TRUE = "right_entities", "predicted_entities", "true_entities"
_CONTEXT_WORDS = 8


def _share(right: Any, *totals: Any) -> float:
    """Return the right entities' share of the mean of ``totals``, or 0 if there is none."""
    return len(totals) * float(right.sum()) / max(1, sum(int(total.sum()) for total in totals))


ENTITY_METRICS = (
    Metric("f1", _share, _COUNTS),
    Metric("precision", _share, (_RIGHT, _PREDICTED)),
    Metric("recall", _share, (_RIGHT, _TRUE)),
)


def compare_entities(logits: Any, labels: Any, tags: Sequence[str]) -> dict[str, Any]:
    """Return each sentence's counts of entities by type, its entities as JSON, and its confidence.

    Args:
        logits: An array of sentences by positions by ``tags``.
        labels: The true tag at each word's position, and -100 at all others.
    """
    import numpy as np
    from scipy.special import softmax

    column = {label: i for i, label in enumerate(list_labels(tags))}
    counts = {name: np.zeros((len(labels), len(column)), np.int32) for name in _COUNTS}
    listed, lowest = [], []
    for row, (scores, ids) in enumerate(zip(logits, labels, strict=True)):
        is_word = ids != -100
        probabilities = softmax(scores[is_word].astype(float), -1)
        confidence = probabilities.max(-1)
        true, predicted = (
            {(start, end): label for start, end, label in find_entities([tags[i] for i in some])}
            for some in (ids[is_word], probabilities.argmax(-1))
        )
        right = dict(true.items() & predicted.items())
        for name, entities in zip(_COUNTS, (right, predicted, true), strict=True):
            for label in entities.values():
                counts[name][row, column[label]] += 1
        compared = [
            [*span, true.get(span), predicted.get(span), round(confidence[slice(*span)].min(), 6)]
            for span in sorted(true | predicted)
        ]
        lowest.append(confidence.min())
        listed.append(json.dumps(compared, separators=(",", ":")))
    return {**counts, "entities": np.array(listed, dtype=np.bytes_), "confidence": np.array(lowest)}


def type_table(answers: Mapping[str, Any], tags: Sequence[str]) -> list[dict[str, Any]]:
    """Return each entity type's scores, with its number of true entities as ``rows``."""
    table = []
    for i, label in enumerate(list_labels(tags)):
        counts = {name: answers[name][:, i] for name in _COUNTS}
        scores = {metric.name: metric.score(counts) for metric in ENTITY_METRICS}
        table.append({"label": label, **scores, "rows": int(counts[_TRUE].sum())})
    return table


def entity_outcomes(examples: Examples, answers: Mapping[str, Any]) -> list[RowOutcome]:
    """Return an outcome for each span that is a true or a predicted entity, or both."""
    rows = zip(examples.numbers, examples.inputs, answers["entities"], strict=True)
    return [
        RowOutcome(number, _in_context(sentence.words, start, end), truth, predicted, confidence)
        for number, (sentence,), listed in rows
        for start, end, truth, predicted, confidence in json.loads(listed)
    ]


def sentence_decisions(answers: Mapping[str, Any]) -> list[tuple[float, bool]]:
    """Return each sentence's confidence, and whether it has no false and no missed entity."""
    is_right = (2 * answers[_RIGHT] == answers[_PREDICTED] + answers[_TRUE]).all(1)
    return list(zip(answers["confidence"].tolist(), is_right.tolist(), strict=True))


def _in_context(words: Sequence[str], start: int, end: int) -> str:
    """Return a span in square brackets, between the words around it."""
    first, last = max(0, start - _CONTEXT_WORDS), end + _CONTEXT_WORDS
    before = ["..."] if first else []
    after = ["..."] if last < len(words) else []
    span = f"[{' '.join(words[start:end])}]"
    return " ".join([*before, *words[first:start], span, *words[end:last], *after])
