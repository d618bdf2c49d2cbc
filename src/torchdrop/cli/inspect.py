"""``torchdrop inspect``."""

from typing import Annotated

import typer

import torchdrop as td
from torchdrop.cli import options
from torchdrop.cli.stops import explain_stops


def inspect(
    model: options.Model,
    method: Annotated[
        list[str] | None, typer.Option(metavar="SPEC", help="Also show where this would drop.")
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Show a model's own dropout, where a method would drop, and which methods fit."""
    specs = method or []
    with explain_stops(None):
        for spec in specs:  # a typing mistake should not wait for a download
            td.parse(spec)

        from torchdrop.tasks.bare import load_bare

        print(td.inspect(load_bare(model, trust_remote_code), *specs))
