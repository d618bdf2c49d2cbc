"""Imports the modules that define users' own methods, so that specs can name them."""

from __future__ import annotations

import hashlib
import sys
import warnings
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from torchdrop.errors import TorchdropError, TorchdropWarning

ENTRY_POINT_GROUP = "torchdrop.methods"


def load_plugins(plugins: Iterable[str]) -> None:
    """Import each plugin, a ``.py`` file or a module's name, once in this process.

    Raises:
        TorchdropError: If a plugin is missing, or raises while it is imported.
    """
    for plugin in plugins:
        is_file = plugin.endswith(".py")
        if is_file and not Path(plugin).is_file():
            raise TorchdropError(f"--plugin {plugin}: there is no such file.")
        try:
            if is_file:
                _import_file(Path(plugin).resolve())
            else:
                import_module(plugin)
        except (Exception, SystemExit) as error:  # a script may call sys.exit
            raise TorchdropError(
                f"--plugin {plugin} could not be imported: {type(error).__name__}: {error}. "
                "Give the path of a .py file that runs, or the name of an installed module."
            ) from error


@cache
def _import_file(path: Path) -> None:
    # Not the bare file name, which could hide a real module, as `random.py` would.
    name = f"torchdrop_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)  # dataclasses look their module up
    spec.loader.exec_module(module)


@cache
def load_entry_points() -> None:
    """Import the methods that installed packages declare. A broken package is only a warning."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            warnings.warn(
                f"The installed plugin {entry.name!r} ({entry.value}) could not be imported, so "
                f"its methods are missing: {type(error).__name__}: {error}",
                TorchdropWarning,
                stacklevel=2,
            )
