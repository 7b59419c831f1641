"""Saving in the background: one save at a time, and no failure unseen."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager

from zshard.errors import UnsupportedValueError
from zshard.saving.snapshot import Snapshots

_log = logging.getLogger("zshard")


class SaveFuture(Future[None]):
    """Remembers whether anyone has looked at its outcome."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class _Background:
    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._reporting = threading.local()
        self._latest: tuple[SaveFuture, int, str] | None = None
        self.snapshots = Snapshots()

    def turn(self) -> AbstractContextManager[object]:
        """To hold from waiting for one save until the next has begun."""
        self._refuse_to_wait_for_itself()
        return self._turn

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """While a save calls the user's `progress=`."""
        self._reporting.now = True
        try:
            yield
        finally:
            self._reporting.now = False

    def _refuse_to_wait_for_itself(self) -> None:
        if getattr(self._reporting, "now", False):
            raise UnsupportedValueError(
                "a save's progress= function cannot save, or load or wait through a manager, "
                "since those wait for the save that is calling it"
            )

    def settle(self) -> None:
        """Wait for the save in flight, whatever its outcome."""
        self._refuse_to_wait_for_itself()
        if self._latest is not None and self._latest[1] == os.getpid():
            Future.exception(self._latest[0])

    def wait(self) -> None:
        """Wait for the save in flight. Raise its failure, unless someone has seen it."""
        self.settle()
        if self._latest is not None:
            (future, process, where), self._latest = self._latest, None
            if process == os.getpid() and not future.seen and (error := future.exception()):
                error.add_note(f"This is the failure of the earlier background save to {where}.")
                raise error

    def start(self, save: Callable[[], None], where: str) -> Future[None]:
        future = SaveFuture()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                save()
            except BaseException as error:
                _log.error("the background save to %s failed: %s", where, error)
                future.set_exception(error)
            else:
                future.set_result(None)

        # Not a daemon, so Python waits for it before it exits.
        threading.Thread(target=work, name="zshard-save", daemon=False).start()
        self._latest = future, os.getpid(), where
        return future


background = _Background()
atexit.register(background.wait)  # prints a failure that nobody asked for
