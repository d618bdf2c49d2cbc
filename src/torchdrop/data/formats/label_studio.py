"""Flattens Label Studio's full JSON export, in which a task holds its data and its annotations."""

from __future__ import annotations

from typing import Any

_LABEL, _SPANS = "label", ""


def is_task(record: Any) -> bool:
    return (
        isinstance(record, dict)
        and isinstance(record.get("data"), dict)
        and isinstance(record.get("annotations", record.get("completions")), list)
    )


def _answers(task: dict[str, Any]) -> dict[str, list[Any]] | None:
    """Return each question's answers in a task's ground truth, or else its last annotation."""
    given = task.get("annotations", task.get("completions", []))
    kept = [one for one in given if isinstance(one, dict) and not one.get("was_cancelled")]
    if not kept:
        return None
    annotation = next((one for one in kept if one.get("ground_truth")), kept[-1])
    answers: dict[str, list[Any]] = {}
    for result in annotation.get("result") or ():
        if isinstance(result, dict) and isinstance(value := result.get("value"), dict):
            if "start" in value:
                found = [value] if "labels" in value else []
            else:
                found = [
                    *value.get("choices", ()),
                    *(path[-1] for path in value.get("taxonomy", ())),
                ]
                found += [value[key] for key in ("rating", "number") if key in value]
            if found:
                question = _SPANS if "start" in value else str(result.get("from_name", _LABEL))
                answers.setdefault(question, []).extend(found)
    return answers


def flattened(records: list[Any]) -> list[Any]:
    """Return the records, with each task as a row of its data and a column for each question.

    The spans, or else the only question, are the column ``label``.
    """
    answers = {i: _answers(task) for i, task in enumerate(records) if is_task(task)}
    questions = list(dict.fromkeys(name for found in answers.values() for name in found or ()))
    rows = list(records)
    for i, found in answers.items():
        rows[i] = {key: records[i][key] for key in ("id",) if key in records[i]} | records[i][
            "data"
        ]
        for question in questions:
            given = (found or {}).get(question)
            if question == _SPANS:
                rows[i][_LABEL] = None if found is None else given or []
            else:
                name = "choice" if question == _LABEL else question
                name = _LABEL if len(questions) == 1 else name
                rows[i][name] = given[0] if given and len(given) == 1 else given
    return rows
