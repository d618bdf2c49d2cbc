"""Escapes users' text for the terminal, Markdown and LaTeX. Jinja escapes it for HTML."""

from __future__ import annotations

import html
import re
import unicodedata
from itertools import groupby

_BREAKS = "\t\n\r\u2028\u2029"
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in Persian and in emoji
_NOT_IN_XML = "\ufffe\uffff"

# An underscore inside a word is inert. The last three would each make a link on GitHub.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$#{}]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@", re.I)
_LIST_MARK = re.compile(r"^(\d*)(-|[+.)](?= |$))")

_LATEX = {
    **{special: "\\" + special for special in "#$%&_{}"},
    # After a row's \\, a bare [ or * would be read as its argument.
    **{bracket: "{" + bracket + "}" for bracket in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{MINUS SIGN}": "$-$",
    "\N{GREEK SMALL LETTER ALPHA}": r"$\alpha$",
    "†": r"$\dagger$",
}
# What pdfLaTeX sets from UTF-8 with no package, in its default font encoding.
_LATIN = "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿĆćČčĞğŁłŃńŒœŘřŚśŞşŠšŹźŻżŽž…"


def plain(value: object) -> str:
    """Return the value as one line, with each control character spelled out, as ``\\x1b``."""
    return "".join(map(_visible, str(value)))


def plain_lines(text: str) -> str:
    """As ``plain``, but keep the lines apart."""
    return "\n".join(map(plain, text.split("\n")))


def _visible(char: str) -> str:
    if char in _BREAKS:
        return " "
    hidden = unicodedata.category(char) in ("Cc", "Cf", "Cs") and char not in _JOINERS
    return ascii(char)[1:-1] if hidden or char in _NOT_IN_XML else char


def as_markdown(value: object) -> str:
    text = _MARKDOWN.sub(r"\\\g<0>", plain(value).strip())
    return html.escape(_LIST_MARK.sub(r"\1\\\2", text), quote=False)


def pdflatex_sets(char: str) -> bool:
    return char.isascii() or char in _LATEX or char in _LATIN


def as_latex(value: object) -> str:
    pieces = []
    for settable, run in groupby(plain(value), pdflatex_sets):
        text = "".join(run)
        if settable:
            pieces.append(re.sub("-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in text)))
        else:
            # pdfLaTeX stops at other scripts, so only XeLaTeX and LuaLaTeX are given them.
            codes = " ".join(f"U+{ord(char):04X}" for char in text)
            pieces.append(rf"\ifdefined\Umathcode{{{text}}}\else{{({codes})}}\fi{{}}")
    return "".join(pieces)
