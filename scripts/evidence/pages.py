"""Fills the marked blocks of the evidence page from the stored scores."""

import re
from pathlib import Path

from scripts.evidence import pruning
from scripts.evidence.claims import CLAIMS
from scripts.evidence.designs import DESIGNS
from scripts.evidence.judging import compared, specs
from scripts.evidence.running import RESULTS
from scripts.evidence.studies import STUDIES, command
from torchdrop.report.tables import markdown_table

DOCS = RESULTS.parent
_EACH_RUN = "--method SETTING --seed SEED --split-seed 0 --out DIR"
_BLOCK = re.compile(r"(<!-- evidence: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def pages() -> dict[Path, str]:
    """Return the text that each page should have."""
    path = DOCS / "evidence.md"
    return {path: _BLOCK.sub(lambda m: f"{m[1]}{_section(m[2])}\n{m[3]}", path.read_text("utf-8"))}


def _table(head: str, alignment: str, rows: list[list[str]]) -> str:
    return "\n".join([head, alignment, *(f"| {' | '.join(row)} |" for row in rows)])


def _section(name: str) -> str:
    return _claims(name) if name in CLAIMS else _study(name)


def _claims(paper: str) -> str:
    rows = [claim.row() for claim in CLAIMS[paper]]
    for above, row in zip(CLAIMS[paper], rows[1:], strict=False):
        row[0] = "" if row[0] == above.claim else row[0]
    return _table("| Claim | Study | Verdict |", "|---|---|---|", rows)


def _study(name: str) -> str:
    comparison = compared(name)
    comparison["arms"] = [arm for arm in comparison["arms"] if arm["mean"] is not None]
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
