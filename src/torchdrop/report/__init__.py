"""Renders a stored comparison or fit: for the terminal, as tables, and as one offline page.

>>> print(as_text(comparison))
>>> page = write_report(comparison, Path("runs/tickets"))
"""

from torchdrop.report.files import write_report
from torchdrop.report.fit.page import write_fit_page
from torchdrop.report.fit.terminal import fit_as_text
from torchdrop.report.terminal import as_text

__all__ = ["as_text", "fit_as_text", "write_fit_page", "write_report"]
