"""Faults at each step of a save: every call that changes a file system or an object store."""

import builtins
import errno
import os
import signal
import threading
import time

import obstore

from tests.executors import through_os
from zshard.storage import posix

_STEPS = {
    os: ("open", "write", "fsync", "mkdir", "rename", "link", "unlink", "rmdir"),
    posix: ("exchange",),
    obstore: ("put", "copy", "delete"),
}
_NEED_SPACE = ("open", "write", "mkdir", "link")


def watch(patch, before):
    """Call `before(name, *args)` ahead of each step. `patch` works like setattr."""

    def watched(name, call):
        def step(*args, **options):
            if name != "open" or args[1] & os.O_CREAT:
                before(name, *args)
            return call(*args, **options)

        return step

    through_os(patch)
    for module, names in _STEPS.items():
        for name in names:
            patch(module, name, watched(name, getattr(module, name)))


class Fault:
    """At step `at`: "kill" the process, give one I/O "error", or stay "full" from then on."""

    def __init__(self, kind, at):
        self._kind, self._left = kind, at
        self._lock = threading.Lock()

    @property
    def happened(self):
        return self._left < 0

    def __call__(self, name, *args):
        with self._lock:
            self._left -= 1
            now = self._left == -1
        if now and self._kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if now and self._kind == "error":
            raise OSError(errno.EIO, "Input/output error")
        if self.happened and self._kind == "full" and name in _NEED_SPACE:
            raise OSError(errno.ENOSPC, "No space left on device")


def without_exchange(patch):
    """As on NFS."""
    patch(posix, "exchange", lambda *paths: False)


def _refusal(code):
    def refuse(*args, **options):
        raise OSError(code, os.strerror(code))

    return refuse


def _as_a_bucket(patch, cannot_rename, code):
    """A FUSE mount of a bucket has no links, locks or exchange, and renames only some things."""
    rename, refuse = os.rename, _refusal(code)
    patch(os, "rename", lambda old, new: (refuse if cannot_rename(old) else rename)(old, new))
    patch(os, "link", _refusal(errno.ENOTSUP))
    patch(posix.fcntl, "flock", _refusal(errno.ENOTSUP))
    without_exchange(patch)


def without_renames(patch):
    """A mount that renames files, but no folders."""
    _as_a_bucket(patch, os.path.isdir, errno.ENOTSUP)


def as_gcsfuse(patch, rename_dir_limit=0):
    """It renames a folder only if that holds no more objects than its limit."""

    def too_full(path):
        return sum(len(inner + files) for _, inner, files in os.walk(path)) > rename_dir_limit

    _as_a_bucket(patch, too_full, errno.EMFILE)


def as_gcsfuse_with_a_limit(patch):
    as_gcsfuse(patch, rename_dir_limit=1)


def as_mountpoint_s3(patch):
    """It renames nothing."""
    _as_a_bucket(patch, os.path.exists, errno.ENOSYS)


def without_deletion(patch):
    """As mountpoint-s3 is without --allow-delete."""
    as_mountpoint_s3(patch)
    patch(os, "unlink", _refusal(errno.EPERM))


class CachedMisses:
    """One NFS client's memory of the names below `root` that it looked up and did not find.

    A miss is remembered for `seconds`, or until this client makes that name. With `close_to_open`,
    which is Linux's default, opening a folder also forgets the misses directly in it.
    """

    def __init__(self, patch, root, seconds, close_to_open):
        self._root, self._seconds, self._close_to_open = f"{root}/", seconds, close_to_open
        self._lstat, self._expiry = os.lstat, {}
        self.stale_answers = 0
        through_os(patch)
        for name in ("stat", "lstat", "open", "scandir", "listdir", "mkdir"):
            patch(os, name, self._cached(name, getattr(os, name)))
        patch(builtins, "open", self._cached("read", open))
        for name in ("rename", "link"):
            patch(os, name, self._making_the_second(getattr(os, name)))

    def _is_on_the_server(self, path):
        try:
            return bool(self._lstat(path))
        except OSError:
            return False

    def _look_up(self, path):
        if not path.startswith(self._root):
            return
        self._look_up(os.path.dirname(path))
        exists = self._is_on_the_server(path)
        if self._expiry.get(path, 0) > time.monotonic():
            self.stale_answers += exists
        elif exists:
            return
        else:
            self._expiry[path] = time.monotonic() + self._seconds
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def _cached(self, name, call):
        def through_the_cache(first, *args, **options):
            if isinstance(first, str | os.PathLike):
                path = os.path.normpath(first)
                if name == "mkdir" or (name == "open" and args[0] & os.O_CREAT):
                    self._expiry.pop(path, None)
                    path = os.path.dirname(path)
                elif name in ("open", "scandir", "listdir") and self._close_to_open:
                    for miss in list(self._expiry):
                        if os.path.dirname(miss) == path:
                            self._expiry.pop(miss, None)
                self._look_up(path)
            return call(first, *args, **options)

        return through_the_cache

    def _making_the_second(self, call):
        def make(old, new):
            self._expiry.pop(os.fspath(new), None)
            return call(old, new)

        return make
