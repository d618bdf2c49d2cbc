"""``torchdrop evaluate``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop.cli.options import Run, option, with_settings
from torchdrop.cli.stops import explain_stops

_Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="Labelled rows, in any format that fit reads.")
]
_Out = Annotated[Path | None, option("DIR", "Folder for evaluation.json and report.html.")]


@with_settings(
    ["text", "label", "label_separator", "decimal_mark", "metric", "beams", "trust_remote_code"]
)
def evaluate(given: dict[str, Any], run: Run, data: _Data, out: _Out = None) -> None:
    """Score a trained model on labelled rows. Rows that it was trained on are counted apart."""
    with explain_stops(None):
        from torchdrop.cli.terminal import terminal
        from torchdrop.inference import evaluation
        from torchdrop.report.escaping import plain
        from torchdrop.report.fit.evaluation import evaluation_as_text

        if out is not None:
            evaluation.check_folder(out)
        with terminal("Batch") as reporter:
            found = evaluation.evaluate(run, data, given, reporter)
        print(evaluation_as_text(found))
        if out is not None:
            print(f"\n{'Report':<9} {plain(evaluation.write_evaluation(found, out))}")
