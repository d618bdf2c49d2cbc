"""Renders comparison.json: for the terminal, as tables for a paper, and as one offline page.

>>> print(as_text(comparison))
>>> page = write_report(comparison, Path("runs/tickets"))
"""

from torchdrop.report.files import write_report
from torchdrop.report.terminal import as_text

__all__ = ["as_text", "write_report"]
