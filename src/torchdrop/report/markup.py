"""Pieces of HTML. Each takes plain text, and escapes it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torchdrop.report.escaping import as_html

_VERDICT_SIGNS = {"better": "▲", "worse": "▼"}


def element(tag: str, text: object, kind: str = "") -> str:
    opening = f'{tag} class="{kind}"' if kind else tag
    return f"<{opening}>{as_html(text)}</{tag}>"


def listed(title: str, items: list[str], kind: str) -> str:
    if not items:
        return ""
    entries = "".join(element("li", item) for item in items)
    return f'<section class="{kind}">{element("h2", title)}<ul>{entries}</ul></section>'


def folded(title: str, markup: str) -> str:
    return f"<details>{element('summary', title)}{markup}</details>"


def table(
    titles: Sequence[object],
    rows: Sequence[Sequence[str]],
    verdicts: int | None = None,
    picked: Sequence[int] = (),
) -> str:
    """The first cell of a row is its label. ``verdicts`` is a column, and ``picked`` are rows."""
    head = "".join(
        f'<th scope="col" class="{"word" if at == verdicts else "number"}">{_label(title)}</th>'
        for at, title in enumerate(titles)
    )
    lines = [f'<div class="scroll" tabindex="0"><table><thead><tr>{head}</tr></thead><tbody>']
    for number, (label, *cells) in enumerate(rows):
        body = "".join(
            _verdict(cell) if at == verdicts else element("td", cell)
            for at, cell in enumerate(cells, 1)
        )
        opening = '<tr class="pick">' if number in picked else "<tr>"
        lines.append(f'{opening}<th scope="row">{_label(label)}</th>{body}</tr>')
    return "\n".join([*lines, "</tbody></table></div>"])


def _label(text: object) -> str:
    # Isolated, so that a right-to-left label does not reorder what is beside it.
    return "<bdi>" + re.sub(r"[+:,](?=\w)", r"\g<0><wbr>", as_html(text)) + "</bdi>"


def _verdict(word: str) -> str:
    if word in _VERDICT_SIGNS:
        return element("td", f"{_VERDICT_SIGNS[word]} {word}", f"word {word}")
    return element("td", word, "word faint")


def inline_svg(svg: bytes, name: str, description: str) -> str:
    """A file's drawing, with ids of its own, since a page has one namespace for them."""
    text = svg.decode()
    text = re.sub(r"<metadata>.*?</metadata>", "", text[text.index("<svg") :], flags=re.S)

    def renamed(tag: re.Match[str]) -> str:
        own = re.sub(r' id="|href="#|url\(#', rf"\g<0>{name}-", tag[0])
        return re.sub(r' xmlns(:\w+)?="[^"]*"', "", own)

    # Only inside tags: a label may look like an attribute.
    text = re.sub(r"<[^>]*>", renamed, text)
    return text.replace("<svg", f'<svg role="img" aria-label="{as_html(description)}"', 1)
