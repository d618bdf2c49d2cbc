"""Lets ``pickle`` load the models and results that a release with another module layout saved.

A pickle names each class by its module. Those modules are registered here, and each finds its
classes' new homes only when asked.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

# Old module: {old name: new module and name}. All are below torchdrop.
_MOVED = {
    "engine.hooks": {"Hooks": "old_pickles.Retired"},
    "engine.switch": {"Switch": "old_pickles.Retired"},
    "engine.stage": {"Assignments": "old_pickles.Retired"},
    "engine.tripwires": {"Tripwire": "engine.checks.bypass.BypassHook"},
    "engine.labels": {"Labelling": "engine.loss.labels.LabelReader"},
    "engine.outputs": {"Output": "engine.loss.outputs.Output"},
    "engine.noise": {"Noise": "engine.method.noise.Noise"},
    "engine.rates": {"Schedule": "engine.method.rates.Schedule"},
    "engine.result": {"Result": "engine.method.result.Result"},
    "engine.sites": {"SiteInfo": "engine.handle.SiteInfo"},
    "engine.objective": {
        name: f"engine.method.objective.{name}"
        for name in ("Objective", "Pass", "Default", "NoNoise")
    },
    "study.comparing": {},
    "study.comparing.own_code": {"Comparison": "study.comparison.own_code.Comparison"},
}


class Retired:
    """Stands in for a class that held nothing worth keeping."""

    def after(self, *_: object) -> None:
        """The forward hook that an older handle registered. ``handle.remove`` takes it off."""


def _find(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    module, _, attribute = names[name].rpartition(".")
    return getattr(import_module(f"torchdrop.{module}"), attribute)


def register_old_modules() -> None:
    for old, names in _MOVED.items():
        module = sys.modules[f"torchdrop.{old}"] = ModuleType(f"torchdrop.{old}")
        vars(module)["__getattr__"] = partial(_find, names)
