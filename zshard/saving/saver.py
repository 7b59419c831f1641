"""The owner of a process's saves: one at a time, one snapshot, and no failure unseen.

The caller's thread only captures the state, puts the save in a queue and waits. All else happens
on a working thread, where no signal handler runs. So an interrupt finds nothing to clean up, and
a handler's own save just takes its place in the queue.
"""

from __future__ import annotations

import atexit
import logging
import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial

from zshard.coordination.calls import Abandoned
from zshard.coordination.coordinator import Coordinator
from zshard.coordination.rendezvous import Rendezvous
from zshard.errors import UnsupportedValueError
from zshard.saving.handoff import start_thread
from zshard.saving.pending import PendingSave
from zshard.saving.protocol import Save
from zshard.saving.ranks import Participants
from zshard.saving.report import SaveReport
from zshard.saving.request import SaveRequest
from zshard.saving.scrubbing import Scrubbing
from zshard.saving.snapshot import Snapshot
from zshard.storage import cancellation

_log = logging.getLogger("zshard")
_inside_a_save = ContextVar("zshard_inside_a_save", default=False)
# How long to wait for a future's callbacks. One of them may take the failure, so that it need not
# be raised again. The wait is short, since a callback may be slow, or may itself save.
_CALLBACK_SECONDS = 1.0


