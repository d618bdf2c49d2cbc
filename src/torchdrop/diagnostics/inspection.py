"""``td.inspect``: what a model drops, what methods would do to it, and what fits."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from torchdrop.applying import Methods, MethodSet, fitting_methods, unwrapped
from torchdrop.engine.anatomy.view import ModelView
from torchdrop.engine.handle import handles_in
from torchdrop.engine.method.rates import Schedule
from torchdrop.engine.placement import Placement


class _Place(NamedTuple):
    kind: str
    path: str
    rate: float | Schedule | None
    note: str = ""


class Report(str):
    """Text that shows as itself in a notebook or at a prompt, and not as a quoted string."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _rates(rates: list[float | Schedule | None]) -> str:
    numbers = sorted({rate for rate in rates if isinstance(rate, int | float)})
    if not numbers:
        return "in its code" if rates[0] is None else repr(rates[0])
    return f"{numbers[0]:.3g}" + (f" to {numbers[-1]:.3g}" if len(numbers) > 1 else "")


def _table(rows: Iterable[_Place]) -> list[str]:
    """One line for each kind of place, with layer numbers folded into a ``*``."""
    groups: dict[tuple[str, str, str], list[_Place]] = defaultdict(list)
    for row in rows:
        groups[row.kind, re.sub(r"(?<![^.])\d+(?![^.])", "*", row.path), row.note].append(row)
    if not groups:
        return ["  none"]
    has_notes = any(note for _, _, note in groups)
    cells = [("kind", "path", "sites", "rate", "how" if has_notes else "")] + [
        (
            kind,
            (pattern if len(group) > 1 else group[0].path) or "(the model)",
            str(len(group)),
            _rates([row.rate for row in group]),
            note,
        )
        for (kind, pattern, note), group in groups.items()
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _own_rows(view: ModelView) -> list[_Place]:
    own = view.own_noise
    return [
        *(_Place("dropout" if k.elementwise else "other", k.path, k.value) for k in own.rates),
        *(_Place("dropout", part.path, 0.0) for part in own.placeholders),
        *(_Place("dropout", part.path, None) for part in own.hard_coded),
    ]


def _method_lines(placement: Placement) -> list[str]:
    rows: dict[str, list[_Place]] = defaultdict(list)
    for site in placement.effective_sites:
        rate = site.p if isinstance(site.p, Schedule) else site.rate(0)
        rows[site.noise_name.lower()].append(_Place(site.kind, site.path, rate, site.note))
    lines = []
    for method, found in rows.items():
        lines += ["", f"Sites of {method}:", *_table(found)]
    return lines


def inspect(model: nn.Module, *methods: Methods) -> str:
    """Describe the model's own noise, the sites that methods would take, and what fits.

    >>> print(td.inspect(model, td.UniDrop()))

    It changes nothing. A method that does not fit is reported, not raised.

    Args:
        methods: Method objects or specs, as for ``td.apply``. With none, those that are applied
            to the model are shown, with what their training steps have found out.

    Returns:
        Text with a table for the model and for each method.
    """
    model = unwrapped(model)
    chosen = MethodSet.of(methods)
    applied = [] if methods else [h for h in handles_in(model) if h._state.model is model]
    placement = applied[0]._state.placement() if applied else chosen.place(ModelView(model))
    view = placement.view
    head = "none" if view.head is None else view.head.path or "(the model)"
    lines = [
        f"{view.name}: {len(view.layers)} residual layers, "
        f"{len(view.attentions)} attention modules, last linear layer: {head}",
        "",
        "The model's own noise:",
        *_table(_own_rows(view)),
        *_method_lines(placement),
    ]
    if placement.regularizes:
        lines += ["", f"Objective: {placement.objective}"]
    notes = {"Problems:": chosen.problems + placement.problems, "Warnings:": placement.warnings}
    for title, messages in notes.items():
        if messages:
            lines += ["", title, *(f"  {message}" for message in messages)]
    lines += ["", f"Methods that fit: {', '.join(fitting_methods(view)) or 'none'}"]
    return Report("\n".join(lines))
