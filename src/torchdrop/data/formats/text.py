"""Reads a text file, whichever encoding and line ends it was saved with."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from contextlib import suppress
from pathlib import Path

from torchdrop.data.formats.packing import most_unpacked, too_packed
from torchdrop.data.table import clean
from torchdrop.errors import TorchdropError

_GZIP_SIGNATURE = b"\x1f\x8b"


def read_text(path: Path, notes: list[str], *, keep_lone_returns: bool = False) -> str:
    """Return a file's text with ``\\n`` line ends. The file may be compressed with gzip.

    A guessed encoding is reported in ``notes``. A lone ``\\r`` counts as a line end if the file
    has more of them than of ``\\n``, unless ``keep_lone_returns`` is set.

    Raises:
        TorchdropError: If the file is binary or damaged, or unpacks to more than the limit.
    """
    raw = path.read_bytes()
    if raw.startswith(_GZIP_SIGNATURE):
        raw = _unpack(path, raw)
    # DOS programs end a file with Ctrl-Z, and fixed-width exports pad with NUL.
    text = _decode(path, raw, notes).replace("\x00", "").rstrip("\x1a") if raw else ""
    text = re.sub(r"\r+\n", "\n", text)
    if keep_lone_returns or text.count("\r") <= text.count("\n"):
        return text
    return text.replace("\r", "\n")


def read_lines(path: Path, notes: list[str]) -> list[str | None]:
    """Return a file's lines as cells. Only ``\\n`` ends a line: other breaks become spaces."""
    return list(map(as_one_line, read_raw_lines(path, notes)))


def read_raw_lines(path: Path, notes: list[str]) -> list[str]:
    """Return a file's lines as they were written, without their ends."""
    text = read_text(path, notes, keep_lone_returns=True)
    if "\n" not in text:  # saved on an old Mac
        text = text.replace("\r", "\n")
    return text.removesuffix("\n").split("\n") if text else []


def as_one_line(text: str) -> str | None:
    """Return a text as a cell, with a space for everything that Unicode calls a line break."""
    return clean(" ".join(text.splitlines()))


def _unpack(path: Path, packed: bytes) -> bytes:
    most = most_unpacked(len(packed))
    try:
        with gzip.open(io.BytesIO(packed)) as file:
            parts, size = [], 0
            while size <= most and (part := file.read(2**20)):
                parts.append(part)
                size += len(part)
    except (OSError, EOFError, zlib.error) as error:
        raise TorchdropError(f"{path} cannot be unpacked ({error}). Fetch it again.") from None
    if size > most:
        raise too_packed(path, most, "Unpack it first.")
    return b"".join(parts)


def _decode(path: Path, raw: bytes, notes: list[str]) -> str:
    import chardet

    # By default chardet looks only at the start of a file. Plain ASCII can pass for UTF-7 or HZ.
    encoding = chardet.detect(
        raw, max_bytes=len(raw), prefer_superset=True, exclude_encodings=("utf-7", "hz")
    )["encoding"]
    if encoding is None:  # which chardet also says of text with many control characters
        with suppress(UnicodeDecodeError):
            if b"\x00" not in raw:
                return raw.decode()
        raise TorchdropError(
            f"{path} is a binary file, such as a workbook or an archive. Unpack it, or save it as "
            ".xlsx or as CSV."
        )
    try:
        text = raw.decode(encoding)
        if not encoding.lower().startswith("utf") and not text.isascii():
            _refuse_damaged_utf8(raw)
            letters = "".join(sorted(set(re.findall(r"[^\x00-\x7f]", text)))[:8])
            notes.append(
                f"{path} is not UTF-8, and was read as {encoding}. If it should not have the "
                f"characters {letters!r}, save the file as UTF-8."
            )
    except UnicodeDecodeError as error:
        row = error.object[: error.start].decode(error.encoding, "ignore").count("\n") + 1
        raise TorchdropError(
            f"{path}, row {row}: these bytes are not {error.encoding}, though the rest of "
            "the file is. Retype that row, or save the file again as UTF-8."
        ) from None
    return text


def _refuse_damaged_utf8(raw: bytes) -> None:
    """Raise UnicodeDecodeError for UTF-8 with a few bad bytes, which no encoding reads right."""
    text = raw.decode("utf-8", "replace")
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if 2 * text.count("\ufffd") <= non_ascii:
        raw.decode("utf-8")
