"""``torchdrop.study.fit``."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_origin

from torchdrop.report import fit_as_text
from torchdrop.settings import FLAGS, value_types
from torchdrop.study.budget import Clock, parse_budget
from torchdrop.study.fitting.request import (
    DEFAULT_BUDGET,
    FitRequest,
    default_folder,
)
from torchdrop.study.fitting.run import run_fit
from torchdrop.training.reporter import Reporter

PathLike = str | os.PathLike[str]


class FitResult(dict[str, Any]):
    """The content of ``result.json``, with the folder under ``out``. It prints as the report."""

    def __repr__(self) -> str:
        return fit_as_text(self, Path(self["out"]))


def fit(
    train: PathLike,
    *,
    budget: str | float = DEFAULT_BUDGET,
    model: PathLike | Sequence[PathLike] = (),
    out: PathLike | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    fine_tune: bool = True,
    **flags: Any,
) -> FitResult:
    """Make the best model that a time budget allows, from a few labelled rows.

    >>> result = torchdrop.study.fit("tickets.csv", budget="5m", test="checked.csv")
    >>> print(result)

    It does what ``torchdrop fit`` does. Calling it again resumes, and a larger budget searches on.

    Args:
        train: A file or folder of labelled data.
        budget: Wall time, as seconds or as text such as ``"10m"``.
        model: One or more Hub names or folders. By default, it chooses among a few.
        out: The run folder. By default, ``runs/`` and the name of ``train``.
        jobs: How many folds are trained at a time.
        ray: The address of a Ray cluster.
        overwrite: Whether to start again in a folder that holds other work.
        fine_tune: False stops at a linear head on the best frozen encoder.
        flags: The command's other flags, such as ``test``, ``unlabelled``, ``label`` or ``lr``.
            A training flag that is given is held fixed.

    Returns:
        The content of ``result.json``. The model is in the folder ``model`` below its ``out``.

    Raises:
        TorchdropError: If the input is bad, or the budget is too small.
    """
    models = [model] if isinstance(model, str | os.PathLike) else model or ()
    request = FitRequest(
        train=Path(train),
        out=default_folder(Path(train)) if out is None else Path(out),
        budget=parse_budget(budget),
        models=tuple(os.fspath(name) for name in models),
        given={name: _as_setting(name, v) for name, v in flags.items() if v is not None},
        jobs=jobs,
        ray=ray,
        overwrite=overwrite,
        fine_tune=fine_tune,
    )
    return FitResult(run_fit(request, Reporter(), Clock(request.budget)), out=str(request.out))


def _as_setting(name: str, value: Any) -> Any:
    """Convert a keyword's value to the type of its field, as the command line would."""
    kinds = value_types(name) if name in FLAGS else (object,)
    if isinstance(value, list | tuple):
        return tuple(map(str, value))
    if get_origin(kinds[0]) is tuple:
        return (str(value),)
    return kinds[0](value) if kinds[0] in (Path, str) else value
