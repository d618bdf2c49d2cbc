"""Writes ``comparison.json`` and the report, without replacing a user's own files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from torchdrop.errors import TorchdropError
from torchdrop.report import write_report
from torchdrop.storage import write_versioned
from torchdrop.study.comparison.plan import PLAN_FILE
from torchdrop.study.comparison.verdicts import FORMAT

COMPARISON = "comparison.json"
_REPORT = (COMPARISON, "report.html", "table.md", "table.tex", "plots")


def read_comparison(file: Path) -> dict[str, Any] | None:
    """Return the comparison in ``file``, if torchdrop wrote one there."""
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(found, dict) or not {"format", "arms", "allows_for"} <= found.keys():
        return None
    if found["format"] != FORMAT:
        raise TorchdropError(f"{file} is from a newer torchdrop. Upgrade to read it.")
    return found


def check_empty(out: Path, *others: str) -> None:
    """Refuse a folder in which a new comparison would replace somebody's files."""
    for name in (*_REPORT, *others):
        if (out / name).exists():
            raise TorchdropError(
                f"{out / name} is not part of this comparison, so it will not be replaced. "
                "Move it, or choose another folder."
            )


def check_replaceable(out: Path) -> None:
    """Refuse a folder unless it is free, or holds only an earlier report without its runs."""
    if read_comparison(out / COMPARISON) is None or (out / PLAN_FILE).exists():
        check_empty(out, PLAN_FILE, "result.json")


def check_page(out: Path) -> None:
    """Refuse to replace ``report.html``, unless it is the page of a single run."""
    page = out / "report.html"
    is_ours = page.is_file() and b'name="generator" content="torchdrop"' in page.read_bytes()
    if page.exists() and (not is_ours or (out / COMPARISON).exists()):
        raise TorchdropError(f"{page} is not a run's report. Move it, or pass another --out.")


def publish(comparison: dict[str, Any], out: Path) -> Path:
    """Write the comparison and its report, and return the page."""
    write_versioned(out / COMPARISON, comparison, FORMAT)
    return write_report(comparison, out)
