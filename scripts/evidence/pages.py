"""Fills the marked blocks of the evidence page and of the methods' cards from the stored scores."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from scripts.evidence import pruning
from scripts.evidence.claims import CLAIMS
from scripts.evidence.designs import DESIGNS
from scripts.evidence.judging import compared, in_points, specs
from scripts.evidence.running import RESULTS
from scripts.evidence.studies import STUDIES, TITLES, command
from torchdrop.report.tables import markdown_table
from torchdrop.spec import Spec

DOCS = RESULTS.parent
_EACH_RUN = "--method SETTING --seed SEED --split-seed 0 --out DIR"
_BLOCK = re.compile(r"(<!-- evidence: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def pages() -> dict[Path, str]:
    """Return the text that each page should have."""
    card = partial(_card, {name: (compared(name), specs(name)) for name in TITLES})
    fillers = {DOCS / "evidence.md": _section} | dict.fromkeys(DOCS.glob("methods/*.md"), card)
    return {
        path: _BLOCK.sub(
            lambda m, fill=fill: f"{m[1]}{fill(m[2])}\n{m[3]}", path.read_text("utf-8")
        )
        for path, fill in fillers.items()
    }


def _table(head: str, alignment: str, rows: list[list[str]]) -> str:
    return "\n".join([head, alignment, *(f"| {' | '.join(row)} |" for row in rows)])


def _section(name: str) -> str:
    return _claims(name) if name in CLAIMS else _study(name)


def _claims(paper: str) -> str:
    rows = [claim.row() for claim in CLAIMS[paper]]
    for above, row in zip(CLAIMS[paper], rows[1:], strict=False):
        row[0] = "" if row[0] == above.claim else row[0]
    head = "| Claim | Study | Gain, or ratio | 95% interval | Cost | Verdict |"
    return _table(head, "|---|---|--:|--:|--:|---|", rows)


def _study(name: str) -> str:
    comparison = compared(name)
    table = markdown_table(comparison).strip().splitlines()
    if name in STUDIES:
        lines = command(name)
    elif name in DESIGNS:
        first, *others = DESIGNS[name].flags
        lines = [f"torchdrop train {first}", *others, DESIGNS[name].final, _EACH_RUN]
        ran = [f"`{specs(name)[arm['method']]}`" for arm in comparison["arms"]]
        cells = ["Setting", "---", *ran]
        table = [f"{line} {cell} |" for line, cell in zip(table, cells, strict=True)]
    else:
        first, *others = pruning.FLAGS
        lines = [f"torchdrop train {first}", *others, _EACH_RUN]
    return "\n".join(["```", " \\\n    ".join(lines), "```", "", *table])


def _card(studies: dict[str, tuple[dict[str, Any], dict[str, str]]], method: str) -> str:
    rows = []
    for name, (comparison, ran) in studies.items():
        if name == "rates" and method != "dropout":  # too many rows for the other cards
            continue
        baseline, *arms = comparison["arms"]
        for arm in arms:
            spec = ran[arm["method"]].split()[0]
            terms = [term.name for term in Spec.read(spec).terms]
            if method in terms and (method != "dropout" or len(terms) == 1):
                against = f"`{ran[baseline['method']]}`"
                gain = in_points(comparison, arm)
                rows.append([TITLES[name], f"`{spec}`", against, *gain, arm["verdict"]])
    if not rows:
        return "Not measured. [`torchdrop compare`](../compare.md) measures it on your data."
    head = "| Study | Spec | Against | Gain | 95% interval | Verdict |"
    table = _table(head, "|---|---|---|--:|--:|---|", rows)
    return f"Points gained in [our studies](../evidence.md):\n\n{table}"
