"""Brings the tables that people keep tagged words in to one layout: a sentence in each row."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, islice, pairwise
from typing import Any

from torchdrop.data import names
from torchdrop.data.formats.conll import TAG, TAG_NAMES, WORD_NAMES
from torchdrop.data.literals import as_list
from torchdrop.data.table import Column, Table, name_key
from torchdrop.errors import TorchdropError
from torchdrop.tasks.tokens import spans
from torchdrop.tasks.tokens.tags import OUTSIDE, with_prefixes

_SAMPLE_CELLS = 2000
_SPAN_NAMES = ("spans", "entities", "label", "labels")
_GROUP_NAME = re.compile(r"sent|doc|seq|utter|para|tweet|post|text|id$")


def _sample(column: Column) -> list[Any]:
    return list(islice(column.filled(), _SAMPLE_CELLS))


def _are_tags(items: Sequence[Any]) -> bool:
    """Return whether most of the items are O or have a position, and some are each."""
    if not all(isinstance(item, str) for item in items):
        return False
    counts = Counter(items)
    spelt = with_prefixes(counts)
    fitting = [tag for tag in counts if TAG.fullmatch(spelt.get(tag, tag))]
    has_both = OUTSIDE in {spelt.get(tag, tag) for tag in counts} and any(
        len(t) > 1 for t in fitting
    )
    return has_both and sum(counts[tag] for tag in fitting) > 0.9 * len(items)


def _items(cell: Any) -> list[Any]:
    found = as_list(cell)
    return found if found is not None else _split_tags(cell) if isinstance(cell, str) else [cell]


def _split_tags(cell: str) -> list[str]:
    return cell.replace(",", " ").split()


def _holds_tags(column: Column) -> bool:
    return _are_tags([item for cell in _sample(column) for item in _items(cell)])


def holds_sentences(column: Column) -> bool:
    """Return whether a column has spans, or several tags in a row."""
    is_long = any(len(_items(cell)) > 1 for cell in _sample(column))
    return spans.holds_spans(column) or (is_long and _holds_tags(column))


def _holds_single_words(column: Column) -> bool:
    sample = _sample(column)
    words = sum(isinstance(cell, str) and " " not in cell and not as_list(cell) for cell in sample)
    return words > 0.95 * len(sample)


def _named(table: Table, wanted: Sequence[str], among: Sequence[int]) -> int | None:
    keys = {name_key(table.columns[i].name): i for i in reversed(among)}
    return next((keys[name] for name in wanted if name in keys), None)


def holds_entities(table: Table, label: str | None) -> bool:
    """Return whether a table's labels are spans or entity tags, and not classes."""
    every = range(len(table.columns))
    classes = _named(table, (*names.LABELS, *names.CLASSES), every)
    chosen = [table.find(label)] if label else every if classes is None else [classes]
    columns = [table.columns[i] for i in chosen]
    if any(spans.holds_spans(column) or _holds_tags(column) for column in columns):
        return True
    listed = _named(table, WORD_NAMES, every)
    if listed is not None and as_list(next(table.columns[listed].filled(), None)):
        others = (column for column in columns if column is not table.columns[listed])
        return any(_are_alike_in_length(table.columns[listed], column) for column in others)
    # Plain tags, such as PER, look like any classes but for the many words outside an entity.
    words = _named(table, (*WORD_NAMES, *names.TEXTS), every)
    has_words = words is not None and _holds_single_words(table.columns[words])
    counts = (Counter(map(str, _sample(column))) for column in columns)
    return has_words and any(2 * found[OUTSIDE] > found.total() > 0 for found in counts)


def as_sentences(
    table: Table, text: str | None, label: str | None, as_written: bool
) -> tuple[Table, int | None]:
    """Return a table with lists of words and tags in each row, and its words' column if known."""
    every = range(len(table.columns))
    candidates = [table.find(label)] if label else every
    if found := [i for i in candidates if spans.holds_spans(table.columns[i])]:
        named = _named(table, _SPAN_NAMES, found)
        return _from_spans(table, text, found[0] if named is None else named, as_written)
    table = _with_lists(table)
    if any(isinstance(cell, list) for column in table.columns for cell in _sample(column)[:20]):
        return _with_split_words(table, text), None
    words = table.find(text) if text else _word_column(table)
    if words is not None and _holds_single_words(table.columns[words]):
        return _grouped(table, words), words
    return _with_split_words(table, text), None


