"""Parallel text: one file a language, paired line by line."""

from __future__ import annotations

import html
import re
from collections.abc import Collection
from pathlib import Path

from torchdrop.data.formats.text import read_text
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError

# IWSLT's own release: `train.tags.*` has a talk's details between its sentences, dev sets are XML.
_DETAILS = re.compile(r"\s*</?(url|talkid|keywords|speaker|reviewer|translator|doc)\b[^>]*>")
_TITLE = re.compile(r"</?(title|description)>")
_SEGMENT = re.compile(r"<seg\b[^<>]*>([^<]*)</seg>")


def language_file(stem: Path, language: str) -> Path | None:
    candidates = (Path(f"{stem}.{language}{end}") for end in ("", ".gz", ".txt", ".xml"))
    return next((path for path in candidates if path.is_file()), None)


def read_parallel(stem: Path, languages: Collection[str]) -> Table:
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
