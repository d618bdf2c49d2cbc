"""The table in Markdown and in LaTeX."""

from __future__ import annotations

from torchdrop.report import wording
from torchdrop.report.columns import TextColumn, columns_of, rows_of, split_in_two
from torchdrop.report.escaping import as_latex, as_markdown, pdflatex_sets
from torchdrop.report.names import readable
from torchdrop.report.reading import Results, is_recommended, is_single
from torchdrop.report.wrapping import wrap

_LABEL_WIDTH = 32
_TITLE_WIDTH = 18


def markdown_table(comparison: Results) -> str:
    """Return the table alone, with the recommended method in bold."""
    columns = columns_of(comparison)
    rows = [[as_markdown(column.title) for column in columns]]
    rows.append(["---:" if column.numeric else "---" for column in columns])
    for arm, (method, *cells) in zip(comparison["arms"], rows_of(columns), strict=True):
        label = as_markdown(method)
        rows.append(
            [f"**{label}**" if label and is_recommended(comparison, arm) else label, *cells]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def markdown_file(comparison: Results) -> str:
    """Return the table with its caption, notes and failures."""
    caption = _caption(comparison, columns_of(comparison))
    blocks = [markdown_table(comparison), as_markdown(caption) + "\n"]
    if caveats := _caveats(comparison):
        blocks.append("".join(f"- {as_markdown(caveat)}\n" for caveat in caveats))
    return "\n".join(blocks)


def latex_file(comparison: Results) -> str:
    """Return floats to ``\\input``. The secondary columns get their own, since a page is narrow."""
    columns = columns_of(comparison)
    tables = [columns] if is_single(comparison) else split_in_two(columns)
    comments = [r"Needs \usepackage{booktabs}.", *map(as_latex, _caveats(comparison))]
    floats = [_latex_float(comparison, table) for table in tables]
    return "".join(f"% {comment}\n" for comment in comments) + "\n".join(floats)


def _caption(comparison: Results, columns: list[TextColumn]) -> str:
    scores = any(column.key == "mean" for column in columns)
    sentences = [
        f"Results: {wording.headline(comparison)}" if scores else "Further measures.",
        wording.legend(comparison, columns),
        "" if is_single(comparison) else "The recommended method is in bold.",
    ]
    return " ".join(filter(None, sentences))


def _caveats(comparison: Results) -> list[str]:
    return [*comparison["notes"], *(f"Failed: {line}" for line in wording.failures(comparison))]


def _latex_float(comparison: Results, columns: list[TextColumn]) -> str:
    rows = []
    for arm, (method, *cells) in zip(comparison["arms"], rows_of(columns), strict=True):
        label = _latex_lines(readable(method), _LABEL_WIDTH)
        label = rf"\textbf{{{label}}}" if is_recommended(comparison, arm) else label
        signed = (cell.replace("-", "\N{MINUS SIGN}") for cell in cells)
        rows.append(" & ".join([label, *map(as_latex, signed)]) + r" \\")
    alignment = "".join("r" if column.numeric else "l" for column in columns)
    lines = [
        r"\begin{table}[tp]",
        r"\centering",
        rf"\caption{{{as_latex(_caption(comparison, columns))}}}",
        r"\medskip\footnotesize\setlength{\tabcolsep}{2.5pt}",
        rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
        r"\toprule",
        " & ".join(_latex_lines(column.title, _TITLE_WIDTH) for column in columns) + r" \\",
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _latex_lines(text: str, width: int) -> str:
    if not all(map(pdflatex_sets, text)):  # its width depends on the engine, so LaTeX wraps it
        return rf"\parbox[t]{{{width / 3:.0f}em}}{{\raggedright {as_latex(text)}\strut}}"
    lines = [as_latex(line) for line in wrap(text, width)]
    if len(lines) > 1:
        return r"\begin{tabular}[t]{@{}l@{}}" + r"\\ ".join(lines) + r"\end{tabular}"
    return lines[0]
