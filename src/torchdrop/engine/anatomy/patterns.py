"""``target=`` and ``exclude=``: patterns on module paths."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torchdrop.errors import TorchdropError, suggest

Patterns = str | Sequence[str] | None


def normalise(owner: str, name: str, patterns: object) -> Patterns:
    """Check the patterns, and make them hashable."""
    if patterns is None or (isinstance(patterns, str) and patterns):
        return patterns
    listed = isinstance(patterns, list | tuple | set) and tuple(patterns)
    if listed and all(isinstance(pattern, str) and pattern for pattern in listed):
        return listed
    raise TorchdropError(
        f"{owner}: {name} is {patterns!r}, but must be a module path or a list of them, "
        f"such as {name}=['mlp', 'layers.0']."
    )


def _matches(pattern: str, path: str) -> bool:
    if fnmatchcase(path, pattern) or path.endswith(f".{pattern}"):
        return True
    try:
        return re.fullmatch(pattern, path) is not None
    except re.error:  # a glob such as "*.mlp"
        return False


def select(owner: str, name: str, patterns: Patterns, paths: Sequence[str]) -> list[str]:
    """The paths that a pattern matches as a suffix, a glob or a regular expression.

    Every pattern must match something: a typo would otherwise change the method silently.
    """
    chosen: set[str] = set()
    for pattern in (patterns,) if isinstance(patterns, str) else patterns or ():
        found = [path for path in paths if path and _matches(pattern, path)]
        if not found:
            names = {*paths, *(path.rpartition(".")[2] for path in paths)}
            raise TorchdropError(
                f"{owner}: {name}={pattern!r} matches no module.{suggest(pattern, sorted(names))} "
                "Paths are those of model.named_modules()."
            )
        chosen.update(found)
    return [path for path in paths if path in chosen]


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(f"{ancestor}.")


def within_any(path: str, ancestors: Iterable[str]) -> bool:
    return any(is_within(path, ancestor) for ancestor in ancestors)
