"""Turns Ctrl-C, a full disk and a lack of memory into a message and an exit status."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from torchdrop.cli import interrupts
from torchdrop.errors import TorchdropError


@contextmanager
def explain_stops(out: Path | None) -> Iterator[None]:
    """Explain an interruption of the block, and how to resume the work in the folder ``out``."""
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        if isinstance(error, KeyboardInterrupt) or interrupts.was_pressed():
            interrupts.report(_how_to_resume(out))
            raise typer.Exit(interrupts.STATUS) from None
        if isinstance(error, TorchdropError):
            raise
        # torch's CPU allocator and file writer, and safetensors, give these no class of their own.
        # Closing a file that could not be written raises a second error, which hides the first.
        text = " ".join(str(one) for one in (error, error.__context__, error.__cause__)).lower()
        if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
            message = "Out of memory. Halve --batch-size"
            message += " or --batch-tokens, and double --accumulate." if out else "."
        elif "no space left" in text or "disk quota" in text or "file write failed" in text:
            message = f"The disk is full.{_how_to_resume(out)}"
        else:
            raise
        print(f"Error: {message}", file=sys.stderr)
        raise typer.Exit(1) from None


def _how_to_resume(out: Path | None) -> str:
    from torchdrop.study.comparison.plan import PLAN_FILE
    from torchdrop.study.fitting.store import STATE_FILE
    from torchdrop.training.folder import RunFolder

    if out and any((out / name).exists() for name in (PLAN_FILE, STATE_FILE)):
        return " Run the same command again to resume. Finished runs are kept."
    saved = out and RunFolder(out, overwrite=False).can_resume()
    return " Run the same command again to resume from the last checkpoint." if saved else ""
