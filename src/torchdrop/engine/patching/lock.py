"""Keeps one thread's pass from changing the model under another thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchdrop.engine.torch_internals import in_backward
from torchdrop.errors import TorchdropError


class ModelLock:
    """Any number of threads may run plain inference together. A thread that patches runs alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owner: int | None = None
        self._user_holds = False
        self._readers: list[int] = []

    @contextmanager
    def shared(self) -> Iterator[None]:
        me = threading.get_ident()
        try:
            with self._changed:
                while self._is_held_by_another(me, may_wait_for_user=False):
                    self._changed.wait()
                self._readers.append(me)
            yield
        finally:
            with self._changed:
                if me in self._readers:
                    self._readers.remove(me)
                self._changed.notify_all()

    @contextmanager
    def exclusive(self, *, for_user: bool = False) -> Iterator[None]:
        """``for_user`` marks a context whose length the user decides, such as ``handle.noisy``."""
        me = threading.get_ident()
        # A GPU's backward runs in a thread of its own, on behalf of the thread that waits for it.
        if self._owner == me or in_backward():
            yield
            return
        try:
            with self._changed:
                while self._is_held_by_another(me, may_wait_for_user=for_user):
                    self._changed.wait()
                # Claimed before the readers have left, so that new ones cannot hold it off.
                self._owner, self._user_holds = me, for_user
                while set(self._readers) - {me}:
                    self._changed.wait()
            yield
        finally:
            with self._changed:
                if self._owner == me:
                    self._owner = None
                self._changed.notify_all()

    def _is_held_by_another(self, me: int, *, may_wait_for_user: bool) -> bool:
        if self._owner in (None, me) or me in self._readers:
            return False
        # The other thread may be waiting for this one, and it is unclear whose noise is meant.
        if self._user_holds and not may_wait_for_user:
            raise TorchdropError(
                "The model was called while another thread is inside handle.noisy() or "
                "handle.dense(), which change it for all threads. Enter that context in each "
                "thread that wants it, or give each thread its own copy.deepcopy(model)."
            )
        return True
