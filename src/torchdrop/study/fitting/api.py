"""``torchdrop.study.fit``."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_origin

from torchdrop.data.memory import as_table, holding
from torchdrop.data.table import Table
from torchdrop.errors import InputError
from torchdrop.report.fit.page import fit_as_page
from torchdrop.report.fit.terminal import fit_as_text
from torchdrop.report.notebook import framed
from torchdrop.settings import FLAGS, value_types
from torchdrop.study.budget import Clock, parse_budget
from torchdrop.study.fitting.request import DEFAULT_BUDGET, FitRequest, default_folder
from torchdrop.study.fitting.run import run_fit
from torchdrop.training.reporter import Reporter

PathLike = str | os.PathLike[str]


class FitResult(dict[str, Any]):
    """The content of ``result.json``, with any folder under ``out``.

    It prints as the report, and a notebook shows it as the page.
    """

    @property
    def text(self) -> str:
        return fit_as_text(self, Path(self["out"]) if "out" in self else None)

    @property
    def page(self) -> str:
        return fit_as_page(self, Path(self["out"]) if "out" in self else None)

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return str(framed(self.page))


def fit(
    train: Any,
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
        train: A file or folder of labelled data, a DataFrame, or a Hugging Face Dataset.
        budget: Wall time, as seconds or as text such as ``"10m"``.
        model: One or more Hub names or folders. By default, it chooses among a few.
        out: The run folder. By default, ``runs/`` and the name of ``train``.
        jobs: How many folds are trained at a time.
        ray: The address of a Ray cluster.
        overwrite: Whether to start again in a folder that holds other work.
        fine_tune: False stops at a linear head on the best frozen encoder.
        flags: The command's other flags, such as ``test``, ``unlabelled``, ``label`` or ``lr``.
            A training flag that is given is held fixed. ``test`` and ``unlabelled`` may be
            in memory too.

    Returns:
        The content of ``result.json``. The model is in the folder ``model`` below its ``out``.

    Raises:
        TorchdropError: If the input is bad, or the budget is too small.
    """
    flags |= {"out": out, "jobs": jobs, "ray": ray, "overwrite": overwrite, "fine_tune": fine_tune}
    return fit_and_report(train, Reporter(), budget, model, **flags)


def fit_and_report(
    train: Any, reporter: Reporter, budget: str | float, model: Any, **flags: Any
) -> FitResult:
    """Do what ``fit`` does, and tell ``reporter`` of its progress."""
    clock, given = Clock(parse_budget(budget)), {"train": train} | flags
    given = {name: _as_plain(value) for name, value in given.items() if value is not None}
    tables = {
        name: _as_rows(name, value)
        for name in ("train", "test", "unlabelled")
        if not isinstance(value := given.get(name, ""), str | os.PathLike)
    }
    given |= {name: table.path for name, table in tables.items()}
    path, out = Path(given.pop("train")), given.pop("out", None)
    own = {
        name: given.pop(name) for name in ("jobs", "ray", "overwrite", "fine_tune") if name in given
    }
    request = FitRequest(
        train=path,
        out=default_folder(path) if out is None else Path(out),
        budget=clock.budget,
        models=tuple(map(str, [model] if isinstance(model, str | os.PathLike) else model or ())),
        given={name: _as_setting(name, value) for name, value in given.items()},
        **own,
    )
    with holding(*tables.values()), _random_state_kept():
        result = run_fit(request, reporter, clock)
    return FitResult(result, out=str(request.out))


def _as_plain(value: Any) -> Any:
    """NumPy's numbers, as a grid search passes them, are not Python's."""
    return value.item() if getattr(value, "shape", None) == () else value


def _as_rows(name: str, rows: Any) -> Table:
    table = rows if isinstance(rows, Table) else as_table(name, rows)
    if not len(table):
        raise InputError(f"{name} has no rows.")
    return table


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Training seeds the global generators, which the caller's own draws should not notice."""
    import numpy as np
    import torch

    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _as_setting(name: str, value: Any) -> Any:
    """Convert a keyword's value to the type of its field, as the command line would."""
    kinds = value_types(name) if name in FLAGS else (object,)
    if kinds[0] in (int, float) and not isinstance(value, float | int):
        raise InputError(f"{name} takes a number, not {value!r}.")
    if isinstance(value, list | tuple):
        return tuple(map(str, value))
    if get_origin(kinds[0]) is tuple:
        return (str(value),)
    return kinds[0](value) if kinds[0] in (Path, str) else value
