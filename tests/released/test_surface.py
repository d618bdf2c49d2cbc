"""Every name, parameter and flag of an earlier release is still accepted, with its default."""

import json
import re

import pytest

from tests.released import surface

IN_THE_CHANGELOG = {"torchdrop.DropPath: the default of skip_rows was True"}


@pytest.fixture
def released(release):
    return json.loads((release / "surface.json").read_text())


def positional(parameters):
    return [name for name, kind, _ in parameters if "POSITIONAL" in kind]


def without_address(default):
    return default and re.sub(r" at 0x\w+", "", default)


def broken_calls(old, new):
    """Say how a call that fitted the ``old`` parameters could fail, or change, with the ``new``."""
    before, now = ({name: (kind, default) for name, kind, default in each} for each in (old, new))
    if positional(new)[: len(positional(old))] != positional(old):
        yield f"the order was {positional(old)}"
    for name, (kind, default) in before.items():
        if name not in now:
            yield f"{name} is gone"
        elif now[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} was {kind}"
        elif default is not None and without_address(default) != without_address(now[name][1]):
            yield f"the default of {name} was {default}"
    for name, (kind, default) in now.items():
        if name not in before and default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


def test_the_library_accepts_all_that_it_did(released):
    now = surface.library()
    assert released["library"].keys() - now.keys() == set()
    broken = [
        f"{name}: {problem}"
        for name, parameters in released["library"].items()
        if parameters is not None
        for problem in broken_calls(parameters, now[name])
    ]
    assert set(broken) <= IN_THE_CHANGELOG


def test_the_commands_accept_all_that_they_did(released):
    now = surface.commands()
    for command, flags in released["commands"].items():
        for flag, old in flags.items():
            new, where = now[command][flag], f"{command} {flag}"
            assert new["takes_value"] == old["takes_value"], where
            assert old["required"] or new["default"] == old["default"], where
            assert not new["choices"] or set(old["choices"]) <= set(new["choices"]), where
        required = {flag for flag, new in now[command].items() if new["required"]}
        assert required <= {flag for flag, old in flags.items() if old["required"]}, command
