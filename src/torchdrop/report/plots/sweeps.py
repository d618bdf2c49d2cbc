"""Cuts a sweep into the lines and planes that can be drawn."""

from __future__ import annotations

from torchdrop.report.reading import ArmResult, Results, families, known


def sweeps(comparison: Results) -> list[list[ArmResult]]:
    """Return the scored arms of each sweep that has more than one."""
    scored = ([a for a in arms if known(a["mean"])] for arms in families(comparison).values())
    return [arms for arms in scored if len(arms) > 1]


def varying(arms: list[ArmResult]) -> list[str]:
    shared = (key for key in arms[0]["values"] if all(key in arm["values"] for arm in arms))
    return [key for key in shared if len({arm["values"][key] for arm in arms}) > 1]


def short_name(key: str) -> str:
    """Return a parameter's name without its method: ``p`` for ``dropblock.p``."""
    return key.rpartition(".")[2]


def section(arms: list[ArmResult], free: list[str]) -> list[ArmResult]:
    """Return arms that differ only in ``free``: the chosen setting's group, or else the largest."""
    held = [key for key in varying(arms) if key not in free]
    groups: dict[tuple[float, ...], list[ArmResult]] = {}
    for arm in arms:
        groups.setdefault(tuple(arm["values"][key] for key in held), []).append(arm)
    usable = [group for group in groups.values() if varying(group) == free]
    return max(usable, key=lambda g: (any(arm["chosen"] for arm in g), len(g)), default=[])


def section_name(arms: list[ArmResult]) -> str:
    """Return the sweep's spec, with the numbers that these arms share filled in."""
    family, values, free = arms[0]["family"], arms[0]["values"], varying(arms)
    first, *rest = family.split("=*")
    if len(rest) != len(values):
        return family
    blanks = ("=*" if key in free else f"={value:g}" for key, value in values.items())
    return first + "".join(blank + text for blank, text in zip(blanks, rest, strict=True))
