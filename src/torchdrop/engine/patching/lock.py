"""Keeps one thread's pass from changing the model under another thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchdrop.engine.torch_internals import in_backward
from torchdrop.errors import TorchdropError


class ModelLock:
    """Any number of threads may run plain inference together. A thread that patches runs alone.

    While the user's own code runs under a patch, it may hand the model to other threads, as
    streaming generation does. Such guests share the patch, and take turns to call the model.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owner: int | None = None
        self._readers: list[int] = []
        self._strangers: set[threading.Thread] | None = None
        """While the user's code holds the lock: the threads that are not its guests."""
        self._turn = threading.RLock()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Hold the model for a call that changes nothing, unless the caller is under a patch."""
        me = threading.get_ident()
        try:
            with self._changed:
                while me not in self._readers and self._must_wait(me, may_wait_for_user=False):
                    self._changed.wait()
                self._readers.append(me)
            yield
        finally:
            with self._changed:
                if me in self._readers:
                    self._readers.remove(me)
                self._changed.notify_all()

    @contextmanager
    def exclusive(self, strangers: set[threading.Thread] | None = None) -> Iterator[None]:
        """Hold the model, to patch it.

        Args:
            strangers: Given if the user's code will run meanwhile: the threads that are no guests.
        """
        # A GPU's backward runs in a thread of its own, on behalf of the thread that waits for it.
        if in_backward():
            yield
            return
        me, is_first, reading = threading.get_ident(), False, 0
        try:
            with self._changed:
                # Two readers that both ask for more would otherwise wait for each other.
                reading = self._readers.count(me)
                self._readers[:] = [reader for reader in self._readers if reader != me]
                self._changed.notify_all()
                while self._must_wait(me, may_wait_for_user=strangers is not None):
                    self._changed.wait()
                # Claimed before the readers have left, so that new ones cannot hold it off.
                if is_first := self._owner is None:
                    self._owner, self._strangers = me, strangers
                    while self._readers:
                        self._changed.wait()
            if strangers is not None and self._owner == me:
                yield
            else:
                with self._turn:
                    yield
        finally:
            with self._changed:
                if is_first:
                    self._owner = self._strangers = None
                self._readers += [me] * reading
                self._changed.notify_all()

    def _must_wait(self, me: int, *, may_wait_for_user: bool) -> bool:
        if self._owner in (None, me):
            return False
        if self._strangers is None:
            return True
        if threading.current_thread() not in self._strangers:
            return False
        # The owner may be waiting for this thread, and it is unclear whose noise is meant.
        if not may_wait_for_user:
            raise TorchdropError(
                "The model was called while another thread is inside handle.noisy() or "
                "handle.dense(), which change it for all threads. Start the threads inside that "
                "context, move it into each thread, or give each its own copy.deepcopy(model)."
            )
        return True
