"""Writes the model card, which says what a saved model is and how to load it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchdrop.tasks.model import TaskModel


def write_card(folder: Path, task_model: TaskModel, result: Mapping[str, Any]) -> None:
    """Write ``README.md`` into a model's folder.

    Args:
        folder: What ``TaskModel.save`` wrote: a run's ``model/``.
        task_model: The model that was saved there.
        result: The content of the run's ``result.json``. ``files`` is not read.
    """
    text = f"# Model for {result['task']}\n\n```python\n{task_model.usage('model')}```\n"
    (folder / "README.md").write_text(text, encoding="utf-8")
