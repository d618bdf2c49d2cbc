"""Registers the commands, and turns an error into a message and an exit status."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from torchdrop.cli.compare import compare
from torchdrop.cli.demo import demo
from torchdrop.cli.evaluate import evaluate
from torchdrop.cli.export import export
from torchdrop.cli.fit import fit
from torchdrop.cli.inspect import inspect
from torchdrop.cli.options import TrainingCommand
from torchdrop.cli.predict import predict
from torchdrop.cli.presets import presets
from torchdrop.cli.report import report
from torchdrop.cli.review import review
from torchdrop.cli.train import train
from torchdrop.errors import TorchdropError
from torchdrop.training.distributed import EchoedError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(cls=TrainingCommand, no_args_is_help=True)(fit)
app.command()(demo)
app.command(cls=TrainingCommand, no_args_is_help=True)(train)
app.command(cls=TrainingCommand, no_args_is_help=True)(compare)
app.command(no_args_is_help=True)(predict)
app.command(no_args_is_help=True)(evaluate)
app.command(no_args_is_help=True)(review)
app.command(no_args_is_help=True)(export)
app.command(no_args_is_help=True)(report)
app.command()(presets)
app.command(no_args_is_help=True)(inspect)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"torchdrop {version('torchdrop')}")
        raise typer.Exit


@app.callback()
def _torchdrop(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train with UniDrop, MoReDrop and other regularisers, and find out which of them helps."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a column's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(args=argv, prog_name="torchdrop")
        finally:
            sys.stdout.flush()  # or a full disk would show only when Python exits
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except EchoedError:
        return 2
    except TorchdropError as error:
        _print_error(str(error))
        return 2
    except OSError as error:
        _print_error(f"{error.filename or 'Reading or writing failed'}: {error.strerror or error}.")
        return 1
    return 0


def _print_error(message: str) -> None:
    from torchdrop.report.escaping import plain_lines

    print("Error:", plain_lines(message), file=sys.stderr)
