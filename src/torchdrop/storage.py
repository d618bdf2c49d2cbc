"""Safe storage for runs and comparisons: atomic writes, a folder lock and versioned JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from torchdrop.errors import TorchdropError


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a crash leaves it either complete or unchanged."""
    # The name is shortened, as it may already be as long as the file system allows.
    partial = path.with_name(f".{path.name[:50]}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_versioned(path: Path, values: dict[str, Any], version: int) -> None:
    """Write a JSON object atomically, with its format version in the field ``format``."""
    text = json.dumps({"format": version, **values}, indent=2, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read what ``write_versioned`` wrote, ``format`` included.

    Raises:
        TorchdropError: If the file is unreadable, or its version is not from 1 to ``newest``.
    """
    with suppress(OSError, ValueError, RecursionError):
        values = json.loads(path.read_bytes())
        if isinstance(values, dict) and values.get("format") in range(1, newest + 1):
            return values
    raise TorchdropError(
        f"{path} is damaged, another tool's, or from a newer torchdrop. "
        "Choose another folder, or upgrade torchdrop."
    )


@contextmanager
def lock_folder(folder: Path, lock_file: str, holder: str) -> Iterator[None]:
    """Create a folder and hold it against other processes. New folders that stay empty are removed.

    Args:
        lock_file: The path of the lock, relative to ``folder``.
        holder: What writes to such a folder, as an error names it: ``"run"``, ``"comparison"``.

    Raises:
        TorchdropError: If another process holds the folder, or it cannot be created.
    """
    path = folder / lock_file
    created = [parent for parent in path.parents if not parent.exists()]
    lock = FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise TorchdropError(f"Another {holder} is writing to {folder} now.") from None
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise TorchdropError(f"{folder} cannot be used as a folder: {cause}.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            path.unlink(missing_ok=True)
            for parent in created:
                if parent.exists():
                    parent.rmdir()


def commit(staged: Path, final: Path) -> None:
    """Rename a folder once its files are on disk, so that it is complete or absent."""
    for file in staged.rglob("*"):
        if file.is_file():
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
    staged.rename(final)
