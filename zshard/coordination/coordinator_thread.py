"""A coordinator on a thread of its own, for a caller that works between the ranks' agreements.

No signal handler runs on that thread. So an interrupt never stops a rank halfway through a message
or a transfer, where the others would wait for the rest.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple, TypeVar, cast

from zshard.coordination.messages import M
from zshard.coordination.store_coordinator import StoreCoordinator
from zshard.storage import cancellation
from zshard.storage.cancellation import Cancellation

T = TypeVar("T")
Job = Callable[[StoreCoordinator], T]

_NAP_SECONDS = 0.05


class _Ready(NamedTuple):
    pass


def announce(kind: type[M], message: M | None, coordinator: StoreCoordinator) -> M:
    """Rank 0's message, once every rank has come this far. Raise if one has failed."""
    coordinator.gather(_Ready())
    return coordinator.broadcast(kind, message)


def agree(coordinator: StoreCoordinator) -> None:
    announce(_Ready, _Ready(), coordinator)


def commit(coordinator: StoreCoordinator) -> None:
    """Like `agree`, but it cannot be cancelled half way, so all ranks return or none does."""
    cancellation.check()
    Cancellation(nested=False).context().run(agree, coordinator)


class CoordinatorThread:
    """Runs one collective call. `join` gives the coordinator, once all ranks are in their calls."""

    def __init__(self, join: AbstractContextManager[StoreCoordinator], name: str) -> None:
        self._join = join
        self._cancellation = Cancellation()
        self._thread = threading.Thread(
            target=self._cancellation.context().run, args=(self._serve,), name=name, daemon=True
        )
        # Unlike the classes in `threading`, these hold no lock that an interrupt could leave held.
        self._jobs: queue.SimpleQueue[Job[object] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._has_started = False
        self._callers_error: BaseException | None = None
        self._error: BaseException | None = None

    def run(self, work: Callable[[], T]) -> T:
        """Run `work`, which may use `call`, on this thread. It succeeds on all ranks or none."""
        try:
            self._thread.start()
            self.call(lambda _: None)
            result = work()
            self.call(commit)
            self._thread.join()
        except BaseException as error:
            # The assignments come first, since a second interrupt cannot stop one half way.
            self._callers_error = self._callers_error or error
            self._cancellation.requested = True
            self._wait_for_the_end()
            raise
        return result

    def call(self, job: Job[T]) -> T:
        """Run a job on the coordinator's thread. If this raises, the job is no longer running."""
        try:
            self._jobs.put(job)
            result = self._results.get()
        except BaseException as error:
            self._callers_error = error
            self._cancellation.requested = True
            self._wait_for_the_end()
            raise
        if self._error is not None:
            raise self._error
        return cast(T, result)

    def _wait_for_the_end(self) -> None:
        self._jobs.put(None)
        if self._has_started:  # a thread that starts later sees the cancellation and stops
            self._thread.join()

    def _serve(self) -> None:
        self._has_started = True
        try:
            with self._join as coordinator:
                try:
                    while (job := self._next_job(coordinator)) is not commit:
                        self._results.put(job(coordinator))
                    commit(coordinator)
                except BaseException as error:
                    coordinator.fail(self._callers_error or error)
                    raise
                coordinator.part()
        except BaseException as error:
            self._error = error
        self._results.put(None)

    def _next_job(self, coordinator: StoreCoordinator) -> Job[object]:
        while True:
            cancellation.check()
            with suppress(queue.Empty):
                if job := self._jobs.get(timeout=_NAP_SECONDS):
                    return job
            coordinator.heartbeat()  # the caller is still working, so the others must not time out
