"""Parallel text: one file a language, paired line by line."""

from __future__ import annotations

import html
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from torchdrop.data.decoding import read_text
from torchdrop.data.excel import split_sheet
from torchdrop.data.hub import is_hub_name
from torchdrop.data.readers import read_table
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError, suggest

# IWSLT's own release: `train.tags.*` has a talk's details between its sentences, dev sets are XML.
_DETAILS = re.compile(r"\s*</?(url|talkid|keywords|speaker|reviewer|translator|doc)\b[^>]*>")
_TITLE = re.compile(r"</?(title|description)>")
_SEGMENT = re.compile(r"<seg\b[^<>]*>([^<]*)</seg>")


def language_file(stem: Path, language: str) -> Path | None:
    candidates = (Path(f"{stem}.{language}{end}") for end in ("", ".gz", ".txt", ".xml"))
    return next((path for path in candidates if path.is_file()), None)


def read_pairs(path: Path, languages: Sequence[str]) -> Table:
    """Read parallel text, given its name without the ending or either file, or else a table."""
    name = path.name.removesuffix(".gz").removesuffix(".xml")
    for language in languages:
        if name.endswith(f".{language}") and path.is_file():
            path = path.with_name(name.removesuffix(f".{language}"))
            return read_table(path, languages, _read_parallel)
    if any(language_file(path, language) for language in languages):
        return read_table(path, languages, _read_parallel)
    if path.is_dir() or not (path.exists() or is_hub_name(path) or split_sheet(path)[1]):
        near = sorted(f.name for f in (path.glob("*") if path.is_dir() else path.parent.glob("*")))
        raise TorchdropError(
            f"There is no table {path}, and no parallel text {path}.{languages[0]} and "
            f"{path}.{languages[1]}.{suggest(f'{path.name}.{languages[0]}', near)}"
        )
    return read_table(path, languages)


def _read_parallel(stem: Path, languages: Collection[str]) -> Table:
    """Read ``stem.de`` and ``stem.en`` as two columns, named by their languages."""
    notes: list[str] = []
    files = []
    for language in languages:
        if (file := language_file(stem, language)) is None:
            raise TorchdropError(
                f"{stem}.{language} does not exist. Parallel text is two files that differ only "
                "in their ending, which --source and --target give."
            )
        files.append(file)
    sides = [read_lines(file, notes) for file in files]
    # Blank lines at the end of just one file shift nothing.
    while len(longer := max(sides, key=len)) > min(map(len, sides)) and longer[-1] is None:
        longer.pop()
    if len(sides[0]) != len(sides[1]):
        raise TorchdropError(
            f"{files[0]} has {len(sides[0]):,} lines and {files[1]} has {len(sides[1]):,}. "
            "Line n of one must translate line n of the other."
        )
    rows = range(len(sides[0]))
    kept = [i for i in rows if not all(_DETAILS.match(side[i] or "") for side in sides)]
    if len(kept) < len(rows):
        notes.append(f"{stem}: skipped {len(rows) - len(kept):,} line(s) of tags, such as <url>.")
        sides = [[clean(_TITLE.sub("", line or "")) for line in side] for side in sides]
    columns = [
        Column(language, [side[i] for i in kept])
        for language, side in zip(languages, sides, strict=True)
    ]
    return Table(stem, columns, [i + 1 for i in kept], notes=notes)


def read_lines(path: Path, notes: list[str]) -> list[str | None]:
    """A line ends at ``\\n`` alone. Whatever else Unicode calls a line break is a space."""
    text = read_text(path, notes, keep_lone_returns=True)
    if "\n" not in text:  # saved on an old Mac
        text = text.replace("\r", "\n")
    if path.suffix.lower() == ".xml":
        lines = [html.unescape(segment) for segment in _SEGMENT.findall(text)]
    else:
        lines = text.removesuffix("\n").split("\n") if text else []
    return [clean(" ".join(line.splitlines())) for line in lines]
