"""The HTML page of a comparison, or of a single run."""

from __future__ import annotations

from torchdrop.report import wording
from torchdrop.report.columns import columns_of, rows_of
from torchdrop.report.plots import Plot
from torchdrop.report.reading import Results, is_recommended, is_single
from torchdrop.report.scale import scale_of
from torchdrop.report.templating import render


def page(comparison: Results, plots: list[Plot]) -> str:
    """Return the page, with the plots inside it."""
    arms, columns, scale = comparison["arms"], columns_of(comparison), scale_of(comparison)
    keys = [column.key for column in columns]
    return render(
        "comparison.html",
        comparison=comparison,
        single=is_single(comparison),
        failures=wording.failures(comparison),
        headline=wording.headline(comparison),
        about_best=wording.about_best(comparison),
        titles=[column.title for column in columns],
        rows=rows_of(columns),
        verdict_column=keys.index("verdict") if "verdict" in keys else None,
        picked_rows=[row for row, arm in enumerate(arms) if is_recommended(comparison, arm)],
        legend=wording.legend(comparison, columns),
        advice=wording.advice(comparison, brief=False),
        plots=plots,
        scores_by_seed=[[arm["method"], *map(scale.score, arm["scores"])] for arm in arms],
    )