def with_words_as_lists(table: Table, words: int) -> Table:
    """Give the input of ``predict`` lists of words, if it spells them or has a word a row."""
    column = table.columns[words]
    if table.has_word_rows or not all(isinstance(cell, str) for cell in column.filled()):
        return table
    if name_key(column.name) in WORD_NAMES and _holds_single_words(column):
        return _grouped(table, words)
    columns = list(table.columns)
    columns[words] = _with_lists(replace(table, columns=[column])).columns[0]
    return replace(table, columns=columns)


def _with_lists(table: Table) -> Table:
    """Return the table with lists in place of the cells that spell one."""

    def parsed(column: Column) -> Column:
        sample = [cell for cell in _sample(column)[:50] if isinstance(cell, str)]
        if 2 * sum(as_list(cell) is not None for cell in sample) <= len(sample):
            return column
        lists = ((cell, as_list(cell)) for cell in column.cells)
        cells = [cell if items is None else list(map(_as_text, items)) for cell, items in lists]
        return replace(column, cells=cells)

    return replace(table, columns=list(map(parsed, table.columns)))


def _as_text(item: Any) -> Any:
    return str(item) if type(item) in (int, float) else item


def _with_split_words(table: Table, text: str | None) -> Table:
    """Split tags and words at their spaces, where a row has a text of each."""

    def split(column: Column, at_marks: Callable[[str], list[str]]) -> Column:
        return replace(column, cells=[at_marks(c) if type(c) is str else c for c in column.cells])

    columns = [split(c, _split_tags) if _holds_tags(c) else c for c in table.columns]
    lists = [i for i, c in enumerate(columns) if isinstance(next(c.filled(), None), list)]
    words = table.find(text) if text else _text_column(table, lists)
    if words is not None and lists and (text or _named(table, WORD_NAMES, lists) is None):
        found = split(columns[words], str.split)
        # Beside a list of parts of speech, the text holds the words if it has one for each tag.
        is_needed = text or all(_holds_tags(columns[i]) for i in lists)
        if is_needed or _are_alike_in_length(found, columns[lists[-1]]):
            columns[words] = found
    return replace(table, columns=columns)


def _are_alike_in_length(first: Column, second: Column) -> bool:
    pairs = zip(*(islice(column.cells, _SAMPLE_CELLS) for column in (first, second)), strict=True)
    lengths = [(len(as_list(a) or ()), len(as_list(b) or ())) for a, b in pairs]
    return sum(a == b > 0 for a, b in lengths) > 0.9 * len(lengths)


def _text_column(table: Table, taken: Sequence[int]) -> int | None:
    """Return the column of texts by its name, or else the one whose texts are longest."""
    lengths = {
        i: sum(len(cell) for cell in _sample(column) if isinstance(cell, str))
        for i, column in enumerate(table.columns)
        if i not in taken
    }
    filled = [i for i in lengths if lengths[i]]
    named = _named(table, (*names.TEXTS, *WORD_NAMES, "data", "content"), filled)
    return named if named is not None else max(filled, key=lengths.__getitem__, default=None)


def _from_spans(
    table: Table, text: str | None, position: int, as_written: bool
) -> tuple[Table, int]:
    lists = [i for i, c in enumerate(table.columns) if any(map(as_list, _sample(c)[:50]))]
    at = table.find(text) if text else _text_column(table, [position, *lists])
    if at is None:
        raise TorchdropError(
            f"{table.path} has spans, and no texts. Name them with --text. {table.listing()}"
        )
    column = table.columns[at]
    # A table's cells have lost their outer spaces. JSON is read with them.
    written = table.as_written()[at].cells if table.as_written and table.widths else column.cells
    texts = [
        own if isinstance(own, str) else cell
        for own, cell in zip(written, column.cells, strict=True)
    ]
    words, tags = spans.as_words_and_tags(table, texts, position, as_written)
    columns = [
        replace(words, name=column.name) if i == at else tags if i == position else _flat(other)
        for i, other in enumerate(table.columns)
    ]
    return replace(table, columns=columns), at


