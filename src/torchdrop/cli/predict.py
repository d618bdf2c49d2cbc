"""``torchdrop predict``."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop.cli.options import Run, option, with_settings
from torchdrop.cli.stops import explain_stops

_Input = Annotated[
    Path,
    typer.Argument(
        metavar="INPUT", help="A table, a file with one text per line, an image, or a folder."
    ),
]
_Out = Annotated[
    Path | None,
    option("FILE", "Output file: .csv, .tsv, .jsonl, .xlsx or .txt. Default: print CSV."),
]
_Samples = Annotated[
    int | None, option("N", "Estimate uncertainty from N passes with dropout on.", min=2)
]
_Method = Annotated[str | None, option("SPEC", "Noise for --samples. Default: the run's method.")]
_Top = Annotated[int | None, option("K", "Add the K likeliest labels and their probabilities.")]
_AbstainBelow = Annotated[
    float | None, option("C", "Give no prediction where the confidence is below C, from 0 to 1.")
]
_MaxNovelty = Annotated[
    float | None,
    option("Q", "Add novelty, from 0 to 1, and give no prediction above Q, such as 0.95."),
]
_Threshold = Annotated[
    float | None,
    option("P", "With several labels a row, give those above P. Default: the one that fit chose."),
]
_Beams = Annotated[int | None, option("N", "Beam search width. Default: the run's.", min=1)]
_BatchSize = Annotated[int, option("N", "Rows per batch.", min=1)]
_Seed = Annotated[int, option("N", "Random seed for --samples.", min=0, max=2**32 - 1)]


@with_settings(["text", "trust_remote_code", "plugin"])
def predict(
    given: dict[str, Any],
    run: Run,
    input: _Input,
    out: _Out = None,
    samples: _Samples = None,
    method: _Method = None,
    beams: _Beams = None,
    batch_size: _BatchSize = 32,
    seed: _Seed = 0,
    top: _Top = None,
    abstain_below: _AbstainBelow = None,
    max_novelty: _MaxNovelty = None,
    threshold: _Threshold = None,
) -> None:
    """Label or translate new rows with a trained model."""
    from torchdrop.cli.terminal import terminal
    from torchdrop.data import writers
    from torchdrop.inference import prediction
    from torchdrop.report.escaping import plain, plain_lines

    if out is not None:
        writers.check_destination(out)
    request = prediction.PredictionRequest(
        run,
        input,
        samples=samples,
        method=method,
        beams=beams,
        batch_size=batch_size,
        seed=seed,
        out=out,
        top=top,
        abstain_below=abstain_below,
        max_novelty=max_novelty,
        threshold=threshold,
        **given,
    )
    with explain_stops(None):
        with terminal("Batch") as reporter:
            columns = prediction.predict(request, reporter)
        if out is not None:
            writers.write_columns(out, columns)
            print(f"Wrote {len(columns[0].cells):,} rows to {plain(out)}")
            return
    text = writers.as_csv(columns)
    if sys.stdout.isatty():
        text = plain_lines(text)
    elif isinstance(sys.stdout, io.TextIOWrapper):  # a file should not depend on the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.stdout.write(text)
