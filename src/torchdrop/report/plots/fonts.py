"""Finds installed fonts for the scripts that matplotlib's own font lacks."""

from __future__ import annotations

from typing import Any

from matplotlib import font_manager

from torchdrop.report.escaping import plain

_OWN = "DejaVu Sans"


def font_settings(text: str) -> dict[str, Any]:
    missing = _lacks(_OWN, {char for char in plain(text) if not char.isascii()})
    extra = []
    for family in _installed():
        if not missing:
            break
        if (still := _lacks(family, missing)) != missing:
            extra.append(family)
            missing = still
    return {
        "font.family": [_OWN, *extra, "sans-serif"],
        "font.sans-serif": [_OWN, "Verdana"],  # as wide as each other, so the layout holds
        # Publishers refuse Type 3, but Type 42 cannot hold the outlines of most CJK fonts.
        "pdf.fonttype": 3 if extra else 42,
    }


def _installed() -> list[str]:
    fonts = font_manager.fontManager.ttflist
    names = {font.name for font in fonts if font.weight == 400 and font.style == "normal"}
    # These claim characters that they draw as something else.
    usable = (name for name in names if not name.startswith(("Last Resort", "cm", "STIX")))
    return sorted(usable, key=lambda name: ("Sans" not in name, name))


def _lacks(family: str, chars: set[str]) -> set[str]:
    try:
        wanted = font_manager.FontProperties(family=[family], style="normal", weight=400)
        font = font_manager.get_font(font_manager.findfont(wanted, fallback_to_default=False))
    except (OSError, RuntimeError, ValueError):  # removed, or unreadable
        return chars
    return {char for char in chars if not font.get_char_index(ord(char))}
