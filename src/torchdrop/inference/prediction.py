"""Runs a finished run's model over new rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchdrop as td
from torchdrop.data.table import Column, Table
from torchdrop.data.writers import check_fit
from torchdrop.errors import NothingDropsError, TorchdropError
from torchdrop.inference.destination import check_out
from torchdrop.inference.model import LoadedModel, check_novelty, usable_inputs
from torchdrop.inference.run import FinishedRun
from torchdrop.plugins import load_plugins
from torchdrop.tasks import registry
from torchdrop.training.reporter import Reporter

if TYPE_CHECKING:
    from torchdrop.tasks.predictor import RowPrediction

_Cells = dict[str, Any]


@dataclass(frozen=True)
class PredictionRequest:
    """Each field is an argument of ``torchdrop predict``."""

    run: Path
    input: Path
    text: Sequence[str] = ()
    samples: int | None = None
    method: str | None = None
    beams: int | None = None
    batch_size: int = 32
    seed: int = 0
    trust_remote_code: bool = False
    out: Path | None = None
    plugin: Sequence[str] = ()
    top: int | None = None
    abstain_below: float | None = None
    max_novelty: float | None = None
    threshold: float | None = None


def predict(request: PredictionRequest, reporter: Reporter) -> list[Column]:
    """Return the input's columns and then the answers, with every row in its place.

    Raises:
        TorchdropError: If the run folder, the input or a flag cannot be used.
    """
    run = FinishedRun(request.run, reporter)
    result, task, labels = run.result, run.task, run.result["labels"] or []
    _check_flags(request, run)
    overrides = {"beams": request.beams, "label_threshold": request.threshold}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    registry.check_flags(task, overrides)
    table, positions = task.read_unlabelled(
        request.input, result["columns"]["inputs"], request.text
    )
    check_out(request.out, table.path, request.run, result)
    given = table.as_written() if table.as_written else table.columns
    check_fit(request.out, given)
    inputs = usable_inputs(task, table, positions, reporter)
    load_plugins(request.plugin)
    method = None if request.samples is None else _sampling_method(request, result)
    model = LoadedModel(run, overrides, request.trust_remote_code)
    if method is not None:
        import torch

        td.apply(model.predictor.model, method)
        torch.manual_seed(request.seed)
    top, least, most = (
        min(request.top or 0, len(labels)),
        request.abstain_below,
        request.max_novelty,
    )
    if request.top and top < request.top:
        reporter.note(f"--top is {request.top:,}, and the model has only {top:,} labels.")
    found = model.stream(
        inputs,
        reporter,
        batch_size=request.batch_size,
        samples=request.samples,
        novelty=most is not None,
    )
    try:
        answers = {row: _cells(one, labels, top) for row, one in found}
    except NothingDropsError:
        raise NothingDropsError(
            f"Nothing drops in this model under {method!r}, so all samples would be the same. "
            "Leave out --samples, or choose a noise with --method."
        ) from None
    for note in model.predictor.notes():
        reporter.note(f"{table.path}: {note}")
    names = ["prediction", "confidence", "uncertainty"][: 3 if request.samples else 2]
    if least is not None:
        left = _abstain(answers, "confidence", lambda confidence: confidence < least)
        reporter.note(f"{left}, as their confidence is below {least:g}.")
    if most is not None:
        names.append("novelty")
        left = _abstain(answers, "novelty", lambda novelty: novelty > most)
        reporter.note(f"{left}, as their novelty is above {most:g}.")
    names += [f"{name}_{rank}" for rank in range(1, top + 1) for name in ("label", "probability")]
    added = [
        Column(name, [answers[r][name] if r in answers else None for r in range(len(table))])
        for name in names
    ]
    return [_in_its_rows(c, table) for c in (*_without_name_clashes(given, names), *added)]


def _in_its_rows(column: Column, table: Table) -> Column:
    """Put back the empty rows that the reader left out, so that row n is the input's row n."""
    if table.extent is None or len(table.extent) == len(table):
        return column
    cells = dict(zip(table.numbers, column.cells, strict=True))
    return replace(column, cells=[cells.get(number) for number in table.extent])


