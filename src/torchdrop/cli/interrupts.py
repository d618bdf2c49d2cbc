"""Makes Ctrl-C end a command with one line and the status 130, at whatever moment it comes."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

STATUS = 130
_SECONDS_BETWEEN_TRIES, _SECONDS_OF_ECHO = 0.05, 0.5


class _Interrupts:
    """The handler. It raises KeyboardInterrupt once, and a further Ctrl-C ends the process.

    An exception in an import can crash an extension module, and Python only prints one that is
    raised in a finaliser. In both cases the handler tries again a moment later.
    """

    def __init__(self) -> None:
        self.was_pressed = self.was_reported = self._is_retrying = False
        self._pressed_at = 0.0

    def __call__(self, _signal: int, frame: FrameType | None) -> None:
        is_retry, self._is_retrying = self._is_retrying, False
        if self.was_pressed and not is_retry:
            # A launcher passes on the signal that its workers have had already.
            if time.monotonic() - self._pressed_at > _SECONDS_OF_ECHO:
                report()
                os._exit(STATUS)
            return
        if not is_retry:
            self.was_pressed, self._pressed_at = True, time.monotonic()
        files = (one.f_code.co_filename for one, _ in traceback.walk_stack(frame))
        if not any("importlib._bootstrap" in name for name in files):
            raise KeyboardInterrupt
        self._try_again()

    def _try_again(self) -> None:
        def press() -> None:
            self._is_retrying = True
            if signal.getsignal(signal.SIGINT) is self:
                if sys.platform == "win32":
                    signal.raise_signal(signal.SIGINT)
                else:  # which also wakes a main thread that waits
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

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
    if os.environ.get("RANK", "0") == "0" and not (_handler.was_pressed and _handler.was_reported):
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
    status = STATUS
    try:
        status = command()
    except BaseException:
        if not _handler.was_pressed:
            raise
    finally:
        # Python takes a second to unload torch, and the work is over.
        signal.signal(signal.SIGINT, lambda *_: os._exit(status))
    if status == STATUS:
        report()
    return status
