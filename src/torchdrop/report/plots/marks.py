"""Gives each arm the same label, colour and marker in every plot."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torchdrop.report.escaping import plain
from torchdrop.report.reading import Results, featured
from torchdrop.report.scale import scale_of
from torchdrop.report.wrapping import tail, wrap

# Okabe and Ito's colours, less the yellow, and two of Tol's.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#999933"]
# Seven against eight colours, so that 56 arms each get a pair of their own.
_MARKERS = "osD^vPX"
_DASHES = ["-", (0, (4, 1.5)), (0, (1, 1))]


def style(number: int) -> dict[str, Any]:
    """Return a colour, with a marker and dashes that tell lines apart in greyscale."""
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": _MARKERS[number % len(_MARKERS)],
        "linestyle": _DASHES[number % len(_DASHES)],
    }


def styles(comparison: Results) -> dict[str, dict[str, Any]]:
    """Return each method's style. Featured arms share most plots, so they get the first colours."""
    arms = [*featured(comparison), *comparison["arms"]]
    baseline, *others = dict.fromkeys(arm["method"] for arm in arms)
    black = {"color": "black", "marker": "*" if others else ".", "linestyle": "-"}
    return {baseline: black} | {method: style(at) for at, method in enumerate(others)}


def label(text: str, width: int = 34, lines: int = 2) -> str:
    """Wrap a label. If it is still too long, cut its middle: labels tend to differ at the ends."""
    text = plain(text)
    wrapped = wrap(text, width)
    if len(wrapped) > lines:
        wrapped = [*wrapped[: lines - 1], tail(text, width)]
    return "\n".join(wrapped)


def labels(comparison: Results, width: int = 34, lines: int = 2) -> dict[str, str]:
    """Return each method's label. Labels that were cut to the same text get their row number."""
    short = {arm["method"]: label(arm["method"], width, lines) for arm in comparison["arms"]}
    uses = Counter(short.values())
    return {
        method: text if uses[text] == 1 else f"{text}\n(row {row})"
        for row, (method, text) in enumerate(short.items(), 1)
    }


def score_label(comparison: Results) -> str:
    return label(scale_of(comparison).title, 28)
