"""Writes the model card, which says what a saved model is and how to load it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from torchdrop.tasks import registry
from torchdrop.tasks.model import TaskModel

_MOST_LABELS = 200


def write_card(folder: Path, task_model: TaskModel, result: Mapping[str, Any]) -> None:
    """Write ``README.md`` into a model's folder.

    Args:
        folder: What ``TaskModel.save`` wrote: a run's ``model/``.
        task_model: The model that was saved there.
        result: The content of the run's ``result.json``. ``files`` is not read.
    """
    task, modality, base = result["task"], result["modality"], result["settings"]["model"]
    is_local = Path(base).exists() or Path(base).is_absolute() or base.startswith(".")
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": registry.find(task, modality).hub_pipeline,
        "base_model": None if is_local or base.startswith("scratch/") else base,
        "tags": ["torchdrop"],
    }
    origin = f"the local folder {_code(Path(base).name)}" if is_local else _code(base)
    sections = [
        f"---\n{yaml.safe_dump({k: v for k, v in metadata.items() if v}, sort_keys=False)}---",
        f"# A model for {modality} {task}",
        f"It was trained with torchdrop, starting from {origin}.",
        _facts(result),
        "## Use",
        "This needs no torchdrop. Set `folder` to the folder that holds this file.",
        f"```python\n{task_model.usage('./model')}```",
        "## Scores",
        _scores(result),
        "## Limits",
        _limits(result),
    ]
    text = "\n\n".join(sections) + "\n"
    (folder / "README.md").write_text(text, encoding="utf-8")


def _facts(result: Mapping[str, Any]) -> str:
    columns, labels = result["columns"], result["labels"] or []
    more = f", and {len(labels) - _MOST_LABELS:,} more" if len(labels) > _MOST_LABELS else ""
    facts = {
        "Input": " and ".join(map(_code, columns["inputs"])),
        "Output": _code(columns["label"]),
        "Labels": ", ".join(map(_code, labels[:_MOST_LABELS])) + more,
        "Rows": ", ".join(f"{count:,} {name}" for name, count in result["rows"].items() if count),
        "Method": _code(result["method"]),
        "Training": f"{result['steps']:,} steps, seed {result['seed']}",
    }
    if result["settings"].get("head") == "probe":
        facts["Training"] += ", from a head that was fitted on the frozen model's features"
    return "\n".join(f"- {name}: {text}" for name, text in facts.items() if text)


def _scores(result: Mapping[str, Any]) -> str:
    splits = {"Held-out rows": result.get("metrics"), "Test rows": result.get("test_metrics")}
    rows = [
        f"| {split} | {name} | {score:.4f} |"
        for split, scores in splits.items()
        for name, score in (scores or {}).items()
        if score is not None
    ]
    if not rows:
        return "No rows were held out, so it has no score."
    return "\n".join(["| Measured on | Metric | Score |", "|---|---|---|", *rows])


def _limits(result: Mapping[str, Any]) -> str:
    limits = ["Scores hold for rows like those that it was trained on, and may be lower on others."]
    if result.get("metrics") and not result.get("test_metrics"):
        limits.append("It had no test set. A score is optimistic if settings were chosen by it.")
    if result["task"] == "classification":
        limits.append("It gives one of its labels to every input, even where none of them fits.")
    if length := result["settings"].get("max_length"):
        is_whole = result["settings"].get("long_texts") == "windows" or result["task"] == "tokens"
        longer = "reads longer texts in windows" if is_whole else "cuts longer texts"
        limits.append(f"It reads {length:,} tokens at a time, and {longer}.")
    limits.append("It keeps the biases of its training rows and its base model.")
    return "\n".join(f"- {limit}" for limit in limits)


def _code(text: str) -> str:
    """Return a user's text as a code span on one line, in which no Markdown or HTML acts."""
    text = "".join(char if char.isprintable() else " " for char in text).strip() or " "
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence, gap = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{gap}{text}{gap}{fence}"
