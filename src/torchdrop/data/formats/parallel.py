"""Reads parallel text: one file for each language, paired line by line."""

from __future__ import annotations

import html
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from torchdrop.data.formats.text import as_one_line, read_lines, read_text
from torchdrop.data.table import Column, Table, clean
from torchdrop.errors import TorchdropError

# In IWSLT's release, `train.tags.*` has each talk's details between sentences. Dev sets are XML.
_DETAILS = re.compile(r"\s*</?(url|talkid|keywords|speaker|reviewer|translator|doc)\b[^>]*>")
_TITLE = re.compile(r"</?(title|description)>")
_SEGMENT = re.compile(r"<seg\b[^<>]*>([^<]*)</seg>")


def language_file(stem: Path, language: str) -> Path | None:
    """Return the file of one language, such as ``train.de`` for ``train``, or None."""
    candidates = (Path(f"{stem}.{language}{end}") for end in ("", ".gz", ".txt", ".xml"))
    return next((path for path in candidates if path.is_file()), None)


def find_stem(path: Path, languages: Sequence[str]) -> Path | None:
    """Return the name that the two files share, or None if the path is not parallel text."""
    name = path.name.removesuffix(".gz").removesuffix(".xml")
    for language in languages:
        if name.endswith(f".{language}") and path.is_file():
            return path.with_name(name.removesuffix(f".{language}"))
    return path if any(language_file(path, language) for language in languages) else None


def read_parallel(stem: Path, languages: Collection[str]) -> Table:
    """Read ``stem.de`` and ``stem.en`` as two columns, named by their languages.

    Raises:
        TorchdropError: If a file is missing, or the two differ in their number of lines.
    """
    notes: list[str] = []
    files = []
    for language in languages:
        if (file := language_file(stem, language)) is None:
            raise TorchdropError(
                f"{stem}.{language} does not exist. Parallel text is two files that differ only "
                "in their ending, which --source and --target give."
            )
        files.append(file)
    sides = [_read_sentences(file, notes) for file in files]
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


def _read_sentences(path: Path, notes: list[str]) -> list[str | None]:
    if path.suffix.lower() != ".xml":
        return read_lines(path, notes)
    segments = _SEGMENT.findall(read_text(path, notes))
    return [as_one_line(html.unescape(segment)) for segment in segments]
