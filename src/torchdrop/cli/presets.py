"""``torchdrop presets``."""

import textwrap
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from torchdrop.settings import flag
from torchdrop.study.presets import Preset, PresetArm, all_presets, load_preset

_WIDTH = 100


def presets(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A preset to show in full.")
    ] = None,
) -> None:
    """List the papers' experiments with their published figures, or show one."""
    if name is None:
        _print_all()
    else:
        _print_one(load_preset(name))


def _print_all() -> None:
    rows = [["preset", "metric", "baseline", "headline", "arms", "headline method"]]
    for preset in all_presets().values():
        arms = preset.arm(preset.baseline), preset.arm(preset.method)
        figures = [_figure(preset, arm.published if arm else None) for arm in arms]
        metric = preset.settings["metric"]
        rows.append([preset.name, metric, *figures, str(len(preset.arms)), preset.method])
    _print_table(rows, numeric=range(2, 5))
    print(
        "\nThe figures are the papers', not our runs. `torchdrop presets NAME` shows one in full."
    )


def _print_one(preset: Preset) -> None:
    print(f"{preset.name}: from the {preset.paper} paper, on {preset.data}")
    print("\nSettings (ours: the paper does not give it)")
    _print_table(
        [
            [flag(key), _typed(preset.settings[key]), "ours" if key in preset.ours else ""]
            for key in sorted(preset.settings, key=lambda key: key != "model")
        ],
        indent="  ",
    )
    print("\nArms, with the paper's figures (* headline)")
    _print_arms(preset)
    print("\nNotes")
    for note in preset.notes:
        # Unbroken, so that a flag or a preset's name can be copied.
        lines = textwrap.wrap(note, _WIDTH - 4, break_on_hyphens=False)
        print("  - " + "\n    ".join(lines))
    print(f"\nRun\n  torchdrop compare --preset {preset.name} {preset.inputs} --out DIR")


def _print_arms(preset: Preset) -> None:
    metric = preset.settings["metric"]
    seconds = list(dict.fromkeys(name for arm in preset.arms for name in arm.also))
    has_average = any(arm.average is not None for arm in preset.arms)
    names = [metric, *seconds, *["table mean"] * has_average]

    def cells(arm: PresetArm) -> list[str]:
        figures = [arm.published, *map(arm.also.get, seconds), *[arm.average] * has_average]
        mark = "*" if arm.method == preset.method else " "
        shown = [_figure(preset, figure) for figure in figures]
        return [f"{mark} {arm.row}", arm.method, *shown, ", ".join(sorted(arm.ours))]

    ours = "ours" if any(arm.ours for arm in preset.arms) else ""
    rows = [["  row", "method", *names, ours], *map(cells, preset.arms)]
    _print_table(rows, numeric=range(2, 2 + len(names)))


def _figure(preset: Preset, value: float | None) -> str:
    digits = 2 if preset.settings["metric"] == "bleu" else 4
    return "-" if value is None else f"{value:.{digits}f}"


def _typed(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _print_table(rows: list[list[str]], numeric: Sequence[int] = (), indent: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        )
        print(indent + "  ".join(cells).rstrip())
