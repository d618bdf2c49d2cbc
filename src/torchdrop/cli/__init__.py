"""The ``torchdrop`` command. Commands import torch only when they run, so that help is instant."""

import sys
import threading
from collections.abc import Sequence

from torchdrop.cli import interrupts

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv``, or in ``sys.argv``, and return its exit status.

    The library can be installed without the command's dependencies. A package that is missing
    is then named in one line.
    """
    if argv is None and threading.current_thread() is threading.main_thread():
        return interrupts.as_the_process(lambda: main(sys.argv[1:]))
    try:
        from torchdrop.cli import app

        return app.main(argv)
    except ModuleNotFoundError as error:
        # A missing part of an installed package is a fault, which needs its traceback.
        if error.name is None or "." in error.name:
            raise
        print(
            f"Error: this command needs the Python module {error.name!r}, which is not installed. "
            "To get all of torchdrop's dependencies, run `pip install .` in its clone.",
            file=sys.stderr,
        )
        return 2
