"""``--config`` and ``--preset``: defaults for a command's flags."""

from __future__ import annotations

import json
import tomllib
from pathlib import Path
from typing import Any

import typer

from torchdrop.data.formats.text import read_text
from torchdrop.errors import TorchdropError, suggest
from torchdrop.study.presets import load_preset

_RIVALS = {"epochs": "max_steps", "batch_size": "batch_tokens"}


def load_config(ctx: typer.Context, path: Path | None) -> Path | None:
    """The file's values become the defaults, so they are checked as flags are, and flags win."""
    if path is None:
        return None
    _add_defaults(ctx, "config", _checked(ctx, _read(path), str(path)))
    return path


def use_preset(ctx: typer.Context, name: str | None) -> str | None:
    """A preset gives way to a config file, and to flags."""
    if name is not None:
        preset, flags = load_preset(name), {p.name: p for p in ctx.command.params}
        methods = [arm.method for arm in preset.arms] if flags["method"].multiple else preset.method
        values = {key: value for key, value in preset.settings.items() if key in flags}
        _add_defaults(ctx, "preset", _checked(ctx, values | {"method": methods}, name))
    return name


def _add_defaults(ctx: typer.Context, source: str, values: dict[str, Any]) -> None:
    ctx.meta[source] = values
    preset, config = dict(ctx.meta.get("preset", {})), ctx.meta.get("config", {})
    for name, rival in (*_RIVALS.items(), *map(reversed, _RIVALS.items())):
        if rival in config:
            preset.pop(name, None)
    ctx.default_map = preset | config


def _checked(ctx: typer.Context, given: dict[Any, Any], path: str) -> dict[str, Any]:
    flags = {str(p.name): p for p in ctx.command.params if p.name != "config"}
    defaults = {}
    for key, value in given.items():
        if value is None:
            continue
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if name not in flags:
            raise TorchdropError(f"{path}: {key!r} is not a setting.{suggest(name, flags)}")
        values = value if isinstance(value, list | tuple) and flags[name].multiple else [value]
        if any(isinstance(one, list | dict) for one in values):
            raise TorchdropError(f"{path}: {key!r} takes one value, not {value!r}.")
        # As text, or 2.5 would pass for a batch size of 2.
        texts = [str(one) for one in values]
        defaults[name] = texts if flags[name].multiple else texts[0]
        try:
            flags[name].process_value(ctx, defaults[name])
        except typer.BadParameter as error:
            raise TorchdropError(f"{path}: {key!r} is not valid: {error.message}") from None
    return defaults


def overruled(ctx: typer.Context, name: str, rival: str) -> bool:
    """Whether the file gave ``name``, and the command line a flag that takes its place."""
    sources = [getattr(ctx.get_parameter_source(flag), "name", None) for flag in (name, rival)]
    return sources == ["DEFAULT_MAP", "COMMANDLINE"]


def _read(path: Path) -> dict[Any, Any]:
    import yaml

    parse = {".toml": tomllib.loads, ".json": json.loads}.get(path.suffix.lower(), yaml.safe_load)
    try:
        values = parse(read_text(path, []))
    except OSError as error:
        raise TorchdropError(f"--config {path} cannot be read: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise TorchdropError(f"{path} cannot be parsed: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise TorchdropError(f"{path} should give settings by name, such as epochs and lr.")
    return values["settings"] if isinstance(values.get("settings"), dict) else values
