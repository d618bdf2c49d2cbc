"""Makes Ctrl-C end a command with one line and the status 130, at whatever moment it comes."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

STATUS = 130
_SECONDS_BETWEEN_TRIES = 0.05


class _Interrupts:
    """The handler. It raises KeyboardInterrupt once, and a further Ctrl-C ends the process.

    An exception in an import can crash an extension module, and Python only prints one that is
    raised in a finaliser. In both cases the handler tries again a moment later.
    """

    def __init__(self) -> None:
        self.was_pressed = self.was_reported = self._is_retrying = False

    def __call__(self, _signal: int, frame: FrameType | None) -> None:
        is_repeat, self._is_retrying = self.was_pressed and not self._is_retrying, False
        self.was_pressed = True
        if is_repeat:
            report()
            os._exit(STATUS)
        files = (one.f_code.co_filename for one, _ in traceback.walk_stack(frame))
        if not any("importlib._bootstrap" in name for name in files):
            raise KeyboardInterrupt
        self._try_again()

    def _try_again(self) -> None:
        def press() -> None:
            self._is_retrying = True
            signal.raise_signal(signal.SIGINT)

        timer = threading.Timer(_SECONDS_BETWEEN_TRIES, press)
        timer.daemon = True
        timer.start()

    def on_unraisable(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            self._try_again()
        else:
            sys.__unraisablehook__(unraisable)


_handler = _Interrupts()


def report(advice: str = "") -> None:
    """Print the one line. On a terminal it goes below the ^C."""
    if not (_handler.was_pressed and _handler.was_reported):
        _handler.was_reported = True
        print("\n" * sys.stderr.isatty() + f"Interrupted.{advice}", file=sys.stderr, flush=True)


def was_pressed() -> bool:
    """Whether Ctrl-C came, even if a library has turned it into an error of its own."""
    return _handler.was_pressed


def as_the_process(command: Callable[[], int]) -> int:
    """Run a command after which the process ends, and return its exit status."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return command()  # it is ignored, as in a shell's background job
    signal.signal(signal.SIGINT, _handler)
    sys.unraisablehook = _handler.on_unraisable
    try:
        status = command()
        # Python takes a second to unload torch, and the work is done.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except BaseException:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if not _handler.was_pressed:
            raise
        status = STATUS
    if status == STATUS and os.environ.get("RANK", "0") == "0":
        report()
    return status
