"""One call to save, as the caller's thread and the thread that does the work share it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from zshard.browse.checkpoint import Checkpoint, contents_of
from zshard.coordination.calls import Call
from zshard.engine.progress import check_progress
from zshard.engine.scheduler import check_client
from zshard.errors import Caller
from zshard.formats.given_files import FileReader
from zshard.formats.native.output import Options
from zshard.saving.capture import capture
from zshard.saving.handoff import Latch
from zshard.saving.protocol import Captured
from zshard.saving.ranks import Participants
from zshard.saving.report import SaveReport
from zshard.saving.request import BaseChoice, SaveRequest
from zshard.spec.builder import encode_attrs, encode_metrics
from zshard.storage.cancellation import Cancellation
from zshard.storage.locate import locate, locate_output
from zshard.tree.selection import Selection


class SaveFuture(Future[SaveReport]):
    """A background save, which remembers whether anyone has looked at its outcome."""

    seen = False

    def result(self, timeout: float | None = None) -> SaveReport:
        self.exception(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class PendingSave:
    def __init__(self, ranks: Participants, background: bool) -> None:
        self.ranks, self.background, self.called = ranks, background, time.perf_counter()
        self.thread, self.caller = threading.get_ident(), Caller.here()
        # A background save outlives whatever work its caller is part of.
        self.cancellation = Cancellation(nested=False)
        self.context = self.cancellation.context()
        self.future = SaveFuture()
        self.future.set_running_or_notify_cancel()

        # Written by the caller's thread.
        self.call = Call()
        self.captured: Captured | None = None
        self.refusal: Exception | None = None  # why there is nothing captured
        self.is_prepared = Latch()

        # Written by the working thread.
        self.has_started = False
        self.has_joined = Latch()  # also set if joining fails
        self.may_return = Latch()
        self.has_ended = Latch()
        self.has_published = Latch()  # its future is done, and has called its callbacks
        self.in_background = False  # the caller's call may return before the save ends
        self.error: BaseException | None = None
        self.report: SaveReport | None = None

    def prepare(self, request: SaveRequest, wait_for_ranks: Callable[[], None]) -> None:
        """Check the options and capture the state, on the caller's thread.

        It acquires nothing, so an interrupt leaves nothing to release.
        """
        given = request.keywords
        try:
            request.check()
            target = locate_output(request.path, given.storage_options)
            # Another node may have mounted the same folder under another name.
            name = "" if os.path.ismount(target.url) else target.url.rpartition("/")[2]
            self.call = Call(target.url, name)
            check_client(given.client)
            check_progress(given.progress)
            options = Options(given.overwrite, given.compression, given.layout)
            selection, attrs = Selection(given.select), encode_attrs(given.attrs)
            base, metrics = _base_of(request), encode_metrics(request.metrics)
            files = FileReader([(target, given.storage_options)]).read(given.files)
            tree = capture(request.state, selection, len(self.ranks.members), wait_for_ranks)
            self.captured = Captured(
                target=target,
                tree=tree,
                unmatched=selection.unmatched(),
                options=options,
                attrs=attrs,
                metrics=metrics,
                files=files,
                base=base,
                client=given.client,
                progress=given.progress,
                before_writing=request.before_writing,
                after_commit=request.after_commit,
            )
        except Exception as error:
            self.refusal = error
        self.is_prepared.set()

    def raise_if_failed(self) -> None:
        if self.error is not None and not self.in_background:
            raise self.error


def _base_of(request: SaveRequest) -> BaseChoice | None:
    base, options = request.keywords.base, request.keywords.storage_options
    if base is None:
        return request.default_base
    if isinstance(base, Checkpoint):
        return BaseChoice(contents_of(base, options).store)
    return BaseChoice(locate(base, options))
