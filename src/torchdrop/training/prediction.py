"""Runs a finished run's model over new rows."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchdrop as td
from torchdrop.data.table import Column, Table, some_rows
from torchdrop.data.writers import check_fit
from torchdrop.errors import NothingDropsError, TorchdropError
from torchdrop.plugins import load_plugins
from torchdrop.tasks import registry
from torchdrop.tasks.base import InputsByRow, Task
from torchdrop.training.destination import check_out
from torchdrop.training.folder import RunFolder, check_result, read_result
from torchdrop.training.reporter import Reporter

if TYPE_CHECKING:
    from torchdrop.tasks.predictor import Predictor, RowPrediction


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


def predict(request: PredictionRequest, reporter: Reporter) -> list[Column]:
    """Return the input's columns and then the answers, with every row in its place.

    Raises:
        TorchdropError: If the run folder, the input or a flag cannot be used.
    """
    result = _read_finished(request.run)
    if not result.get("fit", {}).get("finished", True):
        reporter.note(
            f"The fit in {request.run} has not finished, so this is its first, frozen model. "
            "Repeat its command to resume it."
        )
    if request.method is not None and request.samples is None:
        raise TorchdropError("--method chooses the noise for --samples: pass that too.")
    task = registry.find(result["task"], result["modality"])
    _check_label_flags(request, task, result)
    overrides = {} if request.beams is None else {"beams": request.beams}
    registry.check_flags(task, overrides)
    table, positions = task.read_unlabelled(
        request.input, result["columns"]["inputs"], request.text
    )
    check_out(request.out, table.path, request.run, result)
    given = table.as_written() if table.as_written else table.columns
    check_fit(request.out, given)
    inputs = _usable_inputs(task, table, positions, reporter)
    load_plugins(request.plugin)
    method = None if request.samples is None else _sampling_method(request, result)
    predictor = _load_predictor(task, request, result["settings"] | overrides, method)
    order, top = list(inputs), min(request.top or 0, len(result["labels"] or ()))
    if request.top and top < request.top:
        reporter.note(f"--top is {request.top:,}, and the model has only {top:,} labels.")
    answers: dict[int, dict[str, Any]] = {}
    reporter.progress(0, len(starts := range(0, len(order), request.batch_size)))
    for done, start in enumerate(starts, 1):
        rows = order[start : start + request.batch_size]
        try:
            found = predictor.predict([inputs[row] for row in rows], request.samples)
        except NothingDropsError:
            raise NothingDropsError(
                f"Nothing drops in this model under {method!r}, so all samples would be the same. "
                "Leave out --samples, or choose a noise with --method."
            ) from None
        answers.update((row, _cells(one, top)) for row, one in zip(rows, found, strict=True))
        reporter.progress(done, len(starts))
    for note in predictor.notes():
        reporter.note(f"{table.path}: {note}")
    if request.abstain_below is not None:
        _abstain(list(answers.values()), request.abstain_below, reporter)
    names = ["prediction", "confidence", "uncertainty"][: 3 if request.samples else 2]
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


def _check_label_flags(request: PredictionRequest, task: Task, result: dict[str, Any]) -> None:
    """Refuse a ``--top`` or an ``--abstain-below`` that cannot be honoured."""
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
    if least is not None and not 0 <= least <= 1:
        raise TorchdropError(
            f"--abstain-below takes a probability from 0 to 1, such as 0.8, and not {least:g}."
        )


def _cells(found: RowPrediction, top: int) -> dict[str, Any]:
    """Return the cells that one row gains, with its ``top`` likeliest labels, by their column."""
    cells = {name: getattr(found, name) for name in ("prediction", "confidence", "uncertainty")}
    if top and found.probabilities is None:
        raise TorchdropError("--top is for models that label a whole row. Leave it out.")
    chances = found.probabilities or {}
    for rank, label in enumerate(heapq.nlargest(top, chances, key=chances.__getitem__), 1):
        cells |= {f"label_{rank}": label, f"probability_{rank}": chances[label]}
    return {name: _rounded(value) for name, value in cells.items()}


def _abstain(answers: list[dict[str, Any]], least: float, reporter: Reporter) -> None:
    """Remove the predictions whose confidence is below ``least``, and report how many they are."""
    unsure = [a for a in answers if a["confidence"] is not None and a["confidence"] < least]
    for answer in unsure:
        answer["prediction"] = None
    reporter.note(
        f"Left {len(unsure):,} of {len(answers):,} rows unanswered, "
        f"as their confidence is below {least:g}."
    )


def _read_finished(run: Path) -> dict[str, Any]:
    if (result := read_result(run)) is not None:
        check_result(run, result)
        return result
    if read_result(run.parent) is not None:
        raise TorchdropError(f"{run} is part of a run folder. Give the folder itself: {run.parent}")
    if RunFolder(run, overwrite=False).can_resume():
        raise TorchdropError(f"The run in {run} has not finished. Repeat its command to resume it.")
    cause = "it has no result.json of torchdrop's" if run.is_dir() else "there is no such folder"
    raise TorchdropError(f"{run} is not a run folder: {cause}. Give the --out of fit or train.")


def _usable_inputs(
    task: Task, table: Table, positions: Sequence[int], reporter: Reporter
) -> InputsByRow:
    """Return the rows that can be answered, in the order of their batches, and note the others."""
    notes = list(table.notes)
    cells = zip(*(table.columns[i].cells for i in positions), strict=True)
    inputs = {row: tuple(c or "" for c in some) for row, some in enumerate(cells) if any(some)}
    if not inputs:
        raise TorchdropError(f"The input column of {table.path} is empty in every row.")
    if empty := [number for row, number in enumerate(table.numbers) if row not in inputs]:
        notes.append(
            f"{table.path}: {len(empty):,} row(s) have an empty input, and get no prediction "
            f"({some_rows(empty)})."
        )
    inputs = task.arrange_inputs(table, inputs, notes)
    for note in notes:
        reporter.note(note)
    return inputs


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


def _load_predictor(
    task: Task, request: PredictionRequest, settings: dict[str, Any], method: str | None
) -> Predictor:
    import torch

    from torchdrop.training.hardware import choose_device

    folder = str((request.run / "model").absolute())
    predictor = task.load_predictor(folder, settings, request.trust_remote_code)
    predictor.model.to(choose_device())
    if method is not None:
        td.apply(predictor.model, method)
        torch.manual_seed(request.seed)
    return predictor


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
