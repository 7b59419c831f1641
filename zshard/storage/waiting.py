"""Waiting for storage to recover, on terms that the caller sets for all the calls in a block."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from zshard.errors import ZshardError
from zshard.storage import cancellation

T = TypeVar("T")

_REPORT_SECONDS = 0.2
_CLEAN_UP_SECONDS = 1.0

_patience: ContextVar[float] = ContextVar("zshard_patience", default=math.inf)
_listener: ContextVar[Callable[[], None]] = ContextVar("zshard_listener", default=lambda: None)


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def reporting_to(listener: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `listener` several times a second during each wait. If it raises, the wait ends."""
    return _setting(_listener, listener)


def at_most(seconds: float) -> AbstractContextManager[None]:
    """Retry no request for longer than this."""
    return _setting(_patience, seconds)


def patience() -> float:
    """For how many seconds the caller allows a request to be retried."""
    return 0.0 if cancellation.is_requested() else _patience.get()


@contextmanager
def best_effort() -> Iterator[None]:
    """For cleaning up after a failure, which must neither hide it nor hold it up."""
    with suppress(ZshardError, cancellation.Cancelled), at_most(_CLEAN_UP_SECONDS):
        yield


def wait(seconds: float) -> None:
    """Sleep, or raise Cancelled as soon as the work is cancelled."""
    deadline = time.monotonic() + seconds
    cancellation.check()
    while (left := deadline - time.monotonic()) > 0:
        _listener.get()()
        cancellation.pause(min(left, _REPORT_SECONDS))
        cancellation.check()
