"""``torchdrop presets``."""

import textwrap
from typing import Annotated, Any

import typer

from torchdrop.settings import flag
from torchdrop.study.presets import Preset, all_presets, load_preset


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
    from torchdrop.report import layout

    titles = ["preset", "metric", "baseline", "headline", "arms", "headline method"]
    rows = []
    for preset in all_presets().values():
        arms = preset.arm(preset.baseline), preset.arm(preset.method)
        figures = [_figure(preset, arm.published if arm else None) for arm in arms]
        metric = preset.settings["metric"]
        rows.append([preset.name, metric, *figures, len(preset.arms), preset.method])
    print(layout.table(titles, rows, numeric=range(2, 5)))
    print(
        "\nThe figures are the papers', not our runs. `torchdrop presets NAME` shows one in full."
    )


def _print_one(preset: Preset) -> None:
    from torchdrop.report import layout

    print(f"{preset.name}: from the {preset.paper} paper, on {preset.data}")
    print("\nSettings (ours: our choice, since the paper does not give it)")
    settings = [
        [flag(key), _as_typed(preset.settings[key]), "ours" if key in preset.ours else ""]
        for key in sorted(preset.settings, key=lambda key: key != "model")
    ]
    print(textwrap.indent(layout.table(None, settings), "  "))
    print("\nMethods, with the paper's figures (* headline)")
    print(_methods_table(preset))
    print("\nNotes")
    for note in preset.notes:
        print(layout.paragraph(note, "  - ", "    "))
    print(f"\nRun\n  torchdrop compare --preset {preset.name} {preset.inputs} --out DIR")


def _methods_table(preset: Preset) -> str:
    from torchdrop.report import layout

    arms = preset.arms
    figures = {preset.settings["metric"]: [arm.published for arm in arms]}
    for name in dict.fromkeys(name for arm in arms for name in arm.also):
        figures[name] = [arm.also.get(name) for arm in arms]
    if any(arm.average is not None for arm in arms):
        figures["table mean"] = [arm.average for arm in arms]
    rows = [
        [
            f"{'*' if arm.method == preset.method else ' '} {arm.row}",
            arm.method,
            *(_figure(preset, column[number]) for column in figures.values()),
            ", ".join(sorted(arm.ours)),
        ]
        for number, arm in enumerate(arms)
    ]
    titles = ["  row", "method", *figures, "ours" if any(arm.ours for arm in arms) else ""]
    return layout.table(titles, rows, numeric=range(2, 2 + len(figures)))


def _figure(preset: Preset, value: float | None) -> str:
    digits = 2 if preset.settings["metric"] == "bleu" else 4
    return "-" if value is None else f"{value:.{digits}f}"


def _as_typed(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value)
