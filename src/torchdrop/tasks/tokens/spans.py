"""Reads entities as labelling tools export them: a text, and spans counted in characters."""

from __future__ import annotations

import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise, product
from typing import Any, NamedTuple, cast

from torchdrop.data.literals import as_list
from torchdrop.data.table import Column, Table, name_key, some_rows
from torchdrop.errors import TorchdropError
from torchdrop.tasks.tokens.tags import Entity, as_iob2
from torchdrop.tasks.tokens.words import find_words

_STARTS, _ENDS = ("start", "start_offset", "begin"), ("end", "end_offset")
_LABELS = ("label", "labels", "type", "tag", "entity")
_WAS_SEEN = ("answer", "annotationid", "annotator")
"""Prodigy and Label Studio fill such a column in a row that was seen, and has no entity."""
_SAMPLE_ROWS = 200


class Span(NamedTuple):
    start: int
    end: int
    label: str
    text: str | None = None


def _as_span(item: Any) -> Span | None:
    if isinstance(item, dict):
        found = [
            next((item[k] for k in keys if k in item), None) for keys in (_STARTS, _ENDS, _LABELS)
        ]
        fields = [*found, item.get("text")]
    elif isinstance(item, list | tuple) and len(item) == 3:
        fields = [*item, None]
    else:
        return None
    start, end, label, text = cast(list[Any], fields)
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if not all(str(n).removesuffix(".0").isdecimal() for n in (start, end)):
        return None
    if not isinstance(label, str | int) or not str(label).strip():
        return None
    return Span(int(float(start)), int(float(end)), str(label), text if type(text) is str else None)


def holds_spans(column: Column) -> bool:
    """Return whether some of a column's first lists hold spans. Prodigy's tokens have no label."""
    lists = (as_list(cell) for cell in column.filled() if cell != "[]")
    for items in islice(lists, _SAMPLE_ROWS):
        if items and (span := _as_span(items[0])):
            return isinstance(items[0], dict) or not span.label.lstrip("-").isdecimal()
    return False


def _spans_at(table: Table, column: Column, row: int) -> list[Span] | None:
    """Return a row's spans, or None if the row has not been labelled."""
    if (cell := column.cells[row]) is None:
        return None
    items = as_list(cell)
    spans = [_as_span(item) for item in items or ()]
    if items is None or None in spans:
        wrong = cell if items is None else items[spans.index(None)]
        raise TorchdropError(
            f"{table.where(row)}: column {column.name!r} should list spans, each with a start, an "
            f"end and one label, and not {repr(wrong)[:60]}."
        )
    return [span for span in spans if span]


