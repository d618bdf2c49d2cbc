"""Writes the file of ``torchdrop review``: doubtful labels, or the rows to label next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchdrop.data import writers
from torchdrop.data.cells import Records
from torchdrop.data.copies import copy_groups
from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import Examples, readable_images
from torchdrop.data.reviewed import PROBABILITY, SUGGESTED
from torchdrop.data.table import Column, Table, name_key
from torchdrop.data.tags import SEPARATORS
from torchdrop.errors import TorchdropError
from torchdrop.inference.destination import check_not_an_input
from torchdrop.inference.evaluation import trained_on
from torchdrop.inference.model import LoadedModel, usable_inputs
from torchdrop.inference.next_rows import choose_rows
from torchdrop.inference.review_sheet import a_word_a_row, own_columns, renamed, stacked
from torchdrop.inference.run import FinishedRun
from torchdrop.report.fit.commands import refit_command
from torchdrop.report.wording import count
from torchdrop.tasks.base import InputsByRow
from torchdrop.tasks.tokens.spans import holds_spans
from torchdrop.tasks.tokens.tags import find_entities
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
    *texts, label = _column_names(run.result["columns"]["inputs"], run.result["columns"]["label"])
    named = {} if run.task.name == "tokens" else {"text": texts, "label": [label]}
    return f"{said}\nThen fit again:\n  {refit_command(run.result, run.path, request.out, named)}"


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
    columns = _training_columns(table, order, corpus, request.out)
    pairs = [found[row] or (None, None) for row in order]
    if corpus.task != "tokens":
        columns += _added(pairs, _separator(run, table))
    elif table.has_word_rows:
        columns = a_word_a_row(columns, _added(pairs))
    else:
        columns += _added(
            pairs if _has_tags(table, corpus) else _in_brackets(corpus, table, order, pairs)
        )
    doubtful = sum(verdict.probability < _DOUBTFUL for verdict in verdicts.values())
    advice = (
        f"The most doubtful come first, and {doubtful:,} have a label whose probability is below "
        f"{_DOUBTFUL}.\nCorrect the wrong labels in their own column, from the top, and stop when "
        "few are wrong."
    )
    return columns, advice


def _next_rows(
    request: ReviewRequest, path: Path, run: FinishedRun, reporter: Reporter
) -> tuple[list[Column], str]:
    task, trained = run.task, run.result["columns"]
    source, corpus = None, None
    if request.with_training_rows or request.train or run.find_data("train"):
        source, corpus = run.training_rows(request.train)
    own = task.table_of(source) if source else None
    if request.with_training_rows and own and corpus and _has_tags(own, corpus):
        raise TorchdropError(
            "New texts cannot share a file with lists of words and tags. Leave out "
            "--with-training-rows, and tag the chosen rows in your own tool."
        )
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
    flags: Any = run.settings.get("label")
    has_flags = isinstance(flags, list) and len(flags) > 1
    labels = run.result["labels"] if has_flags else [label]
    known = {name_key(column.name) for column in columns}
    columns += [
        Column(name, [None] * len(chosen)) for name in labels if name_key(name) not in known
    ]
    added = _added(
        [(row.prediction, row.confidence) for row in chosen.values()], _separator(run, own)
    )
    if request.with_training_rows and own and corpus:
        is_one_file = own.path.resolve() == table.path.resolve()  # it is partly labelled
        rows = [row for row in range(len(own)) if not (is_one_file and row in chosen)]
        below = _training_columns(own, rows, corpus, request.out)
        if has_flags:  # an empty cell will now mean that a row is not labelled
            used = set(corpus.splits["train"].numbers)
            noes = ["0" if own.numbers[row] in used else None for row in rows]
            for i in map(own.find, flags):
                below[i] = replace(
                    below[i], cells=[c or no for c, no in zip(below[i].cells, noes, strict=True)]
                )
        columns = stacked(columns, below)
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


def _has_tags(table: Table, corpus: Corpus) -> bool:
    """Whether entities are given as a tag for each word, and not as spans."""
    return corpus.task == "tokens" and not holds_spans(
        table.columns[table.find(corpus.label_column)]
    )


def _in_brackets(corpus: Corpus, table: Table, rows: list[int], verdicts: list[Any]) -> list[Any]:
    """Show suggested tags in their sentence, as in ``to [place: New York] today``."""
    train, found = corpus.splits["train"], []
    sentences = dict(zip(train.numbers, train.inputs, strict=True))
    for row, (tags, probability) in zip(rows, verdicts, strict=True):
        words = list(sentences[table.numbers[row]][0].words) if tags else []
        for start, end, label in find_entities(tags or ()):
            words[start] = f"[{label}: {words[start]}"
            words[end - 1] += "]"
        found.append((" ".join(words) or None, probability))
    return found


def _separator(run: FinishedRun, table: Table | None) -> str | None:
    """Return what joins several labels in the training file's cells, or None if they are lists."""
    label, given = run.result["columns"]["label"], run.settings.get("label_separator")
    columns = [column for column in table.columns if column.name == label] if table else []
    cells = [cell for column in columns for cell in column.filled()]
    if any(not isinstance(cell, str) or cell[0] in "[{(" for cell in cells):
        return None
    marks = (mark for mark in SEPARATORS if any(mark in cell for cell in cells))
    return {r"\n": "\n", r"\t": "\t"}.get(given or "", given) or next(marks, SEPARATORS[0])


def _added(
    verdicts: Sequence[tuple[Any, float | None]], separator: str | None = None
) -> list[Column]:
    """Suggestions take the form of the labels, so that they can be copied over."""

    def as_a_label(own: Any) -> Any:
        if not isinstance(own, list) or isinstance(own, Records):
            return own
        return separator.join(own) if separator and own else Records(own)

    chances = [chance and float(f"{chance:.4g}") for _, chance in verdicts]
    return [
        Column(SUGGESTED, [as_a_label(own) for own, _ in verdicts]),
        Column(PROBABILITY, chances),
    ]
