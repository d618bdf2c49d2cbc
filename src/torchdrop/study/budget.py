"""Reading and wording amounts of time."""

from __future__ import annotations

import re

from torchdrop.errors import TorchdropError

_SHORTEST_BUDGET = 10
_UNITS = {"h": 3600, "m": 60, "s": 1}


def parse_budget(budget: str | float) -> float:
    """Return the seconds in ``90s``, ``10m``, ``1h30m``, or a number of seconds.

    Raises:
        TorchdropError: If it has another form, or is too short for any model to load.
    """
    text = re.sub(r"\s", "", str(budget).lower())
    amount = r"(\d+(?:\.\d*)?)(?:(h)(?:ours?|rs?)?|(m)(?:in(?:ute)?s?)?|(s)(?:ec(?:ond)?s?)?)"
    if re.fullmatch(r"\d+(\.\d*)?", text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{amount})+", text):
        seconds = sum(float(n) * _UNITS["".join(unit)] for n, *unit in re.findall(amount, text))
    else:
        raise TorchdropError(f"--budget takes a time such as 90s, 10m or 1h30m, not {budget!r}.")
    if seconds < _SHORTEST_BUDGET:
        raise TorchdropError(
            f"--budget {budget} is {seconds:g} seconds, too little to load a model and train it. "
            "Give it a minute or more, as in --budget 5m."
        )
    return seconds


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"
