"""The report of a comparison, or of a single run, as text for the terminal."""

from __future__ import annotations

from torchdrop.report import layout, wording
from torchdrop.report.columns import TextColumn, columns_of, rows_of, split_in_two
from torchdrop.report.escaping import plain
from torchdrop.report.reading import Results, Stored, as_comparison, is_single


def as_text(stored: Stored) -> str:
    """Return the table, then the failures, advice and notes, and last the recommendation."""
    comparison = as_comparison(stored)
    columns = columns_of(comparison)
    tables = [_table(columns, wrap_labels=False)]
    if layout.width_of(tables[0]) > layout.WIDTH:
        tables = [_table(part, wrap_labels=True) for part in split_in_two(columns)]
    blocks = [
        layout.paragraph(wording.headline(comparison)),
        *tables,
        layout.paragraph(wording.legend(comparison, columns)),
        layout.titled_list("Failed runs", wording.failures(comparison)),
        layout.titled_list("Unclear", wording.advice(comparison, brief=True)),
        layout.titled_list("Notes", comparison["notes"]),
    ]
    if not is_single(comparison):
        blocks.append(_recommendation(comparison))
    return "\n\n".join(filter(None, blocks))


def _table(columns: list[TextColumn], wrap_labels: bool) -> str:
    return layout.table(
        [column.title for column in columns],
        rows_of(columns),
        numeric=[number for number, column in enumerate(columns) if column.numeric],
        rule=True,
        wrap_labels=wrap_labels,
    )


def _recommendation(comparison: Results) -> str:
    lines = [f"Recommended: {plain(comparison['recommended'])}"]
    if comparison["reason"]:
        lines.append(layout.paragraph(comparison["reason"], "  ", "  "))
    if best := wording.about_best(comparison):
        lines.append(layout.paragraph(best, "  ", "  "))
    if comparison["apply"]:
        lines += ["", f"  {plain(comparison['apply'])}"]
    return "\n".join(lines)
