"""Stopping work on other threads, which an interrupt does not reach by itself."""

from __future__ import annotations

import time
from contextvars import Context, ContextVar, copy_context

_NAP_SECONDS = 0.05


class Cancelled(BaseException):
    """Ends work that nobody waits for any more. Like KeyboardInterrupt, it is not an error."""


class Cancellation:
    """A flag for all that runs in its `context`. If `nested`, it also follows the caller's."""

    def __init__(self, *, nested: bool = True) -> None:
        # A plain attribute, since a signal handler can interrupt any function that would set it.
        self.requested = False
        self._outer = _current.get() if nested else None

    def context(self) -> Context:
        """A copy of the caller's context variables, for one thread to `run` its work in."""
        context = copy_context()
        context.run(_current.set, self)
        return context


_current: ContextVar[Cancellation | None] = ContextVar("zshard_cancellation", default=None)


def is_requested() -> bool:
    cancellation = _current.get()
    while cancellation is not None and not cancellation.requested:
        cancellation = cancellation._outer
    return cancellation is not None


def check() -> None:
    if is_requested():
        raise Cancelled


def pause(seconds: float) -> bool:
    """Sleep. Returns False, at once, if the work is cancelled."""
    deadline = time.monotonic() + seconds
    while not is_requested() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, _NAP_SECONDS))
    return not is_requested()
