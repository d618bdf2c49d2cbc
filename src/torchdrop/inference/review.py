"""Writes the file of ``torchdrop review``: doubtful labels, or the rows to label next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchdrop.data import writers
from torchdrop.data.copies import copy_groups
from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples, readable_images
from torchdrop.data.reviewed import PROBABILITY, SUGGESTED
from torchdrop.data.table import Column, Table, name_key
from torchdrop.errors import TorchdropError
from torchdrop.inference.destination import check_not_an_input
from torchdrop.inference.evaluation import trained_on
from torchdrop.inference.model import LoadedModel, usable_inputs
from torchdrop.inference.next_rows import choose_rows
from torchdrop.inference.review_sheet import own_columns, renamed, stacked
from torchdrop.inference.run import FinishedRun
from torchdrop.report.fit.commands import refit_command
from torchdrop.report.wording import count
from torchdrop.tasks.base import InputsByRow
from torchdrop.training.reporter import Reporter

_COUNT = 50
_DOUBTFUL = 0.05


@dataclass(frozen=True)
class ReviewRequest:
    """Each field is an argument of ``torchdrop review``."""

    run: Path
    out: Path
    unlabelled: Path | None = None
    count: int | None = None
    with_training_rows: bool = False
    train: Path | None = None
    overwrite: bool = False
    text: Sequence[str] = ()
    trust_remote_code: bool = False


def write_review(request: ReviewRequest, reporter: Reporter) -> str:
    """Write the file, and return what the user should do with it.

    Raises:
        TorchdropError: If the run, its training file or a flag cannot be used.
    """
    run = FinishedRun(request.run, reporter)
    _check(request, run)
    if request.unlabelled is None:
        columns, advice = _doubtful_labels(request, run, reporter)
    else:
        columns, advice = _next_rows(request, request.unlabelled, run, reporter)
    writers.write_columns(request.out, columns)
    said = f"Wrote {count(len(columns[0].cells), 'row')} to {request.out}. {advice}"
    if request.unlabelled and not request.with_training_rows:
        return f"{said}\nThen add them to the training rows, as --with-training-rows does for you."
    return f"{said}\nThen fit again:\n  {refit_command(run.result, run.path, request.out)}"


def _check(request: ReviewRequest, run: FinishedRun) -> None:
    out = request.out
    if run.task.name == "translation":
        raise TorchdropError(
            "review is for labels that are classes, numbers or entities. The report of `torchdrop "
            "evaluate` lists the worst translations."
        )
    if not request.unlabelled and (request.count or request.with_training_rows or request.text):
        raise TorchdropError(
            "--count, --text and --with-training-rows are for choosing the rows to label next. "
            "Pass those rows as --unlabelled."
        )
    if out.suffix.lower() == ".txt":
        raise TorchdropError("A .txt file has no room for labels. Write a .xlsx or .csv file.")
    writers.check_destination(out)
    check_not_an_input(
        out, [*filter(None, (request.unlabelled, request.train))], run.path, run.result
    )
    if out.exists() and not request.overwrite:
        raise TorchdropError(
            f"{out} exists, and may hold edits. Choose another --out, or pass --overwrite."
        )


def _doubtful_labels(
    request: ReviewRequest, run: FinishedRun, reporter: Reporter
) -> tuple[list[Column], str]:
    source, corpus = run.training_rows(request.train)
    table = run.task.table_of(source)
    writers.check_fit(request.out, table.columns)

    from torchdrop.inference.doubts import judge_labels

    verdicts = judge_labels(run, corpus, request.trust_remote_code, reporter)
    found = [verdicts.get(number) for number in table.numbers]
    order = sorted(range(len(table)), key=lambda row: own.probability if (own := found[row]) else 2)
    if unjudged := len(corpus.splits["train"]) - len(verdicts):
        reporter.note(f"The fit did not hold out {count(unjudged, 'row')}. They come last.")
    added = _added([found[row] or (None, None) for row in order])
    doubtful = sum(verdict.probability < _DOUBTFUL for verdict in verdicts.values())
    advice = (
        f"The most doubtful come first, and {doubtful:,} have a label whose probability is below "
        f"{_DOUBTFUL}.\nCorrect the wrong labels in their own column, from the top, and stop when "
        "few are wrong."
    )
    return _training_columns(table, order, corpus, request.out) + added, advice


def _next_rows(
    request: ReviewRequest, path: Path, run: FinishedRun, reporter: Reporter
) -> tuple[list[Column], str]:
    task, trained = run.task, run.result["columns"]
    source, corpus = None, None
    if request.with_training_rows or request.train or run.find_data("train"):
        source, corpus = run.training_rows(request.train)
    table, positions = task.read_unlabelled(path, trained["inputs"], request.text)
    inputs = _new_inputs(run, corpus, table, usable_inputs(task, table, positions, reporter))
    wanted = request.count or _COUNT
    if len(inputs) < wanted:
        reporter.note(f"{path} has only {count(len(inputs), 'row')} that are new and different.")
    model = LoadedModel(run, trust=request.trust_remote_code)
    chosen = choose_rows(model.stream(inputs, reporter), wanted)

    *input_names, label = _column_names(trained["inputs"], trained["label"])
    columns = own_columns(table, list(chosen), positions, request.out, task.modality == "image")
    if request.with_training_rows or not table.has_header:
        columns = renamed(columns, dict(zip(positions, input_names, strict=True)))
    flags = run.settings.get("label")
    labels = run.result["labels"] if isinstance(flags, list) and flags[1:] else [label]
    known = {name_key(column.name) for column in columns}
    columns += [
        Column(name, [None] * len(chosen)) for name in labels if name_key(name) not in known
    ]
    added = _added([(row.prediction, row.confidence) for row in chosen.values()])
    if request.with_training_rows and source and corpus:
        own = task.table_of(source)
        if own.path.resolve() == table.path.resolve():  # its labels are partly filled in
            rows = [row for row in range(len(own)) if row not in chosen]
        else:
            rows = list(range(len(own)))
        columns = stacked(columns, _training_columns(own, rows, corpus, request.out))
        added = [replace(c, cells=[*c.cells, *[None] * len(rows)]) for c in added]
    return columns + added, f"Fill in {', '.join(map(repr, labels))} for the first {len(chosen):,}."


def _new_inputs(
    run: FinishedRun, corpus: Corpus | None, table: Table, inputs: InputsByRow
) -> InputsByRow:
    """Leave out the copies of labelled rows, and all but one of any other copies."""
    rows = list(inputs)
    pool = Examples(table.path, list(inputs.values()), [None] * len(rows), rows)
    if run.task.modality == "image":
        hashes = readable_images(table.path, [image for (image,) in pool.inputs], pool.where, [])
        pool = replace(pool, hashes=list(hashes.values()))
    known = [corpus.splits["train"]] if corpus else []
    first = sum(map(len, known))
    groups = copy_groups(Examples.joined([*known, pool]))[first:]
    is_seen = None if corpus else trained_on(run, pool)
    new = [
        row
        for place, row in enumerate(rows)
        if groups[place] == first + place and (is_seen is None or not is_seen[place])
    ]
    if not new:
        raise TorchdropError(f"Every row of {table.path} is labelled already. Give other rows.")
    return {row: inputs[row] for row in new}


def _training_columns(table: Table, rows: Sequence[int], corpus: Corpus, out: Path) -> list[Column]:
    """Return rows of the training file. If it has no header, its input and label get names."""
    inputs = list(map(table.find, corpus.input_columns))
    columns = own_columns(table, rows, inputs, out, corpus.modality == "image")
    if not corpus.label_column.isdecimal():
        return columns
    names = _column_names(corpus.input_columns, corpus.label_column)
    return renamed(
        columns, dict(zip([*inputs, table.find(corpus.label_column)], names, strict=True))
    )


def _column_names(inputs: Sequence[str], label: str) -> list[str]:
    if not label.isdecimal():
        return [*inputs, label]
    return [*(f"text{i}" if inputs[1:] else "text" for i in range(1, len(inputs) + 1)), "label"]


def _added(verdicts: Sequence[tuple[Any, float | None]]) -> list[Column]:
    chances = [chance and float(f"{chance:.4g}") for _, chance in verdicts]
    return [Column(SUGGESTED, [label for label, _ in verdicts]), Column(PROBABILITY, chances)]
