"""The report as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

import json
from importlib.resources import files
from typing import Any

from torchdrop.report import wording
from torchdrop.report.columns import columns_of, rows_of
from torchdrop.report.escaping import as_html
from torchdrop.report.markup import element, folded, inline_svg, listed, table
from torchdrop.report.plots import Plot
from torchdrop.report.reading import Comparison, is_recommended, is_single, known
from torchdrop.report.scale import scale_of

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_CLASSES = 30
_MOST_ADVICE = 10


def page(comparison: Comparison, plots: list[Plot]) -> str:
    arms = comparison["arms"]
    single = is_single(comparison)
    title = f"Run of {arms[0]['method']}" if single else f"Comparison of {len(arms)} methods"
    parts = [
        "<!DOCTYPE html>",
        '<html lang="en"><head><meta charset="utf-8">',
        '<meta name="generator" content="torchdrop">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        element("title", title),
        f"<style>\n{files(__package__).joinpath('page.css').read_text('utf-8')}</style>",
        "</head><body><main>",
        element("h1", title),
        _facts(comparison["about"]),
        "" if single else _recommendation(comparison),
        listed("Notes", comparison["notes"], "box"),
        listed("Failed runs", wording.failures(comparison), "box"),
        _scores(comparison),
        _advice(comparison),
        *map(_figure, plots),
        _classes(comparison["per_class"] or []),
        _details(comparison),
        "</main></body></html>",
    ]
    return "\n".join(filter(None, parts)) + "\n"


def _facts(facts: dict[str, Any]) -> str:
    pairs = (element("dt", name) + element("dd", _as_fact(value)) for name, value in facts.items())
    return f"<dl>{''.join(pairs)}</dl>" if facts else ""


def _as_fact(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _recommendation(comparison: Comparison) -> str:
    parts = [
        element("h2", f"Recommended: {comparison['recommended']}"),
        element("p", comparison["reason"]),
        element("pre", comparison["apply"]) if comparison["apply"] else "",
    ]
    return f'<section class="box pick">{"".join(parts)}</section>'


def _scores(comparison: Comparison) -> str:
    columns = columns_of(comparison)
    verdicts = next((at for at, column in enumerate(columns) if column.key == "verdict"), None)
    picked = [at for at, arm in enumerate(comparison["arms"]) if is_recommended(comparison, arm)]
    parts = [
        element("h2", "Scores"),
        element("p", wording.headline(comparison)),
        table([column.title for column in columns], rows_of(columns), verdicts, picked),
        element("p", wording.legend(comparison, columns), "small faint"),
    ]
    return "\n".join(parts)


def _advice(comparison: Comparison) -> str:
    title, lines = "What would settle the unclear ones", wording.advice(comparison, brief=False)
    if len(lines) <= _MOST_ADVICE:
        return listed(title, lines, "advice")
    return folded(title, f"<ul>{''.join(element('li', line) for line in lines)}</ul>")


def _figure(plot: Plot) -> str:
    drawing = inline_svg(plot.files["svg"], plot.name, plot.title)
    figure = f"<figure>{drawing}{element('figcaption', plot.caption)}</figure>"
    return f'<section id="{as_html(plot.name)}">{element("h2", plot.title)}{figure}</section>'


def _classes(classes: list[dict[str, Any]]) -> str:
    if not classes:
        return ""
    heading = element("h2", "Classes")
    if len(classes) <= _MOST_CLASSES:
        return heading + _class_table(classes)
    scored = [row for row in classes if row["rows"] and known(row["f1"])]
    weakest = sorted(scored, key=lambda row: row["f1"])[:_MOST_CLASSES]
    parts = [
        heading,
        element("p", f"The weakest {len(weakest)}, by F1."),
        _class_table(weakest),
        folded(f"All {len(classes):,} classes", _class_table(classes)),
    ]
    return "\n".join(parts)


def _class_table(classes: list[dict[str, Any]]) -> str:
    rows = []
    for row in classes:
        shares = (row[key] for key in ("precision", "recall", "f1"))
        cells = [f"{share:.3f}" if known(share) else "" for share in shares]
        rows.append([row["label"], *cells, f"{row['rows']:,}"])
    return table(["Class", "Precision", "Recall", "F1", "Rows"], rows)


def _details(comparison: Comparison) -> str:
    parts = []
    if len(comparison["seeds"]) > 1:
        scale = scale_of(comparison)
        rows = [[arm["method"], *map(scale.score, arm["scores"])] for arm in comparison["arms"]]
        parts.append(folded("Scores by seed", table(["Method", *comparison["seeds"]], rows)))
    for key in ("settings", "versions"):
        if comparison[key]:
            parts.append(folded(key.capitalize(), _facts(comparison[key])))
    return "\n".join(parts)
