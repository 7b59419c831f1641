"""The hidden folders beside a path, which a commit by rename works in."""

from __future__ import annotations

import hashlib
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from zshard.errors import warn
from zshard.storage import posix

_WORK = re.compile(r"\.(.*)\.zshard-[0-9a-f]{16}", re.DOTALL)
_BACKUP = re.compile(r"\.(.*)\.zshard-old", re.DOTALL)
_JOB = "job-"  # starts the name of an empty folder, in a workspace that can be resumed
_STALE_WITHOUT_LOCKS = 24 * 3600
_RESUMABLE_SECONDS = 7 * 24 * 3600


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
        self.token, self.job = secrets.token_hex(8), ""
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

    def resume(self, job: str) -> None:
        """Take over the files of an earlier attempt at this job, and keep ours for a later one."""
        staging = staging_folder(self._path, self.token)
        parent = os.path.dirname(self._path)
        with posix.folder_lock(parent):
            earlier = [each for each in _workspaces(parent, self._path) if _job_of(each) == job]
            os.mkdir(f"{self.folder}/{_JOB}{job}")
            self.job = job
            # Without locks one may still be alive. It then fails, since its folder has gone.
            dead = [folder for folder in earlier if _is_dead(folder, without_locks=-math.inf)]
            for folder in dead:
                if os.path.isdir(files := f"{folder}/new") and not os.path.isdir(staging):
                    posix.try_rename(files, staging)
        for folder in dead:
            _remove(folder)

    def forget_job(self) -> None:
        """From now on, what is in here is of no use to another attempt."""
        if job := self.job:
            self.job = ""
            os.rmdir(f"{self.folder}/{_JOB}{job}")
            posix.sync_folder(self.folder)

    def _unlock(self) -> None:
        if self._lock is not None:
            posix.unlock_and_close(self._lock)
            self._lock = None

    def leave(self) -> None:
        """Keep the folder only if another attempt can resume from it."""
        if not self.job:
            self.remove()
            return
        self._unlock()
        with suppress(OSError):  # where there are no locks, its age shows that it is dead
            os.utime(f"{self.folder}/lock", (0, 0))

    def remove(self) -> None:
        self._unlock()  # NFS cannot delete an open file
        _remove(self.folder)


def _job_of(folder: str) -> str:
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(_JOB):
                return name.removeprefix(_JOB)
    return ""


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


def _workspaces(parent: str, path: str | None) -> list[str]:
    stem = None if path is None else _stem(path)
    matches = filter(None, map(_WORK.fullmatch, os.listdir(parent)))
    return [os.path.join(parent, match[0]) for match in matches if stem in (None, match[1])]


def has_workspace(path: str) -> bool:
    try:
        return bool(_workspaces(os.path.dirname(path), path))
    except OSError:
        return False


def sweep(parent: str, path: str | None = None, *, spare: str = "") -> None:
    """Remove the workspaces of dead processes: all in a folder, or those for one path.

    Those of the job `spare` stay.
    """
    _remove_dead(parent, path, lambda folder: not spare or _job_of(folder) != spare)


def sweep_abandoned(parent: str) -> None:
    """Remove the workspaces of jobs that nobody has resumed for a week, whatever their path."""

    def is_abandoned(folder: str) -> bool:
        with suppress(OSError):
            age = time.time() - os.stat(folder).st_mtime
            return age > _RESUMABLE_SECONDS and bool(_job_of(folder))
        return False

    _remove_dead(parent, None, is_abandoned)


def _remove_dead(parent: str, path: str | None, may_go: Callable[[str], bool]) -> None:
    with posix.folder_lock(parent):
        dead = [each for each in _workspaces(parent, path) if may_go(each) and _is_dead(each)]
    for folder in dead:
        _remove(folder)


def _is_dead(folder: str, without_locks: float = _STALE_WITHOUT_LOCKS) -> bool:
    try:
        fd = _open_lock(folder)
    except OSError:
        return False
    try:
        locked = posix.try_lock(fd)
        return time.time() - os.fstat(fd).st_mtime > without_locks if locked is None else locked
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
