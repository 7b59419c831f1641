"""Commit on a file system: write in a hidden folder beside the path, then rename it in."""

from __future__ import annotations

import errno
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress

from zshard.errors import CheckpointExistsError
from zshard.storage import posix, waiting
from zshard.storage.commit.in_place import InPlace, LeasedCommit, delete_in_place
from zshard.storage.commit.keeping import is_kept, keep
from zshard.storage.commit.ownership import (
    already_exists,
    busy,
    cannot_overwrite,
    foreign_files,
    has_bookkeeping,
    holds_unfinished,
    inventory_for,
    owner_of,
    read_inventory,
    refuse_foreign_files,
)
from zshard.storage.commit.protocol import Commit, Kind, Owns, Ticket
from zshard.storage.commit.workspace import (
    Workspace,
    backup_of,
    has_workspace,
    original_name,
    staging_folder,
    sweep,
    sweep_abandoned,
    workspace_beside,
)
from zshard.storage.failures import failing_as
from zshard.storage.store import Store

# How long to look for an attempt that began at a path with another spelling. That may be another
# mount point of the same storage, but is more often a mistake.
_OTHER_PATH_SECONDS = 0.5


class ByRename:
    """The `CommitProtocol` of a file system. A folder that cannot move is written in place."""

    def __init__(self, target: Store, store_at: Callable[[str], Store]) -> None:
        self._target, self._store_at = target, store_at

    def begin(self, kind: Kind, overwrite: bool, draft: bytes, job: str = "") -> Commit[Store]:
        posix.forget_misses(self._target.url)
        _recover(self._target, kind, job)
        attempt = self._begin(kind, overwrite, draft, job)
        if job:
            try:
                self._sweep_for_job()
            except BaseException:
                attempt.suspend()
                raise
        return attempt

    def _sweep_for_job(self) -> None:
        """The new attempt has taken what it can use of earlier ones."""
        parent = os.path.dirname(self._target.url)
        with failing_as("clean up beside", self._target.url), suppress(PermissionError):
            sweep(parent, self._target.url)
            sweep_abandoned(parent)

    def recover(self, kind: Kind) -> None:
        _recover(self._target, kind)

    def _begin(self, kind: Kind, overwrite: bool, draft: bytes, job: str) -> Commit[Store]:
        target = self._target
        if os.path.isfile(target.url):
            raise CheckpointExistsError(f"{target.where()} is a file; choose a path for a folder")
        renamable = not os.path.exists(target.url) or _can_rename(target.url)
        owns = owner_of(target, kind)
        if owns is not None:
            if not renamable:
                raise cannot_overwrite(target)
            if not overwrite:
                raise already_exists(target)
            if not kind.keeps_foreign_files:
                refuse_foreign_files(target, kind, owns)
        if owns is not None or not os.path.exists(target.url):
            if staged := self._stage(kind, overwrite, job):
                return staged
            if owns is not None:
                raise cannot_overwrite(target)
        with failing_as("save to", target.url):
            posix.make_folders(target.url)
        return LeasedCommit(target, kind, draft, job)

    def _stage(self, kind: Kind, overwrite: bool, job: str) -> StagedCommit | None:
        """None where the file system cannot rename folders, as on many FUSE mounts."""
        parent = os.path.dirname(self._target.url)
        with failing_as("save to", self._target.url):
            posix.make_folders(parent)
            with posix.folder_lock(parent):
                workspace = Workspace(self._target.url)
            try:
                if workspace.can_rename:
                    if job:
                        workspace.resume(job)
                    return StagedCommit(self._target, self._store_at, workspace, kind, overwrite)
            except BaseException:
                workspace.leave()
                raise
        workspace.remove()
        return None

    def join(self, ticket: Ticket, *, same_path: bool = False) -> Store | None:
        seconds = posix.CACHED_MISS_SECONDS if same_path else _OTHER_PATH_SECONDS
        deadline, interval = time.monotonic() + seconds, 0.01
        while (store := self._find(ticket)) is None and (left := deadline - time.monotonic()) > 0:
            waiting.wait(min(interval, left))
            interval = min(2 * interval, 1.0)
        return store

    def _find(self, ticket: Ticket) -> Store | None:
        if ticket.lease_generation is not None:
            posix.forget_misses(self._target.url)
            return InPlace(self._target).join(ticket)
        posix.forget_misses(folder := staging_folder(self._target.url, ticket.token))
        return self._store_at(folder) if os.path.isdir(folder) else None

    def places_to_read(self) -> list[Store]:
        posix.forget_misses(self._target.url)  # another machine may have just committed here
        # The path comes again last, since the backup is deleted once the new output is there.
        return [self._target, self._store_at(backup_of(self._target.url)), self._target]

    def delete(self, kind: Kind) -> list[str] | None:
        target = self._target
        posix.forget_misses(target.url)
        was_begun = has_workspace(target.url)
        _recover(target, kind)
        inventory = inventory_for(target, kind)
        if inventory is None and not holds_unfinished(target, kind):
            if has_workspace(target.url):
                raise busy(target)
            is_vacant = not os.path.isfile(target.url) and target.entries() == ([], [])
            return [] if was_begun and is_vacant else None
        owns = None if inventory is None else read_inventory(kind, inventory, target.where())
        # With no root, only the lease can show whether a writer in place is still alive.
        is_settled = target.has(kind.root) or not has_bookkeeping(target)
        if not (owns and is_settled and self._discard(kind, owns)):
            delete_in_place(target, kind)
            self.remove_if_empty()
        return list(foreign_files(target, kind, None))

    def _discard(self, kind: Kind, owns: Owns) -> bool:
        """Delete the folder, which leaves its path at once. False if it has to stay there."""
        path = self._target.url
        if not _can_rename(path) or any(foreign_files(self._target, kind, owns)):
            return False
        with failing_as("delete", path), workspace_beside(path) as workspace:
            if not workspace.can_rename:
                return False
            try:
                doomed = workspace.take(path)
            except OSError as error:
                if error.errno in posix.CANNOT_RENAME:
                    return False
                raise
            _rescue_latecomers(self._store_at(doomed), self._target, kind, owns)
            posix.sync_folder(os.path.dirname(path))
        return True

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self._target.url)

    def child_names(self) -> set[str]:
        posix.forget_misses(self._target.url)
        folders, _ = self._target.entries()
        return set(map(original_name, folders))

    def sweep(self) -> None:
        with failing_as("clean up", self._target.url):
            sweep(self._target.url)


