"""Methods' names as a paper would print them."""

from __future__ import annotations

import re

import torchdrop

_NAMES = {name.lower(): name for name in torchdrop.__all__ if name[0].isupper()} | {
    "none": "No dropout",
    "default": "Model's own dropout",
    "rdrop": "R-Drop",
    "fraternal": "Fraternal dropout",
}
_ARGUMENT = r"(\w+)=(\[[^\]]*\]|[\w.*-]+)"
_TERM = re.compile(rf"([a-z_]\w*)(:{_ARGUMENT}(?:,{_ARGUMENT})*)?")


def readable(label: str) -> str:
    """Turn ``unidrop+rdrop:p=0.1`` into "UniDrop + R-Drop (p = 0.1)". Other text stays as it is."""
    spec = label.removesuffix(" †")
    terms = [term for text in spec.split("+") if (term := _TERM.fullmatch(text))]
    if len(terms) <= spec.count("+") or not any(term[1] in _NAMES for term in terms):
        return label
    names = (_NAMES.get(term[1], term[1]) + _settings(term[2] or "") for term in terms)
    return " + ".join(names) + label[len(spec) :]


def _settings(arguments: str) -> str:
    pairs = [(name.replace("_", " "), value) for name, value in re.findall(_ARGUMENT, arguments)]
    words = [name if value == "true" else f"{name} = {value}" for name, value in pairs]
    return f" ({', '.join(words)})" if words else ""
