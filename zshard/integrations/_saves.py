"""A framework's saves, and the deletions that must wait until one has committed."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from zshard.errors import ZshardError, warn
from zshard.handlers.process_group import process_place
from zshard.integrations import _paths
from zshard.saving.report import SaveReport
from zshard.saving.request import Keywords, SaveRequest
from zshard.saving.save import save_sharded_async
from zshard.saving.saver import saver
from zshard.storage.locate import locate


class Saves:
    def __init__(self) -> None:
        # Completes once the last save has committed, on the rank that commits. If the save fails,
        # it never does.
        self._commit: Future[None] | None = None

    def __reduce__(self) -> tuple[type[Saves], tuple[()]]:
        """Frameworks pickle their plugins for new processes, where no save is in flight."""
        return Saves, ()

    def save(
        self, path: str, state: object, *, background: bool, hidden: bool = False, **options: object
    ) -> Future[SaveReport] | None:
        """Save as `save_sharded` does, with its options, over any zshard checkpoint at the path.

        With `hidden`, it is written under another name, and then replaces whatever is at the path.
        Returns the future of a background save.
        """
        self.wait()
        self._commit = commit = Future[None]()
        target = _paths.hidden_beside(path) if hidden else path
        given = (save_sharded_async.__kwdefaults__ or {}) | options | {"overwrite": True}
        keywords = Keywords.among(given)
        if hidden and (not keywords.collective or process_place(None)[1] == 0):
            _paths.remove(target)  # what a crash left there may be a link to another checkpoint

        def finish() -> None:
            if hidden:
                _tidy(partial(_paths.remove, _paths.move_into_place(target, path)))
            folder, _ = locate(target, keywords.storage_options).split()
            _tidy(folder.commits.sweep)
            commit.set_result(None)

        request = SaveRequest(target, state, keywords, after_commit=finish)
        if background:
            return saver.save_async(request)
        saver.save(request)
        return None

    def after_commit(self, clean_up: Callable[[], None]) -> None:
        """Run `clean_up` once the last save has committed, which may be now. Never if that fails.

        After a collective save, it runs only on the first rank.
        """
        if self._commit is None:
            _tidy(clean_up)
        else:
            self._commit.add_done_callback(lambda _: _tidy(clean_up))

    def remove(self, path: str) -> None:
        self.after_commit(partial(_paths.remove, path))

    def wait(self) -> None:
        """Wait for the save in flight and what follows its commit, and raise its failure."""
        saver.wait()
        self._commit = None


def _tidy(clean_up: Callable[[], None]) -> None:
    try:
        clean_up()
    except (ZshardError, OSError) as error:
        warn(f"the checkpoint is saved, but cleaning up after it failed: {error}")