def _recover(target: Store, kind: Kind, job: str = "") -> None:
    """Undo what crashed saves to this path left behind, except what this job can resume."""
    path, parent = target.url, os.path.dirname(target.url)
    if not os.path.isdir(parent):
        return
    with failing_as("clean up beside", path):
        if os.path.isdir(backup_of(path)):
            with workspace_beside(path) as workspace, posix.folder_lock(parent):
                _settle_backup(target, kind, workspace)
        with suppress(PermissionError):
            sweep(parent, path, spare=job)


def _settle_backup(target: Store, kind: Kind, workspace: Workspace) -> None:
    """Delete the backup if a new output has taken its place, and otherwise put it back."""
    path, old = target.url, backup_of(target.url)
    if not os.path.isdir(old):
        return
    if owner_of(target, kind) is not None:
        workspace.take(old)
    elif not os.path.isdir(path) or not os.listdir(path):
        os.rename(old, path)
    else:
        raise CheckpointExistsError(
            f"a crashed overwrite left the checkpoint at {old!r}, and {path!r} now holds files "
            "that zshard did not write; move those away, and it will be put back"
        )
    posix.sync_folder(os.path.dirname(path))


def _rescue_latecomers(doomed: Store, target: Store, kind: Kind, owns: Owns) -> None:
    """Put back files that others wrote between our look at a folder and our moving it."""
    foreign = foreign_files(doomed, kind, owns)
    _move_files(doomed, target, [key for key in foreign if not is_kept(doomed, target, key)])


def _move_files(source: Store, target: Store, keys: list[str]) -> None:
    for key in keys:
        posix.make_folders(os.path.dirname(f"{target.url}/{key}"))
        os.rename(f"{source.url}/{key}", f"{target.url}/{key}")


def _can_rename(path: str) -> bool:
    return not os.path.ismount(path) and os.access(os.path.dirname(path), os.W_OK | os.R_OK)


class StagedCommit:
    def __init__(
        self,
        target: Store,
        store_at: Callable[[str], Store],
        workspace: Workspace,
        kind: Kind,
        overwrite: bool,
    ) -> None:
        self._target, self._store_at = target, store_at
        self._kind, self._overwrite = kind, overwrite
        self._workspace = workspace
        self.ticket = Ticket(self._workspace.token)
        self.store = store_at(staging_folder(target.url, self.ticket.token))
        with suppress(FileExistsError):  # an earlier attempt's
            os.mkdir(self.store.url)

    def commit(self, root: bytes) -> None:
        self.store.put(self._kind.root, root)
        path = self._target.url
        with failing_as("commit", path), posix.folder_lock(os.path.dirname(path)):
            _settle_backup(self._target, self._kind, self._workspace)
            try:
                renamed = posix.try_rename(self.store.url, path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                self._replace(path)
                renamed = True
            posix.sync_folder(os.path.dirname(path))
            _settle_backup(self._target, self._kind, self._workspace)
        if not renamed:
            self._move_each_file(root)
        self._workspace.remove()

    def _move_each_file(self, root: bytes) -> None:
        """Commit in place after all, on a mount that renames only folders of a few files."""
        target = self._target
        with failing_as("commit", target.url):
            posix.make_folders(target.url)
            in_place = InPlace(target).begin(self._kind, self._overwrite, root, self._workspace.job)
            try:
                keys = [key for key in self.store.files() if key != self._kind.root]
                _move_files(self.store, target, keys)
                for folder in {os.path.dirname(key) for key in keys}:
                    posix.sync_folder(f"{target.url}/{folder}")
                in_place.commit(root)
            except BaseException:
                in_place.abort()
                raise

    def _replace(self, path: str) -> None:
        # Look again: the folder may have changed while we wrote.
        owns = owner_of(self._target, self._kind) if self._overwrite else None
        if owns is None:
            raise already_exists(self._target) from None
        self._workspace.forget_job()  # other files than the job's are about to come into it
        if self._kind.keeps_foreign_files:
            keep(self._target, self.store, list(foreign_files(self._target, self._kind, owns)))
        else:
            refuse_foreign_files(self._target, self._kind, owns)
        with suppress(OSError):
            shutil.copymode(path, self.store.url)
        old = self.store.url
        if not posix.exchange(self.store.url, path):
            if not posix.try_rename(path, old := backup_of(path)):
                raise cannot_overwrite(self._target) from None
            try:
                if not posix.try_rename(self.store.url, path):
                    raise cannot_overwrite(self._target) from None
            except OSError:
                os.rename(old, path)
                raise
        _rescue_latecomers(self._store_at(old), self._target, self._kind, owns)

    def suspend(self, *, writers_stopped: bool = True) -> None:
        self._workspace.leave()

    def abort(self, *, writers_stopped: bool = True) -> None:
        self._workspace.remove()
