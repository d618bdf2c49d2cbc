"""Renders the Jinja templates in ``templates/``. A page extends ``base.html``."""

from __future__ import annotations

import json
import re
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from torchdrop.report.columns import VERDICT_SIGNS, class_cells
from torchdrop.report.escaping import plain
from torchdrop.report.plots import Plot
from torchdrop.report.reading import known


def render(template: str, **values: Any) -> str:
    """Return a template's HTML. Every value is escaped, and its control characters spelled out."""
    return _ENVIRONMENT.get_template(template).render(values)


def _as_plain(value: object) -> str:
    return value if isinstance(value, Markup) else plain(value)


def _breakable(text: object) -> Markup:
    """Let a spec or a class name, which has no spaces, wrap after its separators."""
    return Markup("<wbr>").join(re.split(r"(?<=[+:,_])(?=\w)", plain(text)))


def _inline_svg(plot: Plot) -> Markup:
    """Return a plot's ``<svg>`` element, with its ids prefixed so that they are unique."""
    text = plot.files["svg"].decode()
    text = re.sub(r"<metadata>.*?</metadata>", "", text[text.index("<svg") :], flags=re.S)

    def with_prefixed_ids(tag: re.Match[str]) -> str:
        prefixed = re.sub(r' id="|href="#|url\(#', rf"\g<0>{plot.name}-", tag[0])
        return re.sub(r' xmlns(:\w+)?="[^"]*"', "", prefixed)

    # Only inside tags: a label may look like an attribute. matplotlib has escaped the labels.
    text = re.sub(r"<[^>]*>", with_prefixed_ids, text)
    described = f'<svg role="img" aria-label="{escape(plain(plot.title))}"'
    return Markup(text.replace("<svg", described, 1))


_ENVIRONMENT = Environment(
    loader=PackageLoader("torchdrop.report"),
    autoescape=True,
    finalize=_as_plain,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.globals["VERDICT_SIGNS"] = VERDICT_SIGNS
_ENVIRONMENT.tests["known"] = known
_ENVIRONMENT.filters.update(
    breakable=_breakable,
    class_cells=class_cells,
    inline_svg=_inline_svg,
    json=partial(json.dumps, ensure_ascii=False, default=str),
)
