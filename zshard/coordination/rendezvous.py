"""Pairing the ranks' calls to save, so that no checkpoint mixes two of them.

The first save of an epoch is a meeting: every rank stays in its call until all are in theirs.
While saves succeed, later ones pair by their count, and an async save waits for nobody.

What a call finds when it enters its turn decides what it does:

- Nobody, or the same call: it takes its place.
- A different call: it displaces that one, and starts a meeting.
- An error of the same call, or a time-out among sync saves: it raises that too.
- Any other failure, or an epoch that has ended: it goes to the next meeting.

A call that is displaced while it waits raises, unless it `follows` the newcomer's.
"""

from __future__ import annotations

from contextvars import Context, copy_context

from zshard.coordination.calls import Call, Superseded, different_paths
from zshard.coordination.epoch import Turn, current_epoch, end_epoch
from zshard.coordination.key_value_store import KeyValueStore, in_contact
from zshard.coordination.store_coordinator import StoreCoordinator
from zshard.errors import MismatchError
from zshard.storage import cancellation

# How long a call that has superseded another waits for that one's ranks to come over.
GRACE_SECONDS = 10.0
# How long a rank that has already failed waits for the others, only to tell them.
_TELLING_SECONDS = 60.0


class Rendezvous:
    """One rank's place in the saves of one group. Its calls must not overlap."""

    def __init__(self, members: list[int], rank: int) -> None:
        self._members, self._rank = members, rank
        self._last: StoreCoordinator | None = None
        self._previous_url = ""
        self._waited = False  # in the last call
        self._context = Context()  # of the last call, which shows whether it was interrupted

    def join(
        self,
        store: KeyValueStore,
        call: Call,
        timeout: float,
        *,
        wait: bool,
        error: Exception | None = None,
    ) -> StoreCoordinator:
        """Join the others in a save. Call it while the caller is still inside its own call.

        It returns at once if the ranks are in step, unless asked to `wait` for all to arrive.
        With an `error`, it tells the others and raises that.
        """
        last, self._last = self._last, None
        turn = None
        if last is not None and last.succeeded:
            turn, self._previous_url = Turn(last.turn.epoch, last.turn.number + 1), last.call.url
        call = call._replace(
            previous_url=self._previous_url,
            in_lockstep=wait and self._waited,
            after_interrupt=self._context.run(cancellation.is_requested),
        )
        self._waited, self._context = wait, copy_context()
        if cancellation.is_requested():
            # Joining now could spoil the save that the others make after the same interrupt.
            if last is not None:
                with in_contact():
                    end_epoch(store, last.turn.epoch)
            raise cancellation.Cancelled
        if error is not None:
            timeout, wait = min(timeout, _TELLING_SECONDS), False
        displaced = None
        while True:
            with in_contact():
                turn = turn or Turn(current_epoch(store), 0)
            coordinator = StoreCoordinator(store, self._members, self._rank, timeout, call, turn)
            try:
                self._enter(coordinator, wait, error, displaced)
            except Superseded as superseded:
                coordinator.fail(superseded)
                by = superseded.by
                if by is not None and call.differs_from(by) and not call.follows(by):
                    raise error or superseded from None
                turn = None
                if coordinator.displaced:
                    displaced = coordinator
            except BaseException as failure:
                coordinator.fail(error or failure)
                if error is None or error is failure:
                    raise
                raise error from None
            else:
                self._last = coordinator
                return coordinator

    def _enter(
        self,
        coordinator: StoreCoordinator,
        wait: bool,
        error: Exception | None,
        displaced: StoreCoordinator | None,
    ) -> None:
        is_meeting = coordinator.turn.number == 0
        coordinator.enter()
        # What was displaced may be only the trace of a rank that has since been restarted.
        if displaced and not coordinator.have_arrived(GRACE_SECONDS) and displaced.anyone_left():
            assert displaced.displaced is not None
            raise MismatchError(different_paths(coordinator.call, displaced.displaced))
        if is_meeting or wait:
            coordinator.wait_for_arrivals()
        if error is not None:
            raise error
        if is_meeting:
            coordinator.confirm()
