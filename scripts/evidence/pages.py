"""Fills the marked blocks of the evidence page and of the methods' cards from the result files."""

import json
import re
from pathlib import Path
from typing import Any

from scripts.evidence.studies import TITLES, command
from torchdrop.report.tables import markdown_table
from torchdrop.spec import Spec

DOCS = Path(__file__).parents[2] / "docs"
RESULTS = DOCS / "evidence"
_BLOCK = re.compile(r"(<!-- evidence: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def pages() -> dict[Path, str]:
    """Return the text that each page should have."""
    fillers = {DOCS / "evidence.md": _study} | dict.fromkeys(DOCS.glob("methods/*.md"), _card)
    return {
        path: _BLOCK.sub(
            lambda m, fill=fill: f"{m[1]}{fill(m[2])}\n{m[3]}", path.read_text("utf-8")
        )
        for path, fill in fillers.items()
    }


def _result(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def _study(name: str) -> str:
    lines = " \\\n    ".join(command(name))
    table = markdown_table(_result(name)).strip()
    return f"```\n{lines}\n```\n\n{table}\n\nThe result is in [{name}.json](evidence/{name}.json)."


def _card(method: str) -> str:
    rows = [
        _row(name, arm)
        for name in TITLES
        # The sweep of rates has too many rows for the other cards.
        if (name == "rates") == (method == "dropout")
        for arm in _result(name)["arms"]
        if method in (term.name for term in Spec.read(arm["method"]).terms)
    ]
    if not rows:
        return "Not measured. [`torchdrop compare`](../compare.md) measures it on your data."
    head = [
        "Points gained over the untouched model, in [our small studies](../evidence.md):\n",
        "| Study | Spec | Gain | 95% interval | Verdict |",
        "|---|---|--:|--:|---|",
    ]
    return "\n".join([*head, *rows])


def _row(name: str, arm: dict[str, Any]) -> str:
    scale = 1 if _result(name)["metric"] == "bleu" else 100
    ends = ", ".join(f"{scale * end:+.1f}" for end in arm["interval"] or ())
    gain = f"{scale * arm['difference']:+.1f}"
    cells = [TITLES[name], f"`{arm['method']}`", gain, f"[{ends}]" if ends else "", arm["verdict"]]
    return f"| {' | '.join(cells)} |"
