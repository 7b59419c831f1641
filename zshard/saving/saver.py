"""The owner of a process's saves: one at a time, one snapshot, and no failure unseen."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager

from zshard.engine.progress import check_progress
from zshard.engine.scheduler import check_client
from zshard.errors import UnsupportedValueError
from zshard.formats.native.output import Options
from zshard.saving.capture import capture
from zshard.saving.protocol import Save
from zshard.saving.ranks import next_coordinator
from zshard.saving.request import SaveRequest
from zshard.saving.snapshot import Snapshot
from zshard.spec.builder import encode_attrs
from zshard.storage.locate import locate
from zshard.tree.selection import Selection

_log = logging.getLogger("zshard")


class SaveFuture(Future[None]):
    """A background save, which remembers whether anyone has looked at its outcome."""

    def __init__(self, where: str) -> None:
        super().__init__()
        self.where = where
        self.pid = os.getpid()  # a forked child inherits this future, but not its thread
        self.seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class Saver:
    """Runs every save of this process. Each waits for the last, whose snapshot it may reuse."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._latest: SaveFuture | None = None
        self._snapshot = Snapshot()
        atexit.register(self._raise_unseen_failure)  # Python prints what it raises

    def save(self, request: SaveRequest) -> None:
        with self._turn():
            self._prepare(request, snapshot=False).run()

    def save_async(self, request: SaveRequest) -> Future[None]:
        with self._turn():
            save = self._prepare(request, snapshot=True)
            future = SaveFuture(save.target.where())
            future.set_running_or_notify_cancel()
            # Not a daemon, so Python waits for it before it exits.
            threading.Thread(
                target=_run, args=(save, future), name="zshard-save", daemon=False
            ).start()
            self._latest = future
            return future

    def wait(self) -> None:
        """Wait for the background save. Raise its failure, unless someone has seen it."""
        with self._turn():
            self._raise_unseen_failure()

    def settle(self) -> None:
        """Wait for the background save, and leave any failure for `wait` or the next save."""
        self._refuse_to_wait_for_itself()
        if (future := self._latest) is not None and future.pid == os.getpid():
            Future.exception(future)  # the base class's method does not mark it as seen

    def _raise_unseen_failure(self) -> None:
        self.settle()
        future, self._latest = self._latest, None
        if future is None or future.pid != os.getpid() or future.seen:
            return
        if error := future.exception():
            error.add_note(f"This is the failure of the earlier background save to {future.where}.")
            raise error

    def _prepare(self, request: SaveRequest, *, snapshot: bool) -> Save:
        """Do the part of a save that needs the caller's thread, and tell every rank if it fails."""
        path, given = request.path, request.keywords
        label = str(path) if isinstance(path, str | os.PathLike) else ""
        coordinator = next_coordinator(label, given.group, given.collective, given.timeout)
        try:
            self._raise_unseen_failure()
            request.check()
            check_client(given.client)
            check_progress(given.progress)
            target = locate(path, given.storage_options)
            options = Options(given.overwrite, given.compression, given.layout)
            selection, attrs = Selection(given.select), encode_attrs(given.attrs)
            coordinator.arrive()
            tree = capture(request.state, selection, coordinator)
            if snapshot:
                self._snapshot.take(tree)
        except BaseException as error:
            coordinator.fail(error)
            raise
        return Save(
            coordinator=coordinator,
            target=target,
            tree=tree,
            unmatched=selection.unmatched(),
            options=options,
            attrs=attrs,
            client=given.client,
            progress=given.progress,
            around_progress=self._in_progress_function,
            after_commit=request.after_commit,
        )

    def _turn(self) -> AbstractContextManager[object]:
        """Held from waiting for one save until the next has begun."""
        self._refuse_to_wait_for_itself()
        return self._lock

    @contextmanager
    def _in_progress_function(self) -> Iterator[None]:
        self._thread.in_progress_function = True
        try:
            yield
        finally:
            self._thread.in_progress_function = False

    def _refuse_to_wait_for_itself(self) -> None:
        if getattr(self._thread, "in_progress_function", False):
            raise UnsupportedValueError(
                "a save's progress= function cannot save, or load or wait through a manager, "
                "since those wait for the save that is calling it"
            )


def _run(save: Save, future: SaveFuture) -> None:
    try:
        save.run()
    except BaseException as error:
        _log.error("the background save to %s failed: %s", future.where, error)
        future.set_exception(error)
    else:
        future.set_result(None)


# One for the process, since ranks pair their saves by the order of the calls.
saver = Saver()
