"""``torchdrop train``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop.cli.config import Config, Preset
from torchdrop.cli.options import option, with_settings
from torchdrop.cli.stops import explain_stops
from torchdrop.settings import FLAGS, Settings
from torchdrop.training import distributed

_Out = Annotated[Path, option("DIR", "Folder for the run. An unfinished run in it is resumed.")]
_Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the run in --out, once this one has finished.")
]


@with_settings(FLAGS)
def train(
    given: dict[str, Any],
    out: _Out,
    overwrite: _Overwrite = False,
    config: Config = None,
    preset: Preset = None,
) -> None:
    """Train a model on your text, images or translations, with a regulariser."""
    settings = Settings(**given)
    with explain_stops(out):
        from torchdrop.cli.summary import print_summary
        from torchdrop.cli.terminal import terminal
        from torchdrop.training.run import run

        with terminal() as reporter:
            result = run(settings, out, overwrite=overwrite, reporter=reporter)
    if distributed.is_writer():
        print_summary(result, out)
