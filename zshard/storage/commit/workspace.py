"""The hidden folders beside a path, which a commit by rename works in."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager

from zshard.errors import warn
from zshard.storage import posix

_WORK = re.compile(r"\.(.*)\.zshard-[0-9a-f]{16}", re.DOTALL)
_BACKUP = re.compile(r"\.(.*)\.zshard-old", re.DOTALL)
_STALE_WITHOUT_LOCKS = 24 * 3600


def _stem(path: str) -> str:
    name = os.path.basename(path)
    encoded = os.fsencode(name)
    return name if len(encoded) <= 200 else hashlib.sha256(encoded).hexdigest()


def _beside(path: str, suffix: str) -> str:
    return os.path.join(os.path.dirname(path), f".{_stem(path)}.zshard-{suffix}")


def backup_of(path: str) -> str:
    """Where the old checkpoint waits during an overwrite, if paths cannot be exchanged."""
    return _beside(path, "old")


def original_name(name: str) -> str:
    """The name that a backup stands for. Any other name is returned as it is."""
    return match[1] if (match := _BACKUP.fullmatch(name)) else name


def staging_folder(path: str, token: str) -> str:
    return os.path.join(_beside(path, token), "new")


class Workspace:
    """A hidden folder that holds only zshard's files, locked for as long as its owner lives.

    Making one shows whether the file system `can_rename` folders, which mounts of buckets cannot.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock: int | None = None
        self.token = secrets.token_hex(8)
        os.mkdir(self.folder)
        try:
            self.can_rename = self._moves_empty_and_full()
            if self.can_rename:
                self._lock = _open_lock(self.folder)
                posix.try_lock(self._lock)
        except BaseException:
            self.remove()
            raise

    @property
    def folder(self) -> str:
        return _beside(self._path, self.token)

    def _moves_empty_and_full(self) -> bool:
        # Empty first, since a mount that renames nothing may not be able to delete a file either.
        if not self._try_moving():
            return False
        os.close(_open_lock(self.folder))
        return self._try_moving()

    def _try_moving(self) -> bool:
        token = secrets.token_hex(8)
        if moved := posix.try_rename(self.folder, _beside(self._path, token)):
            self.token = token
        return moved

    def take(self, path: str) -> str:
        """Move a folder in here, to be deleted."""
        os.rename(path, taken := f"{self.folder}/{secrets.token_hex(4)}")
        return taken

    def remove(self) -> None:
        if self._lock is not None:
            posix.unlock_and_close(self._lock)  # NFS cannot delete an open file
            self._lock = None
        _remove(self.folder)


def _open_lock(folder: str) -> int:
    return os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o666)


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
    if any(set(files) - {"lock"} for _, _, files in os.walk(doomed)):
        warn(f"could not remove the temporary folder {doomed!r}; the next save will try again")


def sweep(parent: str, path: str | None = None) -> None:
    """Remove the workspaces of dead processes: all in a folder, or those for one path."""
    stem = None if path is None else _stem(path)
    with posix.folder_lock(parent):
        matches = filter(None, map(_WORK.fullmatch, os.listdir(parent)))
        folders = [os.path.join(parent, match[0]) for match in matches if stem in (None, match[1])]
        dead = list(filter(_is_dead, folders))
    for folder in dead:
        _remove(folder)


def _is_dead(folder: str) -> bool:
    try:
        fd = _open_lock(folder)
    except OSError:
        return False
    try:
        locked = posix.try_lock(fd)
        return (
            time.time() - os.fstat(fd).st_mtime > _STALE_WITHOUT_LOCKS if locked is None else locked
        )
    finally:
        posix.unlock_and_close(fd)


@contextmanager
def workspace_beside(path: str) -> Iterator[Workspace]:
    with posix.folder_lock(os.path.dirname(path)):
        workspace = Workspace(path)
    try:
        yield workspace
    finally:
        workspace.remove()
