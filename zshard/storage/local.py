"""A store on a file system."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from zshard.storage import posix
from zshard.storage.commit.by_rename import ByRename
from zshard.storage.failures import failing_as, failure
from zshard.storage.store import (
    TEMPORARY,
    Blob,
    FileStatus,
    Link,
    Producer,
    Range,
    Store,
    Write,
    folders_of,
)

_OPEN_FILES = 32
_WRITEBACK_BYTES = 4 << 20
_LARGEST_OFFSET = 1 << 62
# Folders on mounts of buckets that cannot rename a file. Files there appear only when whole.
_without_renames: set[str] = set()


class LocalStore(Store):
    is_folder = True
    streams = 2  # one is tiled while the other waits for the disk
    task_bytes = 32 << 20
    step_bytes = 1 << 20  # so that it stays in the CPU's cache

    def __init__(self, path: str) -> None:
        self.url = path
        cores = posix.cores_per_rank()
        self.read_threads = min(cores, 8)
        # Two keep a disk busy. More than there are cores would push training off its own.
        self.write_threads = min(max(cores, 2), 4)

    @property
    def commits(self) -> ByRename:
        return ByRename(self, LocalStore)

    def child(self, name: str) -> LocalStore:
        return LocalStore(os.path.realpath(self._path(name)))

    def split(self) -> tuple[LocalStore, str]:
        parent, name = os.path.split(self.url)
        return LocalStore(parent), name

    def _path(self, key: str) -> str:
        return f"{self.url}/{key}"

    def has(self, key: str) -> bool:
        return os.path.isfile(self._path(key))

    def open(self, key: str) -> Blob:
        return _File(self._path(key))

    @contextmanager
    def batch(self, *, may_repeat: bool = False) -> Iterator[Write]:
        with closing(_Batch(self.url, may_repeat)) as batch:
            yield batch.write
            batch.finish()

    def create(self, key: str, data: bytes) -> None:
        path, temporary = self._path(key), _temporary(key)
        self.put(temporary, data)
        try:
            try:
                os.link(self._path(temporary), path)
            except OSError as error:
                if error.errno not in posix.UNSUPPORTED:
                    raise
                with open(path, "xb") as file:  # no hard links here: exclusive, but not atomic
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
        except (FileExistsError, FileNotFoundError):  # a rival has won, or has already tidied up
            raise FileExistsError(path) from None
        except OSError as error:
            raise failure("create", path, error) from error
        finally:
            self.delete([temporary])  # which also makes the new name durable

    def files(self) -> Iterator[str]:
        return _files_below(self.url, "")

    def statuses(self) -> Iterator[FileStatus]:
        for key in self.files():
            with failing_as("list", self._path(key)):
                try:
                    status = os.stat(self._path(key))
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                        raise
                    continue  # it has just been deleted, or is a link to nothing
            yield FileStatus(key, status.st_size, status.st_mtime, (status.st_dev, status.st_ino))

    def can_link(self, source: Store) -> bool:
        try:
            return source.is_folder and os.stat(source.url).st_dev == os.stat(self.url).st_dev
        except OSError:
            return False

    def link(self, source: Store, links: Iterable[Link], *, synced: bool = False) -> list[bool]:
        with closing(_Batch(self.url, may_repeat=False)) as batch:
            linked = [batch.link(f"{source.url}/{old}", new, synced) for old, new in links]
            batch.finish()
        return linked

    def entries(self) -> tuple[list[str], list[str]]:
        with failing_as("list", self.url):
            found = {entry.name: entry.is_dir() for entry in _scan(self.url)}
        return [name for name in found if found[name]], [name for name in found if not found[name]]

    def delete(self, keys: Sequence[str]) -> None:
        folders = {folder for key in keys for folder in folders_of(key)}
        with failing_as("delete from", self.url):
            for key in keys:
                # A temporary file does no harm, and some mounts delete nothing.
                with suppress(OSError if TEMPORARY.search(key) else FileNotFoundError):
                    os.unlink(self._path(key))
            for folder in sorted(folders, reverse=True):
                with suppress(OSError):
                    os.rmdir(self._path(folder))
            for folder in (*folders, "") if keys else ():
                with suppress(FileNotFoundError):
                    posix.sync_folder(self._path(folder))


def _scan(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            return list(scan)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _files_below(folder: str, prefix: str) -> Iterator[str]:
    """A link to a folder counts as a file."""
    with failing_as("list", folder):
        found = {entry.name: entry.is_dir(follow_symlinks=False) for entry in _scan(folder)}
    yield from (prefix + name for name in found if not found[name])
    for name in found:
        if found[name] and not (name == "lost+found" and os.path.ismount(folder)):
            yield from _files_below(f"{folder}/{name}", f"{prefix}{name}/")


def _temporary(key: str) -> str:
    """A name that `TEMPORARY` matches."""
    return f"{key}.tmp-{secrets.token_hex(6)}"


def _open_to_write(path: str) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        # A crashed save may have left a hard link here, to a file of another checkpoint.
        with suppress(FileNotFoundError):
            if os.path.isfile(path) and os.stat(path).st_nlink > 1:
                os.unlink(path)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)


def _hard_link(old: str, new: str) -> None:
    if os.path.islink(old):  # a link to that link could lead nowhere from the new folder
        old = os.path.realpath(old)
    try:
        os.link(old, new)
    except FileExistsError:  # a crashed save left it
        os.unlink(new)
        os.link(old, new)


def _move_by_copying(old: str, new: str) -> None:
    with open(old, "rb") as source, open(new, "wb") as target:
        shutil.copyfileobj(source, target)
        target.flush()
        os.fsync(target.fileno())
    with suppress(OSError):
        os.unlink(old)


class _File:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # never wait on a named pipe
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(path) from None
        except OSError as error:
            raise failure("read", path, error) from error

    def size(self) -> int:
        with failing_as("read", self._path):
            return os.fstat(self._fd).st_size

    def version(self) -> str:
        with failing_as("read", self._path):
            status = os.fstat(self._fd)
        return f"{status.st_size} {status.st_mtime_ns}"

    def tail(self, length: int) -> bytes:
        try:
            size = os.fstat(self._fd).st_size
            return os.pread(self._fd, min(length, size), max(size - length, 0))
        except OSError as error:
            raise failure("read", self._path, error) from error

    def expect(self, ranges: Iterable[Range]) -> None:
        posix.start_reading(self._fd, ranges)

    def read(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        try:
            for start, buffer in ranges:
                while buffer:
                    count = start <= _LARGEST_OFFSET and os.preadv(self._fd, [buffer], start)
                    if not count:
                        raise EOFError
                    start, buffer = start + count, buffer[count:]
        except OSError as error:
            raise failure("read", self._path, error) from error

    def close(self) -> None:
        os.close(self._fd)


class _Batch:
    """Writes several files before it syncs any, so that they share journal commits."""

    def __init__(self, root: str, may_repeat: bool) -> None:
        self._root = root
        self._may_repeat = may_repeat
        self._unsynced: list[tuple[int, str, str]] = []
        self._folders: set[str] = set()

    def write(self, key: str, produce: Producer, size: int) -> None:
        if len(self._unsynced) >= _OPEN_FILES:
            self._sync_files()
        final = f"{self._root}/{key}"
        by_rename = self._may_repeat and self._root not in _without_renames
        path = _temporary(final) if by_rename else final
        with failing_as("write", final):
            self._make_folders(key)
            fd = _open_to_write(path)
            self._unsynced.append((fd, path, final))
            written = sent = 0
            for piece in produce():
                view = memoryview(piece)
                written += len(view)
                while view:
                    view = view[os.write(fd, view) :]
                # Only whole stretches: Linux would write a part-filled large page twice.
                if (whole := written - written % _WRITEBACK_BYTES) > sent:
                    posix.start_writeback(fd, sent := whole)
            posix.start_writeback(fd)

    def link(self, old: str, key: str, synced: bool) -> bool:
        if len(self._unsynced) >= _OPEN_FILES:
            self._sync_files()
        new = f"{self._root}/{key}"
        with failing_as("write", new):
            self._make_folders(key)
            try:
                _hard_link(old, new)
            except OSError:
                return False
            if not synced:
                self._unsynced.append((os.open(new, os.O_RDONLY | os.O_NONBLOCK), new, new))
        return True

    def _make_folders(self, key: str) -> None:
        # Never make the root folder: if it is gone, the save was abandoned and must fail.
        for folder in folders_of(key):
            if folder not in self._folders:
                with suppress(FileExistsError):
                    os.mkdir(f"{self._root}/{folder}")
                self._folders.add(folder)

    def _sync_files(self) -> None:
        while self._unsynced:
            fd, path, final = self._unsynced[-1]
            with failing_as("write", final):
                os.fsync(fd)
                self._unsynced.pop()
                os.close(fd)
                if path != final and not posix.try_rename(path, final):
                    _without_renames.add(self._root)
                    _move_by_copying(path, final)

    def finish(self) -> None:
        self._sync_files()
        for folder in (*self._folders, ""):
            with failing_as("sync", path := f"{self._root}/{folder}"):
                posix.sync_folder(path)

    def close(self) -> None:
        for fd, _, _ in self._unsynced:
            with suppress(OSError):
                os.close(fd)
