"""``torchdrop export``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop.cli.options import Run, option, with_settings
from torchdrop.cli.stops import explain_stops

_Out = Annotated[Path, option("DIR", "Folder for model.onnx and what is needed to run it.")]
_Int8 = Annotated[bool, typer.Option("--int8", help="Store the weights as 8-bit integers.")]
_Check = Annotated[
    Path | None, option("PATH", "Rows to check the export on. Default: those of the run.")
]


@with_settings(["text", "trust_remote_code"])
def export(
    given: dict[str, Any], run: Run, out: _Out, int8: _Int8 = False, check: _Check = None
) -> None:
    """Export a text, entity or image model to ONNX, and check that it gives the same answers."""
    with explain_stops(None):
        from torchdrop.cli.terminal import terminal
        from torchdrop.inference.export.folder import ExportRequest, export_run

        with terminal("Batch") as reporter:
            export_run(ExportRequest(run, out, int8, check, **given), reporter)
