"""Agreeing on a step to save, among ranks that may be many steps apart.

Each rank has a thread that polls one counter in the store. A rank with a reason to save adds to the
counter, and the threads then meet as the ranks of a save do. Each thread reports how many steps its
rank has asked about, and that rank's next question waits for the result. The due step is the one
after the furthest, so no rank can have passed it.
"""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple, Protocol

from zshard.coordination.calls import Abandoned, Call
from zshard.coordination.key_value_store import KeyValueStore, StoreLost, in_contact
from zshard.coordination.rendezvous import Rendezvous
from zshard.coordination.store_coordinator import StoreCoordinator
from zshard.errors import MismatchError
from zshard.storage import cancellation
from zshard.storage.cancellation import Cancellation

TIMEOUT_SECONDS = 600.0
_LOOKS_A_SECOND = 4_000  # by all ranks together: a twentieth of what a TCPStore serves
_NAP_SECONDS = 0.05
_EXIT_SECONDS = 10.0
_CALL = Call("due", is_vote=True)
_REQUESTS = "requests"  # the counter's key


class Reason(IntEnum):
    """Why a step is due. Of several, the highest counts."""

    NONE = 0
    TIME = 1
    SIGNAL = 2


class Reasons(Protocol):
    def peek(self) -> Reason:
        """This rank's reason to save, or NONE if `take` has already returned it."""

    def take(self) -> Reason: ...


class _Place(NamedTuple):
    """How far a rank has come. Its questions are counted, since steps may jump or go back."""

    asked: int = 0
    step: int = -1  # the last step that it asked about


class _Vote(NamedTuple):
    place: _Place
    reason: int


class _Result(NamedTuple):
    furthest: _Place
    reason: int
    requests: int  # the counter's value; this vote answers all requests up to it


def _requests_in(store: KeyValueStore) -> int:
    """The counter's value. Adding 0 would also read it, but would grow a FileStore's file."""
    return int(store.compare_set(_REQUESTS, "", "0"))


class Voter:
    """One rank's side of the votes. Its thread runs until `stop`, or until the group ends."""

    def __init__(
        self,
        connect: Callable[[], KeyValueStore],
        is_current: Callable[[], bool],
        members: list[int],
        rank: int,
        reasons: Reasons,
    ) -> None:
        self._connect, self._is_current, self._reasons = connect, is_current, reasons
        self._rendezvous = Rendezvous(members, rank)
        self._look_seconds = len(members) / _LOOKS_A_SECOND
        # The lock makes a vote start either before a change of place, or after it.
        self._lock = threading.RLock()
        self._place = self._previous = _Place()
        self._is_voting = False
        self._taken = Reason.NONE  # a reason that was taken, and that no vote has answered yet
        self._settled = 0  # a restarted job finds old requests, and holds one needless vote
        self._patience: float | None = None
        self._results: dict[int, _Result] = {}  # by how many steps come before the due one
        self._error: Exception | None = None
        self._stopping = Cancellation(nested=False)
        self._thread = threading.Thread(
            target=self._stopping.context().run, args=(self._serve,), name="zshard-due", daemon=True
        )
        atexit.register(self._finish)
        self._thread.start()

    def ask(self, step: int) -> Reason:
        """Why this step is due. It waits only while there is a vote, or a signal calls for one."""
        while self._is_voting or self._expects_a_vote():
            time.sleep(0.0005)
        with self._lock:
            if step != self._place.step:
                self._previous, self._place = self._place, _Place(self._place.asked + 1, step)
        while self._is_voting:  # a vote began just now, and may have used the previous place
            time.sleep(0.0005)
        if self._error is not None:
            raise self._error
        self._results.pop(self._previous.asked - 1, None)
        if (result := self._results.get(self._previous.asked)) is None:
            return Reason.NONE
        if result.furthest != self._previous:
            raise MismatchError(
                f"this rank asked whether step {self._previous.step} is due where another asked "
                f"about step {result.furthest.step}; every rank must ask about the same steps"
            )
        return Reason(result.reason)

    def stop(self) -> None:
        self._stopping.requested = True

    def _finish(self) -> None:
        """A thread that is inside torch when Python exits can abort the process."""
        self.stop()
        self._thread.join(_EXIT_SECONDS)

    def _has_a_signal(self) -> bool:
        return Reason.SIGNAL in (self._reasons.peek(), self._taken)

    def _expects_a_vote(self) -> bool:
        """Whether to wait briefly for the vote on a signal, which can make the save a step earlier.

        The ranks' answers agree whether or not this rank waits.
        """
        if self._error is not None or not self._has_a_signal():
            return False
        patience = self._patience = self._patience or time.monotonic() + 1 + 2 * self._look_seconds
        return time.monotonic() < patience

    def _serve(self) -> None:
        try:
            with suppress(cancellation.Cancelled):
                try:
                    self._attend(self._connect())
                except StoreLost:
                    self._outlast_the_store()
                    raise
        except Exception as error:
            self._error = error
        finally:
            self._is_voting = False
            atexit.unregister(self._finish)

    def _outlast_the_store(self) -> None:
        """Put off reporting a lost store until the time-out, or until a signal arrives.

        The rank that hosts the store may simply have finished training first, and then no more
        steps will be due. If it has died, no rank can save anyway.
        """
        self._is_voting = False
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline and not self._has_a_signal():
            self._nap()

    def _nap(self) -> None:
        if not (cancellation.pause(_NAP_SECONDS) and self._is_current()):
            raise cancellation.Cancelled

    def _attend(self, store: KeyValueStore) -> None:
        looked = float("-inf")
        while True:
            has_reason = bool(self._reasons.peek() or self._taken)
            if has_reason or time.monotonic() - looked >= self._look_seconds:
                looked = time.monotonic()
                with in_contact():
                    requests = store.add(_REQUESTS, 1) if has_reason else _requests_in(store)
                if requests != self._settled:
                    with suppress(Abandoned):  # a rank has left without voting
                        self._meet(store)
                    self._is_voting = False
            self._nap()

    def _meet(self, store: KeyValueStore) -> None:
        # Training goes on until all are here, so an absent rank holds up nobody.
        coordinator = self._rendezvous.join(store, _CALL, TIMEOUT_SECONDS, wait=True)
        try:
            if not self._is_current():
                raise cancellation.Cancelled
            # A vote cannot be cancelled half way, or only some ranks might learn the result.
            Cancellation(nested=False).context().run(self._vote, coordinator, store)
        except BaseException as error:
            coordinator.fail(error)
            raise
        coordinator.part()

    def _vote(self, coordinator: StoreCoordinator, store: KeyValueStore) -> None:
        with self._lock:
            self._is_voting, place = True, self._place
        self._taken = max(self._taken, self._reasons.take())
        result = None
        if votes := coordinator.gather(_Vote(place, self._taken)):
            with in_contact():  # every rank is in this vote, so none is adding to the counter
                requests = _requests_in(store)
            result = _Result(max(v.place for v in votes), max(v.reason for v in votes), requests)
        result = coordinator.broadcast(_Result, result)
        earlier = self._results.get(result.furthest.asked, result)
        self._results[result.furthest.asked] = max(earlier, result, key=lambda each: each.reason)
        self._settled, self._taken, self._patience = result.requests, Reason.NONE, None
        self._is_voting = False