class _Count(NamedTuple):
    """How a tool counted its offsets, or what has happened to the text since."""

    utf16: bool
    crlf: bool
    composed: bool
    stripped: bool
    inclusive: bool

    def applied(self, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """Return the text, and the spans in Python's characters of it."""
        text = unicodedata.normalize("NFC", text) if self.composed else text
        text = text.strip() if self.stripped else text
        spans = [span._replace(end=span.end + 1) for span in spans] if self.inclusive else spans
        if not ((self.utf16 and not text.isascii()) or (self.crlf and "\n" in text)):
            return text, spans
        widths = (1 + (self.utf16 and ord(c) > 0xFFFF) + (self.crlf and c == "\n") for c in text)
        offsets = list(accumulate(widths, initial=0))
        ends = ([bisect_left(offsets, at) for at in span[:2]] for span in spans)
        return text, [Span(a, b, *span[2:]) for (a, b), span in zip(ends, spans, strict=True)]


_COUNTS = sorted((_Count(*flags) for flags in product((False, True), repeat=5)), key=sum)
_Row = tuple[str, list[Span]]


def _recounted(rows: dict[int, _Row]) -> dict[int, _Row]:
    """Return the rows under the count that fits the file, or else under one that fits the row."""
    doubtful = [row for row in rows.values() if _misfits(*row)][:_SAMPLE_ROWS]
    if not doubtful:
        return rows
    sample = [*islice(rows.values(), _SAMPLE_ROWS), *doubtful]
    usual = min(_COUNTS, key=lambda count: sum(_misfits(*count.applied(*row)) for row in sample))
    counts = [usual, *(count for count in _COUNTS if count.inclusive == usual.inclusive)]

    def best(row: _Row) -> _Row:
        tried = (count.applied(*row) for count in counts)
        return next((one for one in tried if not _misfits(*one)), None) or usual.applied(*row)

    return {number: best(row) for number, row in rows.items()}


def _is_in_a_word(text: str, at: int) -> bool:
    """From U+0E00 on lie scripts without spaces, and Korean, whose particles follow a name."""
    pair = text[at - 1 : at + 1] if 0 < at < len(text) else " "
    return all((c.isalnum() or unicodedata.combining(c)) and c < "\u0e00" for c in pair)


def _misfits(text: str, spans: list[Span]) -> int:
    """Count the signs that spans are out of place."""

    def misfits(span: Span) -> int:
        found = text[span.start : span.end]
        if span.end > len(text) or (span.text is not None and not _says(span, text)):
            return 10
        is_cut = _is_in_a_word(text, span.start) or _is_in_a_word(text, span.end)
        return 0 if span.text is not None else is_cut + (found != found.strip())

    return sum(map(misfits, spans))


def _says(span: Span, text: str) -> bool:
    # Label Studio spells a line break in a span's text as a backslash and an n.
    said, found = (
        unicodedata.normalize("NFC", one).replace("\\n", " ").split()
        for one in (span.text or "", text[span.start : span.end])
    )
    return said == found


def _join_accepted(table: Table, rows: dict[int, _Row]) -> None:
    """Give a text all its accepted spans, where Prodigy has asked about each in its own row."""
    answers = next((c.cells for c in table.columns if name_key(c.name) == "answer"), None)
    if answers is None or any(len(found) != 1 for _, found in rows.values()):
        return
    firsts: dict[str, int] = {}
    for row in [row for row in rows if answers[row] == "accept"]:
        if (first := firsts.setdefault(rows[row][0], row)) != row:
            rows[first][1].extend(rows.pop(row)[1])


def as_words_and_tags(
    table: Table, texts: Sequence[Any], spans: int, as_written: bool
) -> tuple[Column, Column]:
    """Return a column of words and one of tags. A row that has not been labelled gets no tags.

    Args:
        texts: Each row's text with its outer spaces, which the offsets count.

    Raises:
        TorchdropError: If a span does not fit its text, or overlaps another.
    """
    column = table.columns[spans]
    seen = [c.cells for c in table.columns if name_key(c.name) in _WAS_SEEN]
    rows = {}
    for row, text in enumerate(texts):
        found = _spans_at(table, column, row)
        if (
            isinstance(text, str)
            and text.strip()
            and (found is not None or any(cells[row] for cells in seen))
        ):
            rows[row] = (text, found or [])
    _join_accepted(table, rows)
    words: list[Any] = [None] * len(table)
    tags: list[Any] = [None] * len(table)
    cut = []
    for row, (text, found) in _recounted(rows).items():
        places = _word_places(text, _checked(table.where(row), text, found))
        starts = [start for start, _ in places]
        entities = [
            Entity(bisect_left(starts, span.start), bisect_left(starts, span.end), span.label)
            for span in found
            if text[span.start : span.end].strip()
        ]
        words[row] = [text[start:end] for start, end in places]
        tags[row] = list(as_iob2(entities, len(places)))
        if any(_is_in_a_word(text, at) for span in found if not span.text for at in span[:2]):
            cut.append(table.numbers[row])
    where = f"in {len(cut):,} row(s) a span starts or ends inside a word ({some_rows(cut)})"
    if len(cut) > max(2, len(rows) / 5) and not as_written:
        raise TorchdropError(
            f"{table.path}: {where}, so its offsets seem not to be those of its texts. Export it "
            "again, or pass --task tokens --as-written if the spans are meant so."
        )
    if cut:
        table.notes.append(f"{table.path}: {where}. The word is split there.")
    return Column("", words), Column(column.name, tags)


def _checked(where: str, text: str, spans: list[Span]) -> list[Span]:
    for span in spans:
        if not span.start <= span.end <= len(text):
            raise TorchdropError(
                f"{where}: the span from {span.start:,} to {span.end:,} does not fit its text of "
                f"{len(text):,} characters. Export the file again, and leave its texts as they are."
            )
        if span.text is not None and not _says(span, text):
            raise TorchdropError(
                f"{where}: a span says {span.text[:40]!r}, but its offsets give "
                f"{text[span.start : span.end][:40]!r}. Export the file again, and leave its texts "
                "as they are."
            )
    for first, second in pairwise(sorted({span[:3] for span in spans})):
        if text[second[0] : min(first[1], second[1])].strip():
            raise TorchdropError(
                f"{where}: {text[first[0] : first[1]][:40]!r} ({first[2]}) overlaps "
                f"{text[second[0] : second[1]][:40]!r} ({second[2]}), and a word can have only one "
                "tag. Remove one of the two."
            )
    return spans


def _word_places(text: str, spans: list[Span]) -> list[tuple[int, int]]:
    """Return where each word starts and ends, with a word that a span cuts as several."""
    edges = sorted({at for span in spans for at in span[:2]})
    places: list[tuple[int, int]] = []
    for _, start, end in find_words(text):
        inside = edges[bisect_left(edges, start + 1) : bisect_left(edges, end)]
        places += pairwise([start, *inside, end])
    return places