class Saver:
    def __init__(self) -> None:
        self._snapshot = Snapshot()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a child has none of our threads
        atexit.register(self.wait)  # so that Python prints an unseen failure at exit

    def _reset(self) -> None:
        self._queue: deque[PendingSave] = deque()  # the first is running, or is about to
        self._working = threading.Lock()  # its holder also owns the snapshot
        self._rendezvous: dict[tuple[tuple[int, ...], int], Rendezvous] = {}
        self._scrubbing = Scrubbing()
        self._last_in_background: PendingSave | None = None

    def save(self, request: SaveRequest) -> SaveReport:
        # The report is logged on this thread. In a signal handler this thread may hold logging's
        # lock, and the working thread would wait for it for ever.
        return _logged_report(self._call(request, background=False))

    def save_async(self, request: SaveRequest) -> Future[SaveReport]:
        future = self._call(request, background=True).future
        if not threading.main_thread().is_alive():  # Python is exiting, and may not wait again
            self.settle()
        return future

    def wait(self) -> None:
        """Wait for the background save. Raise its failure, unless someone has seen it."""
        self.settle()
        if (last := self._last_in_background) and (error := _unseen_failure(last)):
            last.future.seen = True
            raise error

    def settle(self) -> None:
        """Wait for the background save, and leave any failure for `wait` or the next save."""
        _refuse_to_wait_for_itself()
        if waiting := list(self._queue):
            self._wake(None)
            for save in waiting:
                save.has_ended.wait()
        if last := self._last_in_background:
            last.has_published.wait(_CALLBACK_SECONDS)

    def _call(self, request: SaveRequest, background: bool) -> PendingSave:
        _refuse_to_wait_for_itself()
        given = request.keywords
        ranks = Participants.of(given.group, given.collective, given.timeout)
        save = PendingSave(ranks, background)
        try:
            save.prepare(request, partial(self._wait_for_ranks, save))
            self._submit(save)
            save.may_return.wait()
        except BaseException:
            # The assignment comes first, since a second interrupt cannot stop it half way.
            save.cancellation.requested = True
            self._submit(save)  # so that the other ranks hear of it
            if save.has_started:  # a save that starts later sees the cancellation and stops
                save.has_ended.wait()
            raise
        save.raise_if_failed()
        return save

    def _wait_for_ranks(self, save: PendingSave) -> None:
        """Join the other ranks early, so that collectives in the capture cannot hang."""
        self._submit(save)
        save.has_joined.wait()
        save.raise_if_failed()

    def _submit(self, save: PendingSave) -> None:
        """Submitting a save twice does no harm, since the second time it is skipped."""
        if not save.has_started:
            self._queue.append(save)
            self._wake(save)

    def _wake(self, own: PendingSave | None) -> None:
        for other in list(self._queue):
            # If this thread is still capturing another save, a signal handler has interrupted that
            # one. It cannot go on until the handler returns, so it is cancelled.
            if other is not own and other.thread == threading.get_ident():
                other.cancellation.requested |= not other.is_prepared.is_set
        try:
            start_thread(self._work, "zshard-save")
        except RuntimeError:  # Python 3.12.0 to 3.12.2 start no threads while exiting
            if own is not None and not own.is_prepared.is_set:
                raise
            self._work()

    def _work(self) -> None:
        """Run saves until the queue is empty. Each starts a thread, but any thread may run it."""
        while True:
            with self._working:
                if not self._queue:
                    return
                save = self._queue[0]
                if is_new := not save.has_started:
                    save.has_started = True
                    save.context.run(self._run_to_the_end, save)
                self._queue.popleft()
            if is_new and save.in_background:
                _publish(save)

    def _run_to_the_end(self, save: PendingSave) -> None:
        _inside_a_save.set(True)
        save.caller.receive_warnings()
        try:
            self._run(save)
        except cancellation.Cancelled:
            save.error = Abandoned(f"the save to {save.call.url!r} was interrupted")
            save.future.seen = True  # the caller already has the interrupt as its exception
        except BaseException as error:
            save.error = error
        save.captured = None
        for latch in (save.has_joined, save.may_return, save.has_ended):
            latch.set()

    def _run(self, save: PendingSave) -> None:
        coordinator = self._join(save, self._take_failure() or save.refusal)
        try:
            save.has_joined.set()
            while not save.is_prepared.wait(0.05):
                cancellation.check()
            if save.captured is None:
                raise save.refusal or cancellation.Cancelled
            if save.background:
                self._snapshot.take(save.captured.tree)
                save.in_background, self._last_in_background = True, save
                save.may_return.set()
        except BaseException as error:
            coordinator.fail(error)
            raise
        released = time.perf_counter() - save.called
        written, reused = Save(coordinator, save.captured, self._scrubbing).run()
        seconds = time.perf_counter() - save.called
        save.report = SaveReport(written, reused, seconds, released if save.background else seconds)

    def _take_failure(self) -> Exception | None:
        """The last background save's failure, if the next save should raise it."""
        if (last := self._last_in_background) is None or cancellation.is_requested():
            return None
        last.has_published.wait(_CALLBACK_SECONDS)
        error, self._last_in_background = _unseen_failure(last), None
        # A save that gave way to a later one must not also stop that one. It has been logged.
        return error if isinstance(error, Exception) and not isinstance(error, Abandoned) else None

    def _join(self, save: PendingSave, error: Exception | None) -> Coordinator:
        members, rank, timeout = save.ranks
        if len(members) == 1:
            cancellation.check()
            if error is not None:
                raise error
            return Coordinator(list(members))
        if (members, rank) not in self._rendezvous:
            self._rendezvous[members, rank] = Rendezvous(list(members), rank)
        wait = not (save.background and save.is_prepared.is_set)
        return self._rendezvous[members, rank].join(
            save.ranks.key_value_store(), save.call, timeout, wait=wait, error=error
        )


def _unseen_failure(save: PendingSave) -> BaseException | None:
    if save.error is None or save.future.seen:
        return None
    save.error.add_note(f"This is the failure of the earlier background save to {save.call.url!r}.")
    return save.error


def _logged_report(save: PendingSave) -> SaveReport:
    assert save.report is not None
    if save.ranks.rank == 0:
        _log.info("saved %r: %s", save.call.url, save.report)
    return save.report


def _publish(save: PendingSave) -> None:
    try:
        if save.error is None:
            save.future.set_result(_logged_report(save))
        else:
            _log.error("the background save to %r failed: %s", save.call.url, save.error)
            save.future.set_exception(save.error)
    finally:
        save.has_published.set()


def _refuse_to_wait_for_itself() -> None:
    if _inside_a_save.get():
        raise UnsupportedValueError(
            "a save's progress= function cannot save, or load or wait through a manager, "
            "since those wait for the save that is calling it"
        )


# One for the process, since ranks pair their saves by the order of the calls.
saver = Saver()
