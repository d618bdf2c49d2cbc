"""Keeps the texts of a fit's mistakes out of ``result.json``, which is handed on with the model."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

MISTAKES = "mistakes.json"
_LISTS = ("mistakes", "worst")


def _without_texts(mistake: Mapping[str, Any]) -> dict[str, Any]:
    is_written = mistake["error"] is not None and isinstance(mistake["truth"], str)
    return {**mistake, "input": "", **({"truth": "", "predicted": None} if is_written else {})}


def _with_lists(result: Mapping[str, Any], lists: Mapping[str, Any]) -> dict[str, Any]:
    analysis = {**result["fit"]["analysis"], **lists}
    return {**result, "fit": {**result["fit"], "analysis": analysis}}


def set_texts_apart(result: Mapping[str, Any]) -> tuple[dict[str, Any], bytes]:
    """Return a fit's result without any row's text, and the content of the file that has those."""
    lists = {name: result["fit"]["analysis"][name] for name in _LISTS}
    bare = {name: list(map(_without_texts, mistakes)) for name, mistakes in lists.items()}
    return _with_lists(result, bare), json.dumps(lists, indent=2).encode()


def with_texts(result: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a stored result with the texts of its mistakes, if the folder still has them."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if MISTAKES in result["files"]:
            stored = json.loads((folder / MISTAKES).read_bytes())
            return _with_lists(result, {name: stored[name] for name in _LISTS})
    return dict(result)
