"""Runs a finished run's model over new rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchdrop as td
from torchdrop.data.examples import readable_images
from torchdrop.data.formats.excel import split_sheet
from torchdrop.data.table import Column, Table, some_rows
from torchdrop.data.unlabelled import read_unlabelled
from torchdrop.errors import TorchdropError
from torchdrop.training.folder import RunFolder, read_result
from torchdrop.training.reporter import Reporter

if TYPE_CHECKING:
    from torchdrop.tasks.predictors import Predictor


@dataclass(frozen=True)
class Request:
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


def predict(request: Request, reporter: Reporter) -> list[Column]:
    """Return the input's columns and then the answers, with every row in its place."""
    result = _finished(request.run)
    if request.method is not None and request.samples is None:
        raise TorchdropError("--method chooses the noise for --samples: pass that too.")
    if request.beams is not None and result["task"] != "translation":
        raise TorchdropError(f"--beams is for translation, and this run is {result['task']}.")
    images = result["modality"] == "image"
    table, positions = read_unlabelled(
        request.input, result["columns"]["inputs"], images, request.text
    )
    _check_out(request, table, result)
    inputs = _inputs(table, positions, images, reporter)
    predictor = _load(request, result)
    # Rows of about one length need little padding.
    order = list(inputs) if images else sorted(inputs, key=lambda row: sum(map(len, inputs[row])))
    answers: dict[int, Any] = {}
    reporter.progress(0, len(starts := range(0, len(order), request.batch_size)))
    for done, start in enumerate(starts, 1):
        rows = order[start : start + request.batch_size]
        found = _answer(predictor, [inputs[row] for row in rows], request, result)
        answers.update(zip(rows, found, strict=True))
        reporter.progress(done, len(starts))
    names = ["prediction", "confidence", "uncertainty"][: 3 if request.samples else 2]
    added = [
        Column(name, [_rounded(answers[r][i]) if r in answers else None for r in range(len(table))])
        for i, name in enumerate(names)
    ]
    return [*_renamed(table.columns, names), *added]


def _finished(run: Path) -> dict[str, Any]:
    if (result := read_result(run)) is not None:
        return result
    if read_result(run.parent) is not None:
        raise TorchdropError(f"{run} is part of a run folder. Give the folder itself: {run.parent}")
    if RunFolder(run, overwrite=False).can_resume():
        raise TorchdropError(f"The run in {run} has not finished. Repeat its command to resume it.")
    cause = "it has no result.json of torchdrop's" if run.is_dir() else "there is no such folder"
    raise TorchdropError(f"{run} is not a run folder: {cause}. Give the --out of torchdrop train.")


def _check_out(request: Request, table: Table, result: dict[str, Any]) -> None:
    """The file that was read may have another name than the input, as a sheet's workbook has."""
    if (out := request.out) is None or not out.exists():
        return
    used = {request.run / name: "part of the run" for name in result["files"]}
    for file, role in {**used, split_sheet(table.path)[0]: "the input"}.items():
        if file.exists() and out.samefile(file):
            raise TorchdropError(f"--out {out} is {role}. Choose another file.")


def _inputs(
    table: Table, positions: Sequence[int], images: bool, reporter: Reporter
) -> dict[int, tuple[Any, ...]]:
    """The rows that can be answered, by their position."""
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
    if images:
        rows = list(inputs)
        sources: list[Any] = [source for (source,) in inputs.values()]
        readable = readable_images(table.path, sources, lambda i: table.where(rows[i]), notes)
        inputs = {rows[i]: inputs[rows[i]] for i in readable}
    for note in notes:
        reporter.note(note)
    return inputs


def _load(request: Request, result: dict[str, Any]) -> Predictor:
    import torch

    from torchdrop.tasks.predictors import HeadPredictor, TranslationPredictor
    from torchdrop.training.hardware import choose_device

    folder, trust = str((request.run / "model").absolute()), request.trust_remote_code
    predictor: Predictor
    if result["task"] == "translation":
        beams = request.beams or result["settings"]["beams"]
        predictor = TranslationPredictor(folder, result["settings"]["prefix"], beams, trust)
    else:
        predictor = HeadPredictor(folder, result["task"], result["modality"] == "image", trust)
    predictor.model.to(choose_device())
    if request.samples is not None:
        td.apply(predictor.model, request.method or result["method"])
        torch.manual_seed(request.seed)
    return predictor


def _answer(
    predictor: Predictor, inputs: list[Any], request: Request, result: dict[str, Any]
) -> list[Any]:
    try:
        return predictor.answer(inputs, request.samples)
    except TorchdropError as error:
        if not str(error).startswith("Nothing drops"):
            raise
        raise TorchdropError(
            f"Nothing drops in this model under {request.method or result['method']!r}, so all "
            "samples would be the same. Leave out --samples, or choose a noise with --method."
        ) from None


def _rounded(value: Any) -> Any:
    """The digits that single precision holds."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _renamed(columns: list[Column], added: list[str]) -> list[Column]:
    """No two columns may share a name, as when the input is an earlier prediction."""
    taken, renamed = set(added), []
    for column in columns:
        name = column.name
        while name in taken:
            name = f"input_{name}"
        taken.add(name)
        renamed.append(replace(column, name=name))
    return renamed
