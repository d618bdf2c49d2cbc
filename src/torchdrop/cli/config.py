"""``--config`` and ``--preset``, which give defaults for a command's other flags."""

import json
import tomllib
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from torchdrop.errors import TorchdropError, suggest
from torchdrop.settings import FLAGS
from torchdrop.study.presets import load_preset


class _Source(IntEnum):
    """Where a flag's value came from. A higher source wins over a lower one."""

    DEFAULT = 0
    PRESET = 1
    CONFIG = 2
    COMMAND_LINE = 3


def given_flags(ctx: typer.Context) -> list[str]:
    """Return the names of the flags that the command line, a config file or a preset gave.

    Of two rival flags, such as ``--epochs`` and ``--max-steps``, the one from the lower source
    is left out.
    """
    sources = {name: _source_of(ctx, name) for name in ctx.params}
    for name, declared in FLAGS.items():
        if name in sources and declared.rival in sources:
            lower, higher = sorted((name, declared.rival), key=sources.__getitem__)
            if sources[lower] < sources[higher]:
                sources[lower] = _Source.DEFAULT
    return [name for name, source in sources.items() if source > _Source.DEFAULT]


def _source_of(ctx: typer.Context, name: str) -> _Source:
    # By name, since Typer does not export its ParameterSource.
    if getattr(ctx.get_parameter_source(name), "name", None) == "COMMANDLINE":
        return _Source.COMMAND_LINE
    for source in (_Source.CONFIG, _Source.PRESET):
        if ctx.meta.get(source.name, {}).get(name) not in (None, []):
            return source
    return _Source.DEFAULT


def _use_config(ctx: typer.Context, path: Path | None) -> Path | None:
    if path is not None:
        _set_defaults(ctx, _Source.CONFIG, _read(path), str(path))
    return path


def _use_preset(ctx: typer.Context, name: str | None) -> str | None:
    if name is not None:
        preset, flags = load_preset(name), {p.name: p for p in ctx.command.params}
        methods = [arm.method for arm in preset.arms] if flags["method"].multiple else preset.method
        values = {key: value for key, value in preset.settings.items() if key in flags}
        _set_defaults(ctx, _Source.PRESET, values | {"method": methods}, name)
    return name


Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Read flags from a TOML, YAML or JSON file, or from a run's result.json.",
        callback=_use_config,
        is_eager=True,
    ),
]
Preset = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Use a paper's settings and methods. `torchdrop presets` lists them.",
        callback=_use_preset,
        is_eager=True,
    ),
]


def _set_defaults(ctx: typer.Context, source: _Source, values: dict[Any, Any], origin: str) -> None:
    """Make ``values`` the flags' defaults, so that Typer parses them as it parses flags."""
    ctx.meta[source.name] = _checked(ctx, values, origin)
    ctx.default_map = ctx.meta.get(_Source.PRESET.name, {}) | ctx.meta.get(_Source.CONFIG.name, {})


def _checked(ctx: typer.Context, given: dict[Any, Any], origin: str) -> dict[str, Any]:
    """Return the values as text, by flag name. An error names ``origin`` and the key."""
    flags = {str(p.name): p for p in ctx.command.params if p.name != "config"}
    defaults = {}
    for key, value in given.items():
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        # A file may serve several commands: a run's result has `fold: null`, which compare lacks.
        if value is None and name in _flags_of_any_command(ctx):
            continue
        if name not in flags:
            raise TorchdropError(f"{origin}: {key!r} is not a setting.{suggest(name, flags)}")
        values = value if isinstance(value, list | tuple) and flags[name].multiple else [value]
        if any(isinstance(one, list | dict) for one in values):
            raise TorchdropError(f"{origin}: {key!r} takes one value, not {value!r}.")
        # As text, or 2.5 would pass for a batch size of 2.
        texts = [str(one) for one in values]
        defaults[name] = texts if flags[name].multiple else texts[0]
        if name == "preset":  # processing it would load it, in place of a --preset on the line
            continue
        try:
            flags[name].process_value(ctx, defaults[name])
        except typer.BadParameter as error:
            raise TorchdropError(f"{origin}: {key!r} is not valid: {error.message}") from None
    return defaults


def _flags_of_any_command(ctx: typer.Context) -> set[str]:
    commands = getattr(ctx.find_root().command, "commands", {}).values()
    return {str(p.name) for command in (ctx.command, *commands) for p in command.params}


def _read(path: Path) -> dict[Any, Any]:
    import yaml

    from torchdrop.data.formats.text import read_text

    parse = {".toml": tomllib.loads, ".json": json.loads}.get(path.suffix.lower(), yaml.safe_load)
    try:
        values = parse(read_text(path, []))
    except OSError as error:
        raise TorchdropError(f"--config {path} cannot be read: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise TorchdropError(f"{path} cannot be parsed: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise TorchdropError(f"{path} cannot be parsed: it is nested too deeply.") from None
    if not isinstance(values, dict):
        raise TorchdropError(f"{path} should give settings by name, such as epochs and lr.")
    if not isinstance(values.get("settings"), dict):
        return values
    # A run from before these flags existed is repeated with what it did without them.
    settings, meant = values["settings"], {"copies": "anywhere"}
    if settings.get("head") == "probe" and values.get("modality") == "text":
        if values.get("task") != "tokens":
            meant["features"] = "pooled"
        if len(values.get("columns", {}).get("inputs", ())) == 2:
            meant["read_as"] = "pair"
    return meant | settings