def _flat(column: Column) -> Column:
    """Empty a column of lists, so that it is not taken for the words or the tags."""
    has_lists = any(isinstance(cell, list) for cell in column.filled())
    return Column(column.name, [None] * len(column.cells)) if has_lists else column


def _word_column(table: Table) -> int | None:
    every = range(len(table.columns))
    if (named := _named(table, (*WORD_NAMES, "text"), every)) is not None:
        return named
    variety = {
        i: len({cell for cell in _sample(column) if isinstance(cell, str) and cell.isalpha()})
        for i, column in enumerate(table.columns)
        if name_key(column.name) not in TAG_NAMES and not _holds_tags(column)
    }
    return max(filter(variety.get, variety), key=variety.__getitem__, default=None)


def _sentence_starts(table: Table, words: int) -> set[int]:
    """Return the rows that start a sentence, by the columns that number them and by empty rows."""
    starts = set()
    for i, column in enumerate(table.columns):
        filled = [
            (row, cell) for row, cell in enumerate(column.cells) if cell and type(cell) is str
        ]
        if i == words or name_key(column.name) in TAG_NAMES or OUTSIDE in _sample(column):
            continue
        runs = [next(run) for _, run in groupby(filled, key=lambda entry: entry[1])]
        is_named = table.has_header and _GROUP_NAME.search(name_key(column.name))
        is_distinct = len({cell for _, cell in runs}) == len(runs)
        if 1.5 * len(runs) <= len(table) and (is_named or is_distinct):
            starts |= {row for row, _ in runs}
        elif len(filled) == len(table) and all(cell.isdecimal() for _, cell in filled):
            steps = [int(b[:18]) - int(a[:18]) for (_, a), (_, b) in pairwise(filled)]
            if 2 * steps.count(1) > len(steps):  # each word's position in its sentence
                starts |= {row for row, step in enumerate(steps, 1) if step <= 0}
    gaps = {row for row, (a, b) in enumerate(pairwise(table.numbers), 1) if b > a + 1}
    # A few empty rows are strays, and JSON that is spread over lines has a gap before every row.
    if len(starts) / 2 < len(gaps) < len(table) / 2:
        starts |= gaps
    return starts - {0}


def _with_first_word(table: Table, words: int) -> Table:
    """Put back a first row such as Ada,PER, which looks like a header since its tag is rare."""
    first = [column.name for column in table.columns]
    is_known = not {*map(name_key, first)}.isdisjoint((*WORD_NAMES, *TAG_NAMES, *names.KNOWN))
    has_tag = any(TAG.fullmatch(n) or n.isupper() for i, n in enumerate(first) if i != words)
    if is_known or not (has_tag and table.has_header and table.widths):
        return table
    columns = [Column(str(i), [c.name, *c.cells]) for i, c in enumerate(table.columns)]
    numbers = [(table.extent or table.numbers)[0] - 1, *table.numbers]
    return Table(table.path, columns, numbers, has_header=False, notes=table.notes)


def _grouped(table: Table, words: int) -> Table:
    """Join a table with a word in each row into sentences."""
    table = _with_first_word(table, words)
    cells = table.columns[words].cells
    starts = _sentence_starts(table, words) or {
        row for row, cell in enumerate(cells, 1) if cell in (".", "!", "?") and row < len(table)
    }
    bounds = list(pairwise([0, *sorted(starts), len(table)]))
    columns = [
        replace(column, cells=[list(column.cells[start:end]) for start, end in bounds])
        for column in table.columns
    ]
    numbers = [table.numbers[start] for start, _ in bounds]
    return Table(
        table.path, columns, numbers, table.has_header, notes=table.notes, has_word_rows=True
    )
