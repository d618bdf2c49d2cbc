"""Shows a fit's progress and its report in a notebook."""

from __future__ import annotations

import sys

from markupsafe import Markup

from torchdrop.report.escaping import plain


def is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def framed(page: str) -> Markup:
    """Return a page as an element of its own, so that its styles leave the notebook's alone."""
    frame = Markup('<iframe sandbox title="Report" style="{}" srcdoc="{}"></iframe>')
    return frame.format("width: 100%; height: 40rem; border: 1px solid #d8d8d8", page)


class NotebookProgress:
    """One output that is updated in place: the facts and notes so far, and a bar."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._lines: list[Markup] = []
        self._last = Markup("<progress></progress>")
        self._output = DisplayHandle()
        self._output.display(self._content(), raw=True)

    def add_line(self, topic: str, text: str) -> None:
        self._lines.append(Markup("<div><b>{}</b> {}</div>").format(topic, plain(text)))
        self._end_with(self._last)

    def show_time(self, seconds: int, budget: int) -> None:
        bar = Markup('<progress value="{0}" max="{1}"></progress> {0} of at most {1} seconds')
        self._end_with(bar.format(seconds, budget))

    def show_report(self, headline: str, page: str) -> None:
        folded = Markup("<details><summary>{}</summary>{}</details>")
        self._end_with(folded.format(headline, framed(page)))

    def _end_with(self, last: Markup) -> None:
        self._last = last
        self._output.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        html = Markup("").join([*self._lines, self._last])
        return {"text/html": str(html), "text/plain": html.striptags()}
