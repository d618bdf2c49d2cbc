"""Reads entities as labelling tools export them: a text, and spans counted in characters."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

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
    start, end, label, text = fields
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if not all(str(n).removesuffix(".0").isdecimal() for n in (start, end)):
        return None
    if not isinstance(label, str | int) or not str(label).strip():
        return None
    return Span(int(float(start)), int(float(end)), str(label), text if type(text) is str else None)


def holds_spans(column: Column) -> bool:
    """Return whether some of a column's first lists hold spans. Prodigy's tokens have no label."""
    lists = (as_list(cell) for cell in column.filled() if cell != "[]")
    for _, items in zip(range(_SAMPLE_ROWS), lists, strict=False):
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


def _recounted(text: str, spans: list[Span], utf16: bool, crlf: bool) -> list[Span]:
    """Recount spans in which an emoji, or a line end, counted as two characters."""
    if not ((utf16 and not text.isascii()) or (crlf and "\n" in text)):
        return spans
    widths = (1 + (utf16 and ord(c) > 0xFFFF) + (crlf and c == "\n") for c in text)
    offsets = list(accumulate(widths, initial=0))
    return [
        span._replace(start=bisect_left(offsets, span.start), end=bisect_left(offsets, span.end))
        for span in spans
    ]


def _misfits(text: str, spans: list[Span]) -> int:
    """Count the signs that spans are out of place."""

    def is_in_a_word(at: int) -> bool:
        return 0 < at < len(text) and text[at - 1].isalnum() and text[at].isalnum()

    def misfits(span: Span) -> int:
        found = text[span.start : span.end]
        if span.end > len(text) or (span.text is not None and not _says(span, text)):
            return 10
        return is_in_a_word(span.start) + is_in_a_word(span.end) + (found != found.strip())

    return sum(map(misfits, spans))


def _says(span: Span, text: str) -> bool:
    # Label Studio spells a line break in a span's text as a backslash and an n.
    written = (span.text or "").replace("\\n", " ")
    return written.split() == text[span.start : span.end].replace("\\n", " ").split()


def as_words_and_tags(table: Table, texts: Sequence[Any], spans: int) -> tuple[Column, Column]:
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
        if isinstance(text, str) and (found is not None or any(cells[row] for cells in seen)):
            rows[row] = (text, found or [])
    ways = [
        {row: _recounted(text, found, utf16, crlf) for row, (text, found) in rows.items()}
        for utf16, crlf in product((False, True), repeat=2)
    ]
    best = min(ways, key=lambda way: sum(_misfits(rows[row][0], way[row]) for row in way))
    words: list[Any] = [None] * len(table)
    tags: list[Any] = [None] * len(table)
    cut = []
    for row, (text, _) in rows.items():
        places = _word_places(text, _checked(table.where(row), text, best[row]))
        starts = [start for start, _ in places]
        entities = [
            Entity(bisect_left(starts, span.start), bisect_left(starts, span.end), span.label)
            for span in best[row]
            if text[span.start : span.end].strip()
        ]
        words[row] = [text[start:end] for start, end in places]
        tags[row] = list(as_iob2(entities, len(places)))
        if _cuts_a_word(text, best[row]):
            cut.append(table.numbers[row])
    if cut:
        table.notes.append(
            f"{table.path}: in {len(cut):,} row(s) a span starts or ends inside a word, which is "
            f"split there ({some_rows(cut)})."
        )
    return Column("", words), Column(column.name, tags)


def _cuts_a_word(text: str, spans: list[Span]) -> bool:
    edges = (at for span in spans for at in span[:2] if 0 < at < len(text))
    return any(
        pair.isascii() and pair.isalnum() for pair in (text[at - 1 : at + 1] for at in edges)
    )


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
