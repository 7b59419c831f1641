"""System calls that Python lacks, or that only some systems have."""

import ctypes
import errno
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from zshard.storage import waiting

# How file systems say that they lack a call.
UNSUPPORTED = frozenset(
    {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV}
)
# gcsfuse says "too many open files" of a folder with more objects than it will move.
CANNOT_RENAME = UNSUPPORTED | {errno.EMFILE}
CANNOT_DELETE = UNSUPPORTED | {errno.EACCES}
# For how long NFS can remember that a name did not exist: its default acdirmax, and a margin.
CACHED_MISS_SECONDS = 65.0

_libc = ctypes.CDLL(None, use_errno=True)
_sync_file_range = getattr(_libc, "sync_file_range", None)
_LOCK_SECONDS = 3.0
_AT_FDCWD = -100
_RENAME_EXCHANGE = _SYNC_FILE_RANGE_WRITE = 2


def start_writeback(fd: int, length: int = 0) -> None:
    """Start sending a file's first bytes, or all, to disk, so that it works while we do."""
    if _sync_file_range is not None:
        _sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE)


def start_reading(fd: int, ranges: Iterable[tuple[int, int]]) -> None:
    """Start bringing ranges of a file into the page cache, without waiting for them."""
    try:
        for start, length in ranges:
            os.posix_fadvise(fd, start, length, os.POSIX_FADV_WILLNEED)
    except (OSError, AttributeError, OverflowError):
        return  # macOS has no such call, and a read will report anything that matters


def exchange(first: str, second: str) -> bool:
    """Swap two paths atomically. False if this file system cannot."""
    paths = os.fsencode(first), os.fsencode(second)
    if hasattr(_libc, "renameat2"):
        failed = _libc.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE)
    elif hasattr(_libc, "renamex_np"):  # macOS, whose RENAME_SWAP has the same value
        failed = _libc.renamex_np(*paths, _RENAME_EXCHANGE)
    else:
        return False
    code = ctypes.get_errno()
    if failed and code not in UNSUPPORTED:
        raise OSError(code, os.strerror(code), second)
    return not failed


def sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(fd)


def try_rename(old: str, new: str) -> bool:
    """False if this file system cannot rename such a thing."""
    try:
        os.rename(old, new)
    except OSError as error:
        if error.errno not in CANNOT_RENAME:
            raise
        return False
    return True


def forget_misses(path: str) -> None:
    """Have NFS look again for the folders on the way to `path`, and for the names in it.

    It remembers that a name was missing until it sees the name's folder change, and it asks the
    server about that whenever the folder is opened.
    """
    if not os.path.isdir(path) and (parent := os.path.dirname(path)) != path:
        forget_misses(parent)
    with suppress(OSError), os.scandir(path):
        pass


def make_folders(path: str) -> None:
    """Create a folder and its missing parents, durably."""
    if not os.path.isdir(path):
        make_folders(parent := os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        sync_folder(parent)


def try_lock(fd: int) -> bool | None:
    """Take a lock that ends with this process. None if the file system has no locks."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def unlock_and_close(fd: int) -> None:
    # A forked child, such as a data loader's, would keep the lock if we only closed it.
    with suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)
    os.close(fd)


@contextmanager
def folder_lock(path: str) -> Iterator[None]:
    """Take turns with other savers in a folder, where the file system allows."""
    fd = os.open(path, os.O_RDONLY)
    try:
        # Not for ever: a command run under flock(1) holds the lock for as long as it lives.
        deadline = time.monotonic() + _LOCK_SECONDS
        while try_lock(fd) is False and time.monotonic() < deadline:
            waiting.wait(0.002)
        yield
    finally:
        unlock_and_close(fd)


def cores_per_rank() -> int:
    """This rank's share of its launcher's cores, but no more than the rank itself may use."""
    own = _cores_of(os.getpid()) or set(range(os.cpu_count() or 1))
    text = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = max(int(text) if text.isdecimal() else 1, 1)
    share = len(own | _cores_of(os.getppid())) // ranks
    return max(min(share, len(own)), 1)


def _cores_of(process: int) -> set[int]:
    try:
        return os.sched_getaffinity(process)
    except (OSError, AttributeError):  # macOS has no such call, and a launcher may have ended
        return set()
