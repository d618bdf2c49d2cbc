"""Bytes to text, whichever encoding and line ends the file was saved with."""

from __future__ import annotations

import codecs
import gzip
import re
import zlib
from pathlib import Path

from torchdrop.errors import TorchdropError

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_GZIP = b"\x1f\x8b"
_PACKED = (b"PK\x03\x04", _GZIP, b"\xd0\xcf\x11\xe0")
# What spreadsheets save around the world, the commonest first.
_LEGACY = (
    *("cp1252", "mac_roman", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5"),
    *("cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "koi8_r", "euc_jp"),
)


def read_text(path: Path, notes: list[str], *, keep_lone_returns: bool = False) -> str:
    """Return the file's text with ``\\n`` line ends. A guessed encoding goes into ``notes``."""
    raw = path.read_bytes()
    if raw.startswith(_GZIP):
        try:
            raw = gzip.decompress(raw)
        except (OSError, EOFError, zlib.error) as error:
            raise TorchdropError(f"{path} cannot be unpacked ({error}). Fetch it again.") from None
    if raw.startswith(_PACKED):
        raise TorchdropError(
            f"{path} is a binary file, such as a workbook or an archive. "
            "Unpack it, or save it as .xlsx or as CSV."
        )
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    encoding = encoding or _unmarked_utf16(raw)
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding or _mostly_utf8(raw):
            row = error.object[: error.start].decode(error.encoding, "ignore").count("\n") + 1
            raise TorchdropError(
                f"{path}, row {row}: these bytes are not {error.encoding}, though the rest of "
                "the file is. Retype that row, or save the file again as UTF-8."
            ) from None
        text = _decode_legacy(path, raw, notes)
    text = text.rstrip("\x1a\x00")
    if text.count("\x00") > len(text) / 20 or re.search(r"\x00[\x01-\x08]", text):
        row = text.count("\n", 0, text.index("\x00")) + 1
        raise TorchdropError(f"{path}, row {row}: this is binary data, not text.")
    text = re.sub(r"\r+\n", "\n", text.replace("\x00", ""))  # fixed-width exports pad with NUL
    if keep_lone_returns or text.count("\r") <= text.count("\n"):
        return text
    return text.replace("\r", "\n")


def _unmarked_utf16(raw: bytes) -> str | None:
    even, odd = raw[0:4000:2].count(0), raw[1:4000:2].count(0)
    if max(even, odd) <= len(raw[:4000]) / 8 or min(even, odd) > max(even, odd) / 4:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _mostly_utf8(raw: bytes) -> bool:
    text = raw.decode("utf-8", "replace")
    broken = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - broken >= broken


def _decode_legacy(path: Path, raw: bytes, notes: list[str]) -> str:
    from charset_normalizer import from_bytes

    telling = b"\n".join([line for line in raw.splitlines() if not line.isascii()][:500])
    matches = from_bytes(telling, cp_isolation=list(_LEGACY), threshold=0.5)
    best = matches.best()
    guesses = [best.encoding] if best else []
    # A few accents fit many code pages equally well, and then the commonest is the best bet.
    if best is None or any(
        "cp1252" in match.could_be_from_charset
        and match.chaos <= best.chaos + 0.02
        and match.coherence >= best.coherence - 0.1
        for match in matches
    ):
        guesses.insert(0, "cp1252")
    for encoding in guesses:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        word = re.findall(r"\w{0,12}[^\x00-\x7f]\w{0,12}", telling.decode(encoding, "replace"))[0]
        notes.append(
            f"{path} is not UTF-8, and was read as {encoding}. "
            f"If {word!r} looks wrong, save the file as UTF-8."
        )
        return text
    raise TorchdropError(f"{path} is not text in an encoding that can be told. Save it as UTF-8.")
