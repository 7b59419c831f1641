"""Counting the signals that reach this process, in place of their default action.

A handler may run between any two lines, and so may the garbage collector. So nothing here locks.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType

from zshard.errors import UnsupportedValueError
from zshard.geometry.sharding import is_count

# SIGKILL and SIGSTOP cannot be caught. After any of the others, the process cannot go on.
_FATAL = {
    *(signal.SIGKILL, signal.SIGSTOP),
    *(signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV),
}


def catchable(signals: object) -> frozenset[int]:
    """The numbers of one signal, or of several."""
    numbers = set()
    is_several = isinstance(signals, Iterable) and not isinstance(signals, str | bytes)
    for each in signals if is_several else [signals]:  # type: ignore[attr-defined]
        if not is_count(each) or each not in signal.valid_signals():
            raise UnsupportedValueError(
                f"signals= takes signals such as signal.SIGTERM, not {each!r}"
            )
        if each in _FATAL:
            raise UnsupportedValueError(
                f"signals= cannot take {signal.Signals(each).name}, since no step can follow it"
            )
        numbers.add(int(each))
    return frozenset(numbers)


class Watch:
    """Counts some signals until it is closed. A forked child inherits no watch."""

    def __init__(self, numbers: frozenset[int]) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise UnsupportedValueError(
                "Python sets signal handlers only on the main thread, so make a manager with "
                "signals= there. Any thread may then use it"
            )
        self.numbers = numbers
        self.handled: list[int] = []
        self.piped: list[int] = []
        _pipe.drain()  # signals that came earlier must not count for this watch
        _watches.append(self)
        _pipe.attach()
        for number in numbers:
            if not isinstance(previous := signal.getsignal(number), _Handler):
                signal.signal(number, _Handler(previous))

    def count(self) -> int:
        _pipe.drain()
        return max(len(self.handled), len(self.piped))  # most signals are in both lists

    def close(self) -> None:
        with suppress(ValueError):  # it is already closed in a forked child
            _watches.remove(self)
        _restore(self.numbers)


def _watching(number: int) -> list[Watch]:
    return [watch for watch in tuple(_watches) if number in watch.numbers]


class _Handler:
    def __init__(self, previous: Callable[[int, FrameType | None], object] | int | None) -> None:
        self.previous = signal.SIG_DFL if previous is None else previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        watches = _watching(number)
        is_news = any(number not in watch.handled for watch in watches)
        for watch in watches:
            watch.handled.append(number)
        if callable(self.previous):
            # Only a second Ctrl-C interrupts.
            if not (is_news and self.previous is signal.default_int_handler):
                self.previous(number, frame)
        elif not watches and isinstance(signal.getsignal(number), _Handler):
            # The last watch was closed on a thread that could not restore the handler.
            signal.signal(number, self.previous)
            signal.raise_signal(number)


class _WakeupPipe:
    """The pipe to which Python writes each signal's number as soon as it arrives.

    Our handler alone is not enough. Another may have replaced it. It also runs only once the main
    thread is back from a call such as a wait for the GPU, which can be a whole step later.
    """

    def __init__(self) -> None:
        self._ends: tuple[int, int] | None = None

    def attach(self) -> None:
        if self._ends is None:
            ends = os.pipe()
            for end in ends:
                os.set_blocking(end, False)
            self._ends = ends
        other = signal.set_wakeup_fd(self._ends[1], warn_on_full_buffer=False)
        # A process has only one wakeup fd, and an event loop's must stay.
        if other not in (-1, self._ends[1]):
            signal.set_wakeup_fd(other)

    def detach(self) -> None:
        if self._ends and (other := signal.set_wakeup_fd(-1)) != self._ends[1]:
            signal.set_wakeup_fd(other)

    def drain(self) -> None:
        if self._ends:
            with suppress(BlockingIOError):
                for number in os.read(self._ends[0], 1 << 16):
                    for watch in _watching(number):
                        watch.piped.append(number)

    def close(self) -> None:
        self.detach()
        ends, self._ends = self._ends, None
        for end in ends or ():
            os.close(end)


def _restore(numbers: Iterable[int]) -> None:
    with suppress(ValueError):  # not on the main thread
        for number in numbers:
            handler = signal.getsignal(number)
            if isinstance(handler, _Handler) and not _watching(number):
                signal.signal(number, handler.previous)
        if not _watches:
            _pipe.detach()


def _block() -> None:
    """Block the watched signals during a fork.

    Until the child has its own handlers back, it would lose them, or report them to the parent.
    """
    numbers = {number for watch in tuple(_watches) for number in watch.numbers}
    _forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, vars(_forking).pop("blocked", ()))


def _leave_to_the_parent() -> None:
    for watch in tuple(_watches):
        watch.close()
    _pipe.close()
    _unblock()


_watches: list[Watch] = []
_pipe = _WakeupPipe()
_forking = threading.local()
os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_leave_to_the_parent)
