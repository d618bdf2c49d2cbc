"""The report of ``torchdrop evaluate``."""

from __future__ import annotations

from pathlib import PurePath

from torchdrop.report import layout
from torchdrop.report.fit import metrics, tables, terminal
from torchdrop.report.fit.reading import Evaluation
from torchdrop.report.reading import known
from torchdrop.report.templating import render
from torchdrop.report.wording import count


def evaluation_as_page(evaluation: Evaluation) -> str:
    headline, *caveats = _verdict(evaluation)
    title = f"{PurePath(evaluation['run']).name}, scored on {PurePath(evaluation['data']).name}"
    values = {"title": title, "headline": headline, "caveats": caveats, "tables": tables}
    return render("evaluation.html", evaluation=evaluation, scores=_scores(evaluation), **values)


def evaluation_as_text(evaluation: Evaluation) -> str:
    """Return the report for the terminal. The score comes last, so that it is on the screen."""
    analysis = evaluation["analysis"]
    blocks = [
        *(terminal.failures(analysis) if analysis else ()),
        terminal.table(tables.coverage(analysis)) if analysis else "",
        terminal.table(_scores(evaluation)),
        "\n".join(map(layout.paragraph, _verdict(evaluation))),
    ]
    return "\n\n".join(filter(None, blocks))


def _verdict(evaluation: Evaluation) -> list[str]:
    """Return the headline, and then the sentences that qualify it."""
    metric, analysis, seen = evaluation["metric"], evaluation["analysis"], evaluation["trained_on"]
    if analysis is None:
        lines = [
            "No score: the model was trained on every row",
            "Give it rows that it has not seen.",
        ]
    else:
        lines = [
            metrics.headline(metric, evaluation["score"], evaluation["interval"]),
            f"Scored on {count(evaluation['rows'], 'row')}"
            + (" that it was not trained on." if seen else "."),
            *metrics.meaning(metric, evaluation["task"], analysis),
        ]
    if known(error := evaluation["calibration_error"]):
        lines.append(f"Its confidence is off by {error:.3f} on average (the calibration error).")
    if seen and seen["rows"]:
        lines.append(
            f"Counted apart: {count(seen['rows'], 'row')} that it was trained on, or near copies "
            f"of those. {metrics.headline(metric, seen['score'], None)}."
        )
    return lines


def _scores(evaluation: Evaluation) -> tables.TitledTable:
    """Return every metric, on the new rows and on those that the model was trained on."""
    parts = {"New rows": evaluation, "Trained on": evaluation["trained_on"]}
    shown = {title: part["metrics"] for title, part in parts.items() if part and part["rows"]}
    rows = []
    for name in next(iter(shown.values())):
        scale = metrics.scale_for(name, scores := [each[name] for each in shown.values()])
        rows.append([scale.title, *map(scale.score, scores)])
    return tables.TitledTable("All metrics", "", ["Metric", *shown], rows)
