"""``torchdrop report``."""

from pathlib import Path
from typing import Annotated

import typer

from torchdrop.cli.options import option
from torchdrop.cli.stops import explain_stops
from torchdrop.errors import TorchdropError

_Source = Annotated[
    Path,
    typer.Argument(
        metavar="DIR | SCORES.csv",
        help="The --out of fit, compare or train, a comparison.json, or a table of scores.",
    ),
]
_Out = Annotated[
    Path | None, option("DIR", "Output folder. Default: DIR itself, or SCORES-report.")
]
_Metric = Annotated[str | None, option("COL", "Score column, if the table has several.")]
_Baseline = Annotated[
    str | None,
    option("NAME", "Method to compare against. Default: the one named default, baseline or none."),
]
_Lower = Annotated[
    bool | None,
    typer.Option(
        "--lower-is-better/--higher-is-better",
        help="Direction of the score. Default: inferred from the column's name.",
    ),
]


def report(
    source: _Source,
    out: _Out = None,
    metric: _Metric = None,
    baseline: _Baseline = None,
    lower_is_better: _Lower = None,
) -> None:
    """Write the report of a fit, of a comparison, of one run, or of your own table of scores."""
    if not source.exists():
        raise TorchdropError(
            f"There is no {source}. Give the --out of fit, compare or train, or a table of scores."
        )
    with explain_stops(None):
        from torchdrop.study.redraw import redraw_report

        try:
            text, page = redraw_report(
                source, out, metric=metric, baseline=baseline, lower_is_better=lower_is_better
            )
        except PermissionError as error:
            raise TorchdropError(
                f"{error.filename}: {error.strerror}. Pass another --out."
            ) from None
    print(f"{text}\n\n{'Report':<9} {page}")
