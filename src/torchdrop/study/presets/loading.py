"""Reads the presets from the TOML files in this folder. See docs/presets.md."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from itertools import product
from typing import Any

from torchdrop.errors import TorchdropError, suggest
from torchdrop.study.presets.preset import Preset, PresetArm

Block = dict[str, Any]
_ENDS_IN_MOREDROP = re.compile(r"(.*\+)?moredropl?:[^+]+")


def all_presets() -> dict[str, Preset]:
    """Return every preset, by name."""
    shared: dict[str, Block] = {}
    blocks: dict[str, Block] = {}
    for file in sorted(files(__package__).iterdir(), key=lambda file: file.name):
        if file.name.endswith(".toml"):
            content = tomllib.loads(file.read_text(encoding="utf-8"))
            shared |= content.get("shared", {})
            blocks |= content.get("presets", {})
    return {name: _preset(name, _extended(block, shared)) for name, block in blocks.items()}


def load_preset(name: str) -> Preset:
    """Return one preset. Raises ``TorchdropError`` for an unknown name."""
    presets = all_presets()
    if name not in presets:
        raise TorchdropError(
            f"There is no preset {name!r}.{suggest(name, presets)} `torchdrop presets` lists them."
        )
    return presets[name]


def _extended(block: Block, shared: dict[str, Block]) -> Block:
    whole: Block = {}
    for name in block.get("extends", ()):
        whole = _merged(whole, _extended(shared[name], shared))
    return _merged(whole, block)


def _merged(base: Block, block: Block) -> Block:
    """Merge tables and join notes. Any other value of ``block`` replaces that of ``base``."""
    whole = dict(base)
    for key, value in block.items():
        if isinstance(value, dict):
            value = _merged(base.get(key, {}), value)
        elif key == "notes":
            value = [*base.get(key, ()), *value]
        whole[key] = value
    return whole


def _preset(name: str, block: Block) -> Preset:
    settings = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in (block["given"] | block["ours"]).items()
    }
    scale = 1 if settings["metric"] == "bleu" else 100
    rows = [arm for row, entry in block["rows"].items() for arm in _arms(row, entry, scale)]
    return Preset(
        name=name,
        paper=block["paper"],
        data=block["data"],
        settings=settings,
        ours=frozenset(block["ours"]),
        method={arm.row: arm.method for arm in rows}[block["headline"]],
        arms=tuple(form for arm in rows for form in _with_both_gradient_forms(arm)),
        notes=tuple(" ".join(note.split()) for note in block["notes"]),
        inputs=block["inputs"],
    )


def _arms(row: str, entry: Block, scale: int) -> Iterator[PresetArm]:
    """Yield a row's arm, or with ``over`` one for each combination of its values."""

    def scaled(figure: Any) -> Any:
        # Rounded, so that 56.49 gives the same float as a typed 0.5649.
        return None if figure is None else round(figure / scale, 6)

    over = entry.get("over", {})
    points = [dict(zip(over, values, strict=True)) for values in product(*over.values())]
    figures = entry.get("published")
    figures = figures if isinstance(figures, list) else [figures] * len(points)
    for point, figure in zip(points, figures, strict=True):
        yield PresetArm(
            method=entry["method"].format(**point),
            row=row.format(**point),
            published=scaled(figure),
            also={name: scaled(value) for name, value in entry.get("also", {}).items()},
            average=scaled(entry.get("average")),
            ours=frozenset(entry.get("ours", ())),
        )


def _with_both_gradient_forms(arm: PresetArm) -> Iterator[PresetArm]:
    """Add a stop-gradient arm for MoReDrop: its paper and its code differ in that."""
    yield arm
    if _ENDS_IN_MOREDROP.fullmatch(arm.method):
        yield replace(arm, method=f"{arm.method},stop_gradient=true")
