"""Reads tables of labelled texts or images, and infers the kind of their labels."""

from __future__ import annotations

from torchdrop.data import several_labels, tags, targets
from torchdrop.data.columns import choose_roles, match_roles, with_image_files
from torchdrop.data.corpus import Corpus
from torchdrop.data.examples import take_examples
from torchdrop.data.readers import read_table
from torchdrop.data.table import Table, holds_images
from torchdrop.errors import TorchdropError
from torchdrop.tasks.base import DataSource
from torchdrop.tasks.common.labelled.kinds import CLASSIFICATION, KINDS, MULTILABEL, REGRESSION

TEXT, IMAGE = "text", "image"


def read_labelled(source: DataSource) -> Corpus:
    """Read the splits. The training file decides the columns, the modality and the labels' kind."""
    paths, text, labels = source.paths, source.text, source.labels
    kind = next((kind for kind in KINDS if kind.name == source.task), None)
    first = source.train_table
    header = [column.name for column in first.columns]
    flag_columns = labels if len(labels) > 1 else ()
    if flag_columns:
        first, labels = tags.join_flags(first, flag_columns, source.as_written), [str(len(header))]
    roles = choose_roles(first, text, labels[0] if labels else None)
    first = _with_plain_labels(with_image_files(first, roles.inputs), roles.label, source)
    inputs, target = [first.columns[i] for i in roles.inputs], first.columns[roles.label]
    images = holds_images(inputs[0])
    if images and len(inputs) > 1:
        raise TorchdropError("Images cannot be paired with a second column: pass --text once.")
    may_be_single = kind is not MULTILABEL and not (flag_columns or source.as_written)
    are_single = may_be_single and several_labels.has_lists_of_one(first, target, source.task)
    if are_single:
        first = several_labels.without_lists_of_one(first, roles.label)
        target = first.columns[roles.label]
    if tags.holds_lists(target) or source.label_separator:
        if kind not in (None, MULTILABEL):
            raise TorchdropError(
                f"{first.path} has several labels a row: leave out --task {source.task}."
            )
        kind = MULTILABEL
    is_open = kind is None and not source.as_written
    if is_open and several_labels.has_several_in_a_cell(first, target, bool(source.decimal_mark)):
        kind = MULTILABEL

    tables, places = [first], [roles]
    for path in list(paths.values())[1:]:
        table = read_table(path, header)
        if flag_columns:
            table = tags.join_flags(
                table, flag_columns, source.as_written, target.class_names or ()
            )
        places.append(match_roles(table, first, roles))
        table = _with_plain_labels(table, places[-1].label, source)
        table = (
            several_labels.without_lists_of_one(table, places[-1].label) if are_single else table
        )
        tables.append(with_image_files(table, places[-1].inputs) if images else table)
    if kind is MULTILABEL:
        labelled = [(t, p.label) for t, p in zip(tables, places, strict=True)]
        tables = tags.split_tags(labelled, source.label_separator)

    notes: list[str] = []
    splits = {}
    for name, table, place in zip(paths, tables, places, strict=True):
        notes += table.notes
        if name == "train" and not table.has_header:
            notes.append(f"{table.path} has no header: its first row is data.")
        splits[name] = take_examples(table, place, images, notes)

    if kind is None:
        are_amounts = source.decimal_mark or targets.are_amounts(splits["train"], target)
        kind = REGRESSION if are_amounts else CLASSIFICATION
    if source.classes is not None:
        splits = {
            name: targets.match_classes(s, source.classes, target.class_names)
            for name, s in splits.items()
        }
    if kind is not REGRESSION and not source.as_written:
        if not (target.class_names or first.path.is_dir() or source.classes):
            splits = targets.merge_spellings(splits, notes)
        if kind is CLASSIFICATION and is_open:
            is_spread = several_labels.has_a_row_for_each_label(splits["train"])
            kind = MULTILABEL if is_spread else kind
        if kind is MULTILABEL and not flag_columns:
            splits = several_labels.join_rows(splits, notes)
    classes = list(source.classes) if source.classes else None
    if classes is None:
        splits, classes = kind.parse(splits, target.class_names, source, notes)
    return Corpus(
        splits=splits,
        task=kind.name,
        modality=IMAGE if images else TEXT,
        input_columns=[column.name for column in inputs],
        label_column=target.name,
        classes=classes,
        notes=notes,
        strata=kind.strata,
    )


def _with_plain_labels(table: Table, label: int, source: DataSource) -> Table:
    return table if source.as_written else several_labels.without_fasttext_prefix(table, label)