def _check_flags(request: PredictionRequest, run: FinishedRun) -> None:
    """Refuse a flag that cannot be honoured."""
    if request.method is not None and request.samples is None:
        raise TorchdropError("--method chooses the noise for --samples: pass that too.")
    task, result = run.task, run.result
    top, least = request.top, request.abstain_below
    for flag, value in (("--top", top), ("--abstain-below", least)):
        if value is not None and not result["labels"]:
            raise TorchdropError(
                f"{flag} is for models that choose among labels, and this run's task is {task}. "
                "Leave it out."
            )
    if top is not None and top < 1:
        raise TorchdropError(f"--top must be 1 or more, not {top}.")
    if top and request.out is not None and request.out.suffix.lower() == ".txt":
        raise TorchdropError("A .txt file has no room for the columns of --top. Write a .csv file.")
    if request.threshold is not None and task.name != "multilabel":
        raise TorchdropError(
            f"--threshold is for models that give a row several labels, and this run's task is "
            f"{task}. To leave unsure rows unanswered, pass --abstain-below."
        )
    shares = {
        "abstain-below": least,
        "threshold": request.threshold,
        "max-novelty": request.max_novelty,
    }
    for flag, value in shares.items():
        if value is not None and not 0 <= value <= 1:
            raise TorchdropError(
                f"--{flag} takes a probability from 0 to 1, such as 0.8, and not {value:g}."
            )
    if request.max_novelty is not None:
        check_novelty(run)


def _cells(found: RowPrediction, labels: Sequence[str], top: int) -> _Cells:
    """Return the cells that one row gains, with its ``top`` likeliest labels, by their column."""
    names = ("prediction", "confidence", "uncertainty", "novelty")
    cells, chances = {name: getattr(found, name) for name in names}, found.probabilities
    if top and chances is None:
        raise TorchdropError("--top is for models that label a whole row. Leave it out.")
    for rank, label in enumerate((-chances).argsort(stable=True)[:top] if top else (), 1):
        cells |= {f"label_{rank}": labels[label], f"probability_{rank}": float(chances[label])}
    return {name: _rounded(value) for name, value in cells.items()}


def _abstain(answers: dict[int, _Cells], column: str, fails: Callable[[float], bool]) -> str:
    """Remove the predictions whose value in a column fails a test, and say how many they are."""
    failed = [
        cells for cells in answers.values() if cells[column] is not None and fails(cells[column])
    ]
    for cells in failed:
        cells["prediction"] = None
    return f"Left {len(failed):,} of {len(answers):,} rows unanswered"


def _sampling_method(request: PredictionRequest, result: dict[str, Any]) -> str:
    """Return the spec of the sub-models' noise, once it is known to parse."""
    method = request.method or result["method"]
    try:
        td.parse(method)
    except TorchdropError as error:
        if request.method:
            raise
        # A run folder may come from anyone, so the plugins that it names are never imported.
        raise TorchdropError(
            f"The run's method, {method!r}, is not known here. Pass --plugin with the file or "
            f"module that defines it, or choose a noise with --method. The cause: {error}"
        ) from None
    return method


def _rounded(value: Any) -> Any:
    """Round a float to the digits that single precision holds."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _without_name_clashes(columns: list[Column], added: list[str]) -> list[Column]:
    """Rename input columns that have a name in ``added``, as an earlier prediction's do."""
    taken, renamed, repeats = set(added), [], Counter[str]()
    for column in columns:
        name = column.name
        while name in taken:
            repeats[column.name] += 1
            count = repeats[column.name]
            name = "input_" * count + column.name if count <= 3 else f"input{count}_{column.name}"
        taken.add(name)
        renamed.append(replace(column, name=name))
    return renamed
