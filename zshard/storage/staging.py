"""Commit on a file system: write in a hidden folder beside the path, then rename it in."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from zshard.errors import CheckpointExistsError, warn
from zshard.storage import posix
from zshard.storage.local import LocalStore, failing_as
from zshard.storage.ownership import (
    Kind,
    Owns,
    already_exists,
    foreign_files,
    owner_of,
    refuse_foreign_files,
)
from zshard.storage.store import Store

_WORK = re.compile(r"\.(.*)\.zshard-[0-9a-f]{16}", re.DOTALL)
ASIDE = re.compile(r"\.(.*)\.zshard-old", re.DOTALL)
_STALE_WITHOUT_LOCKS = 24 * 3600


def _stem(path: str) -> str:
    name = os.path.basename(path)
    encoded = os.fsencode(name)
    return name if len(encoded) <= 200 else hashlib.sha256(encoded).hexdigest()


def _beside(path: str, suffix: str) -> str:
    return os.path.join(os.path.dirname(path), f".{_stem(path)}.zshard-{suffix}")


def aside(path: str) -> str:
    """Where the old checkpoint waits during an overwrite, if paths cannot be exchanged."""
    return _beside(path, "old")


def staging_folder(path: str, ticket: str) -> str:
    return os.path.join(_beside(path, ticket), "new")


class Workspace:
    """A hidden folder that holds only zshard's files, locked for as long as its owner lives."""

    def __init__(self, path: str) -> None:
        self.ticket = secrets.token_hex(8)
        self.folder = _beside(path, self.ticket)
        os.mkdir(self.folder)
        self._lock: int | None = os.open(f"{self.folder}/lock", os.O_RDWR | os.O_CREAT, 0o666)
        posix.try_lock(self._lock)

    def take(self, path: str) -> str:
        """Move a folder in here, to be deleted."""
        os.rename(path, taken := f"{self.folder}/{secrets.token_hex(4)}")
        return taken

    def remove(self) -> None:
        if self._lock is not None:
            posix.unlock_and_close(self._lock)  # NFS cannot delete an open file
            self._lock = None
            _remove(self.folder)


def _remove(folder: str) -> None:
    # Rename first: a writer that is still alive then fails, and cannot commit a part.
    doomed = f"{folder[:-16]}{secrets.token_hex(8)}"
    try:
        os.rename(folder, doomed)
    except FileNotFoundError:
        return
    except OSError:
        doomed = folder
    for _ in range(3):  # a write that was under way may land during the first pass
        shutil.rmtree(doomed, ignore_errors=True)
    if os.path.exists(doomed):
        warn(f"could not remove the temporary folder {doomed!r}; the next save will try again")


def sweep(parent: str, stem: str | None = None) -> None:
    """Remove the workspaces of dead processes: all in a folder, or those for one name."""
    with posix.folder_lock(parent):
        matches = filter(None, map(_WORK.fullmatch, os.listdir(parent)))
        folders = [os.path.join(parent, match[0]) for match in matches if stem in (None, match[1])]
        dead = list(filter(_is_dead, folders))
    for folder in dead:
        _remove(folder)


def _is_dead(folder: str) -> bool:
    try:
        fd = os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        return False
    try:
        locked = posix.try_lock(fd)
        return (
            time.time() - os.fstat(fd).st_mtime > _STALE_WITHOUT_LOCKS if locked is None else locked
        )
    finally:
        posix.unlock_and_close(fd)


def recover(target: Store, kind: Kind) -> None:
    """Undo what crashed saves to this path left behind."""
    path, parent = target.url, os.path.dirname(target.url)
    if not os.path.isdir(parent):
        return
    with failing_as("clean up beside", path):
        if os.path.isdir(aside(path)):
            with _workspace(path) as workspace, posix.folder_lock(parent):
                _settle_aside(target, kind, workspace)
        with suppress(PermissionError):
            sweep(parent, _stem(path))


def _settle_aside(target: Store, kind: Kind, workspace: Workspace) -> None:
    path, old = target.url, aside(target.url)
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


def _rescue_latecomers(doomed: str, target: Store, kind: Kind, owns: Owns) -> None:
    """Put back files that others wrote between our look at a folder and our moving it."""
    for key in list(foreign_files(LocalStore(doomed), kind, owns)):
        posix.make_folders(os.path.dirname(f"{target.url}/{key}"))
        os.rename(f"{doomed}/{key}", f"{target.url}/{key}")


@contextmanager
def _workspace(path: str) -> Iterator[Workspace]:
    with posix.folder_lock(os.path.dirname(path)):
        workspace = Workspace(path)
    try:
        yield workspace
    finally:
        workspace.remove()


def can_rename(path: str) -> bool:
    return not os.path.ismount(path) and os.access(os.path.dirname(path), os.W_OK | os.R_OK)


def discard(target: Store, kind: Kind, owns: Owns) -> bool:
    """Delete a folder, which vanishes from its path at once. False if it cannot be renamed."""
    path, parent = target.url, os.path.dirname(target.url)
    with failing_as("delete", path), _workspace(path) as workspace:
        try:
            doomed = workspace.take(path)
        except OSError as error:
            if error.errno in posix.UNSUPPORTED:
                return False
            raise
        _rescue_latecomers(doomed, target, kind, owns)
        posix.sync_folder(parent)
    return True


class StagedCommit:
    def __init__(
        self, target: LocalStore, kind: Kind, overwrite: bool, workspace: Workspace
    ) -> None:
        self._target, self._kind, self._overwrite = target, kind, overwrite
        self._workspace = workspace
        self.ticket = workspace.ticket
        self.store = LocalStore(staging_folder(target.url, self.ticket))

    @staticmethod
    def begin(target: LocalStore, kind: Kind, overwrite: bool) -> StagedCommit | None:
        """None where the file system cannot rename folders, as on many FUSE mounts."""
        parent = os.path.dirname(target.url)
        with failing_as("save to", target.url):
            posix.make_folders(parent)
            with posix.folder_lock(parent):
                commit = StagedCommit(target, kind, overwrite, Workspace(target.url))
            try:
                os.mkdir(probe := commit.store.url + "-probe")
                os.rename(probe, commit.store.url)
            except OSError as error:
                commit.abort()
                if error.errno in posix.UNSUPPORTED:
                    return None
                raise
        return commit

    def commit(self, root: bytes) -> None:
        self.store.put(self._kind.root, root)
        path = self._target.url
        with failing_as("commit", path), posix.folder_lock(os.path.dirname(path)):
            _settle_aside(self._target, self._kind, self._workspace)
            try:
                os.rename(self.store.url, path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                self._replace(path)
            posix.sync_folder(os.path.dirname(path))
            _settle_aside(self._target, self._kind, self._workspace)
        self._workspace.remove()

    def _replace(self, path: str) -> None:
        # Look again: the folder may have changed while we wrote.
        owns = owner_of(self._target, self._kind) if self._overwrite else None
        if owns is None:
            raise already_exists(self._target) from None
        refuse_foreign_files(self._target, self._kind, owns)
        with suppress(OSError):
            shutil.copymode(path, self.store.url)
        old = self.store.url
        if not posix.exchange(self.store.url, path):
            os.rename(path, old := aside(path))
            try:
                os.rename(self.store.url, path)
            except OSError:
                os.rename(old, path)
                raise
        _rescue_latecomers(old, self._target, self._kind, owns)

    def abort(self, *, writers_stopped: bool = True) -> None:
        self._workspace.remove()
