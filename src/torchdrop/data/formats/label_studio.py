"""Flattens Label Studio's full JSON export, in which a task holds its data and its annotations."""

from __future__ import annotations

from typing import Any

_LABEL = "label"


def is_task(record: Any) -> bool:
    return (
        isinstance(record, dict)
        and isinstance(record.get("data"), dict)
        and isinstance(record.get("annotations", record.get("completions")), list)
    )


def as_row(task: dict[str, Any]) -> dict[str, Any]:
    """Return a task's data, with the label of its ground truth, or else of its last annotation.

    The label is a list of spans, a choice or a list of choices, and None if there is no annotation.
    """
    given = task.get("annotations", task.get("completions", []))
    kept = [one for one in given if isinstance(one, dict) and not one.get("was_cancelled")]
    row = {name: value for name, value in task["data"].items() if name != _LABEL or not kept}
    if not kept:
        return {_LABEL: None} | row
    annotation = next((one for one in kept if one.get("ground_truth")), kept[-1])
    results = (one for one in annotation.get("result") or () if isinstance(one, dict))
    values = [one["value"] for one in results if isinstance(one.get("value"), dict)]
    spans = [value for value in values if "start" in value and "labels" in value]
    choices = [c for value in values if "start" not in value for c in value.get("choices", ())]
    return row | {_LABEL: spans or (choices[0] if len(choices) == 1 else choices)}
