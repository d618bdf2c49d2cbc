"""Generates a command's options from the fields of ``Settings``."""

from collections.abc import Callable, Collection
from dataclasses import MISSING, fields
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand

from torchdrop.cli.config import given_flags
from torchdrop.settings import FLAGS, Settings, flag, value_types

Command = Callable[..., None]
Run = Annotated[
    Path, typer.Argument(metavar="RUN_DIR", help="Run folder: the --out of fit or train.")
]

_DEFAULTS = {field.name: field.default for field in fields(Settings)}


class TrainingCommand(TyperCommand):
    """A command whose help lists the tasks as the choices of ``--task``.

    Importing the registry takes about as long as the rest of the start-up, so it waits until this
    command's help is shown. The registry itself refuses an unknown task.
    """

    def format_help(self, ctx: Any, formatter: Any) -> None:
        from torchdrop.tasks import registry

        for parameter in self.params:
            if parameter.name == "task":
                parameter.metavar = f"<{'|'.join(registry.names())}>"
        super().format_help(ctx, formatter)


def option(metavar: str, help: str, **more: Any) -> Any:
    """Declare an option that is not a field of ``Settings``."""
    return typer.Option(metavar=metavar, help=help, **more)


def with_settings(names: Collection[str]) -> Callable[[Command], Command]:
    """Add an option to a command for each of these fields of ``Settings``.

    The command's first parameter receives the settings that the user gave, as flags or through
    ``--config`` or ``--preset``, in a dict that suits ``Settings(**given)``. Those left at their
    defaults are not in it. The command's other parameters are ordinary Typer parameters.
    """

    def decorate(command: Command) -> Command:
        _, *own = signature(command).parameters.values()

        @wraps(command)
        def run(ctx: typer.Context, **values: Any) -> None:
            given = {n: _as_field(n, values[n]) for n in given_flags(ctx) if n in names}
            command(given, **{parameter.name: values[parameter.name] for parameter in own})

        context = Parameter("ctx", Parameter.KEYWORD_ONLY, annotation=typer.Context)
        generated = [_parameter(name) for name in names]
        required = [one for one in generated if one.default is Parameter.empty]
        optional = [one for one in generated if one.default is not Parameter.empty]
        # Typer reads the signature, and `--help` keeps its order.
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (context, *required, *own, *optional)]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameter(name: str) -> Parameter:
    declared, default = FLAGS[name], _DEFAULTS[name]
    help = declared.help
    if declared.words:
        help += f" Choices: {', '.join(declared.words)}."
    info = typer.Option(flag(name), metavar=declared.metavar, help=help)
    if default is MISSING:
        default = Parameter.empty
    elif default == ():
        default = None
    annotation = Annotated[_option_type(name), info]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _option_type(name: str) -> Any:
    kind = value_types(name)[-1]
    if get_origin(kind) is tuple:
        return list[get_args(kind)[0]]  # type: ignore[misc]
    return kind


def _as_field(name: str, value: Any) -> Any:
    """Convert an option's value to the type of its field."""
    if not isinstance(value, list):
        return value
    if FLAGS[name].words:
        return tuple(word.strip() for words in value for word in words.split(","))
    takes_one = len(value_types(name)) > 1
    return value[0] if takes_one and len(value) == 1 else tuple(value)
