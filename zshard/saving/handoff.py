"""Handing work to another thread, from a thread that a signal handler may interrupt at any line.

The classes in `threading` hold locks while they run Python code. An interrupt there can leave a
lock held, and a handler that then needs the lock deadlocks. The helpers here hold no such lock.
"""

import _thread
import threading
import time
from collections.abc import Callable

_NAP_SECONDS = 0.05


class Latch:
    """An event that one thread sets, once."""

    def __init__(self) -> None:
        self.is_set = False
        self._wake = threading.Lock()
        self._wake.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._wake.release()

    def wait(self, seconds: float = float("inf")) -> bool:
        deadline = time.monotonic() + seconds
        while not self.is_set and time.monotonic() < deadline:
            self._wake.acquire(timeout=_NAP_SECONDS)  # wakes one waiter; any others time out
        return self.is_set


def start_thread(work: Callable[[], None], name: str) -> None:
    """Start a thread that Python waits for before it exits. Raises RuntimeError if it cannot."""

    def bootstrap() -> None:
        try:
            threading.Thread(target=work, name=name, daemon=False).start()
        except RuntimeError:
            work()

    _thread.start_new_thread(bootstrap, ())  # unlike Thread.start, an interrupt cannot split this
