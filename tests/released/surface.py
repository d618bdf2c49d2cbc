"""Lists the public names, parameters and flags of the torchdrop that is imported."""

import contextlib
import inspect
import io
import re
from importlib import import_module

from torch import nn

import torchdrop as td
from tests.released import models
from torchdrop.cli import main

_MODULES = ("torchdrop", "torchdrop.callbacks", "torchdrop.study", "torchdrop.extend")


def library():
    """Map each public name to its parameters, or to None if it is not called."""
    found = {}
    for module in _modules():
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            if isinstance(value, type):
                found |= _members(f"{module.__name__}.{name}", value)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 2))
    prediction = td.mc_predict(model, models.batch_for(model)[0], samples=2)
    handle = td.apply(model, td.Dropout(0.2))
    for name, value in ("handle", handle), ("site", handle.sites[0]), ("prediction", prediction):
        found |= _members(name, value)
    return found


def commands():
    """Map each command to its flags, as its help lists them. "" is the program itself."""
    listed = _help().partition("\nCommands:")[2]
    names = re.findall(r"^  (\S+)", listed, re.MULTILINE)
    return {"": _flags(_help())} | {name: _flags(_help(name)) for name in names}


def _modules():
    for name in _MODULES:
        with contextlib.suppress(ModuleNotFoundError):  # the first release has no `extend`
            yield import_module(name)


def _members(prefix, owner):
    """The public attributes, without those that come from another package's base class."""
    kind = owner if isinstance(owner, type) else type(owner)
    foreign = [base for base in kind.__mro__ if not base.__module__.startswith("torchdrop")]
    return {
        f"{prefix}.{name}": _parameters(getattr(owner, name))
        for name in dir(owner)
        if not name.startswith("_") and not any(hasattr(base, name) for base in foreign)
    }


def _parameters(value):
    if not callable(value):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # exception classes have no signature
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*command, "--help"]) == 0
    return printed.getvalue()


def _flags(text):
    found = {}
    for entry in re.findall(r"^  (-.*(?:\n   .*)*)", text, re.MULTILINE):
        head, prose = entry.split("  ")[0].strip(), " ".join(entry.split())
        values = [word for word in head.split() if word[0] not in "-/"]
        default = re.search(r"\[default: ([^;\]]*)", prose)
        for flag in re.findall(r"(?<!\S)-[\w-]+", head):
            found[flag] = {
                "takes_value": bool(values),
                "choices": values[0].strip("<>[]").split("|") if "|" in head else [],
                "default": default and default[1],
                "required": "required]" in prose,
            }
    return found
