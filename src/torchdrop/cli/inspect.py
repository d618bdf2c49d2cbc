"""``torchdrop inspect``."""

from typing import Annotated, Any

import torchdrop as td
from torchdrop.cli.options import option, with_settings
from torchdrop.cli.stops import explain_stops

_Methods = Annotated[
    list[str] | None, option("SPEC", "Also show where this method would add noise. May repeat.")
]


@with_settings(["model", "trust_remote_code", "plugin"])
def inspect(given: dict[str, Any], method: _Methods = None) -> None:
    """Show a model's own dropout, where a method would add noise, and which methods fit."""
    specs = method or []
    with explain_stops(None):
        from torchdrop.plugins import load_plugins

        load_plugins(given.get("plugin", ()))
        for spec in specs:  # a typing mistake should not wait for a download
            td.parse(spec)

        from torchdrop.tasks.common.without_data import load_without_data

        model = load_without_data(given["model"], given.get("trust_remote_code", False))
        print(td.inspect(model, *specs))
