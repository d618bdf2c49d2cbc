"""``torchdrop review``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop.cli.options import Run, option, with_settings
from torchdrop.cli.stops import explain_stops

_Out = Annotated[Path, option("FILE", "The file to work through: .xlsx, .csv, .tsv or .jsonl.")]
_Unlabelled = Annotated[
    Path | None, option("PATH", "Choose the rows to label next from these, in place of a check.")
]
_Count = Annotated[int | None, option("N", "How many of them to choose. Default: 50.", min=1)]
_WithTraining = Annotated[
    bool,
    typer.Option("--with-training-rows", help="Put the labelled rows below the chosen ones."),
]
_Train = Annotated[Path | None, option("PATH", "The run's training data, if it has moved.")]
_Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace FILE, and any edits in it.")]


@with_settings(["text", "trust_remote_code"])
def review(
    given: dict[str, Any],
    run: Run,
    out: _Out,
    unlabelled: _Unlabelled = None,
    count: _Count = None,
    with_training_rows: _WithTraining = False,
    train: _Train = None,
    overwrite: _Overwrite = False,
) -> None:
    """List the most doubtful labels first, or the rows that are most worth labelling next."""
    with explain_stops(None):
        from torchdrop.cli.terminal import terminal
        from torchdrop.inference.review import ReviewRequest, write_review
        from torchdrop.report.escaping import plain_lines

        request = ReviewRequest(
            run, out, unlabelled, count, with_training_rows, train, overwrite, **given
        )
        with terminal("Batch") as reporter:
            advice = write_review(request, reporter)
    print(plain_lines(advice))
