"""``torchdrop predict``."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from torchdrop.cli import options
from torchdrop.cli.stops import explain_stops


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The --out of torchdrop train.")],
    input: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="A table, a text a line, an image, or a folder."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help=".csv, .tsv, .jsonl, .xlsx or .txt. By default, CSV is printed."
        ),
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Add an uncertainty, from N sub-models.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Their noise. By default, the run's.")
    ] = None,
    text: options.Text = None,
    beams: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default, the run's.")
    ] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="Rows in a batch.")] = 32,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, max=2**32 - 1, help="Fixes the samples.")
    ] = 0,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Label or translate new rows with a trained model."""
    from torchdrop.cli.terminal import terminal
    from torchdrop.data import writers
    from torchdrop.training import prediction

    if out is not None:
        writers.check_destination(out)
    request = prediction.Request(
        run, input, text or (), samples, method, beams, batch_size, seed, trust_remote_code, out
    )
    with explain_stops(None):
        with terminal("Batch") as reporter:
            columns = prediction.predict(request, reporter)
        if out is not None:
            writers.write_columns(out, columns)
            print(f"Wrote {len(columns[0].cells):,} rows to {out}")
            return
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # a file should not depend on the locale
    sys.stdout.write(writers.as_csv(columns))
