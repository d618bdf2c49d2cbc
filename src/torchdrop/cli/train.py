"""``torchdrop train``."""

from dataclasses import replace

import typer

from torchdrop.cli import options
from torchdrop.cli.shared import with_settings
from torchdrop.cli.stops import explain_stops
from torchdrop.cli.summary import print_summary
from torchdrop.settings import Settings
from torchdrop.training import ranks


@with_settings
def train(
    ctx: typer.Context,
    settings: Settings,
    method: options.Method,
    out: options.Out,
    fold: options.Fold = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model on your text, images or translations, with a regulariser."""
    settings = replace(settings, method=method, fold=fold)
    with explain_stops(out):
        from torchdrop.cli.terminal import terminal
        from torchdrop.training.run import run

        with terminal() as reporter:
            result = run(settings, out, overwrite=overwrite, reporter=reporter)
    if ranks.is_writer():
        print_summary(result, out)
