"""``torchdrop fit``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop.cli.options import option, with_settings
from torchdrop.cli.stops import explain_stops
from torchdrop.settings import Head
from torchdrop.study.budget import Clock, parse_budget
from torchdrop.study.fitting.request import (
    DEFAULT_BUDGET,
    SETTINGS,
    FitRequest,
    default_folder,
)

_Train = Annotated[
    Path,
    typer.Argument(
        metavar="TRAIN", help="Labelled data: a table, class folders, CoNLL or parallel text."
    ),
]
_Budget = Annotated[str, option("TIME", "Wall time for the whole command, such as 90s, 10m or 1h.")]
_Models = Annotated[
    list[str] | None,
    option("NAME", "Hub name or model folder. May repeat. Default: it chooses among a few."),
]
_Method = Annotated[str | None, option("SPEC", "Regulariser. Default: the search chooses one.")]
_Head = Annotated[
    Head | None,
    typer.Option(help="How the head starts. Default: probe, a head fitted on frozen features."),
]
_Out = Annotated[Path | None, option("DIR", "Run folder. Default: runs/ and the name of TRAIN.")]
_Jobs = Annotated[int | None, option("N", "Folds trained at a time. Default: one per GPU, or 1.")]
_Ray = Annotated[str | None, option("ADDRESS", "Run on a Ray cluster: HOST:PORT, auto or local.")]
_Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Start again in a folder that holds other work.")
]

_NoFineTune = Annotated[
    bool, typer.Option("--no-fine-tune", help="Stop at a linear head on the best frozen encoder.")
]


@with_settings([name for name in SETTINGS if name not in ("method", "head")])
def fit(
    given: dict[str, Any],
    train: _Train,
    budget: _Budget = DEFAULT_BUDGET,
    model: _Models = None,
    method: _Method = None,
    head: _Head = None,
    out: _Out = None,
    jobs: _Jobs = None,
    ray: _Ray = None,
    overwrite: _Overwrite = False,
    no_fine_tune: _NoFineTune = False,
) -> None:
    """Make the best model that a time budget allows, from a few labelled rows.

    It chooses an encoder, then a way to fine-tune it. A training flag stays as it is given.
    """
    fixed = {name: value for name, value in (("method", method), ("head", head)) if value}
    request = FitRequest(
        train=train,
        out=out or default_folder(train),
        budget=parse_budget(budget),
        models=tuple(model or ()),
        given=given | fixed,
        jobs=jobs,
        ray=ray,
        overwrite=overwrite,
        fine_tune=not no_fine_tune,
    )
    fit_and_print(request)


def fit_and_print(request: FitRequest) -> None:
    """Run a fit with a progress bar, then print its report."""
    clock = Clock(request.budget)  # the imports count too
    with explain_stops(request.out):
        from torchdrop.cli.terminal import terminal
        from torchdrop.report import fit_as_text
        from torchdrop.study.fitting.run import run_fit

        with terminal("Seconds") as reporter:
            result = run_fit(request, reporter, clock)
    print(f"\n{fit_as_text(result, request.out)}")
