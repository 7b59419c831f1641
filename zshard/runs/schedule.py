"""Which steps are due to be saved."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from numbers import Real

from zshard.coordination.voter import Reason, Voter
from zshard.errors import UnsupportedValueError
from zshard.geometry.sharding import is_count
from zshard.handlers.process_group import World, connection_to, current_world, process_place
from zshard.runs.signals import Watch, catchable


class _Triggers:
    """One process's clock and signals. A voter's thread reads them too."""

    def __init__(self, seconds: float, signals: frozenset[int]) -> None:
        self._seconds = seconds
        self.watch = Watch(signals) if signals else None
        self.keeps_time = True
        self._signals_taken = 0
        self.restart_the_clock()

    def restart_the_clock(self) -> None:
        self._deadline, self._is_time_taken = time.monotonic() + self._seconds, False

    def peek(self) -> Reason:
        return self._reason(self._signals())

    def take(self) -> Reason:
        reason = self._reason(signals := self._signals())
        self._signals_taken = signals
        if reason:
            self._is_time_taken = True  # a step is going to be due, which restarts the clock
        return reason

    def put_back(self, *, signals: bool) -> None:
        self._is_time_taken = False
        if signals:
            self._signals_taken = 0

    def _signals(self) -> int:
        return self.watch.count() if self.watch else 0

    def _reason(self, signals: int) -> Reason:
        if signals > self._signals_taken:
            return Reason.SIGNAL
        is_time = self.keeps_time and not self._is_time_taken and time.monotonic() >= self._deadline
        return Reason.TIME if is_time else Reason.NONE


class _Alarm:
    """The steps that time or a signal makes due, in one process, alone or as a rank."""

    def __init__(self, seconds: float, signals: frozenset[int]) -> None:
        self.process = os.getpid()
        self.triggers = _Triggers(seconds, signals)
        if self.triggers.watch:
            # The watch stays open at exit, so that a repeated signal cannot kill the last save.
            weakref.finalize(self, self.triggers.watch.close).atexit = False
        self._world: World | None = None
        self._voter: Voter | None = None
        self._has_rung_for_a_signal = False

    def ask(self, step: int) -> Reason:
        if (world := current_world()) is not self._world:
            self._enter(world)
        reason = self._voter.ask(step) if self._voter else self.triggers.take()
        self._has_rung_for_a_signal |= reason is Reason.SIGNAL
        return reason

    def _enter(self, world: World | None) -> None:
        if self._voter:
            self._voter.stop()
        self._world, self._voter = world, None
        members, rank = process_place(None)
        self.triggers.keeps_time = rank == 0
        # The last process group may have ended before the step that it had agreed on.
        self.triggers.put_back(signals=not self._has_rung_for_a_signal)
        if world is not None and len(members) > 1:
            # The ranks' managers are matched by the order of their first calls to `due`, and not by
            # path, since ranks may know one folder by different paths.
            connect = partial(connection_to, tuple(members), f"zshard-due/{next(world.serials)}")
            self._voter = Voter(connect, world.is_current, members, rank, self.triggers)
            weakref.finalize(self, self._voter.stop)


class Schedule:
    def __init__(
        self,
        url: str,
        every: int | None,
        every_seconds: float | timedelta | None,
        signals: Iterable[int] | int,
    ) -> None:
        if every is not None and not is_count(every, 1):
            raise UnsupportedValueError(f"every= takes a whole number from 1, not {every!r}")
        self._url, self._every = url, None if every is None else int(every)
        self._seconds, self._signals = _seconds(every_seconds), catchable(signals)
        self._has_alarm = every_seconds is not None or bool(self._signals)
        self._alarm = _Alarm(self._seconds, self._signals) if self._has_alarm else None
        self._last: tuple[int, bool] | None = None  # a step, and its answer
        self.preempted = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_alarm": None}

    def due(self, step: int) -> bool:
        step = checked_step(step)
        is_multiple = self._every is not None and step > 0 and step % self._every == 0
        if not self._has_alarm:
            if self._every is None:
                raise UnsupportedValueError(
                    f"no step of {self._url!r} can be due; "
                    "give the manager every=, every_seconds= or signals="
                )
            return is_multiple
        if self._alarm is None or self._alarm.process != os.getpid():  # pickled, or forked
            self._alarm, self._last = _Alarm(self._seconds, self._signals), None
        if self._last is None or self._last[0] != step:
            reason = self._alarm.ask(step)
            self.preempted |= reason is Reason.SIGNAL
            self._last = step, is_multiple or bool(reason)
            if self._last[1]:
                self._alarm.triggers.restart_the_clock()
        return self._last[1]

    def saving(self, step: object) -> None:
        """Restart the clock, since the manager was asked to save. `step` may still be invalid."""
        if self._alarm is not None and is_count(step):
            self._alarm.triggers.restart_the_clock()


def checked_step(step: int) -> int:
    if not is_count(step):
        raise UnsupportedValueError(f"a step is a whole number from 0, not {step!r}")
    return int(step)


def _seconds(given: object) -> float:
    if given is None:
        return math.inf
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
        raise UnsupportedValueError(
            f"every_seconds= takes a positive number of seconds, not {given!r}"
        )
    return float(seconds)
