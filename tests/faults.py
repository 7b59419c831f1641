"""Faults at each step of a save: every call that changes a file system or an object store."""

import errno
import os
import signal
import threading

import obstore

from zshard.storage import posix

_STEPS = {
    os: ("open", "write", "fsync", "mkdir", "rename", "link", "unlink", "rmdir"),
    posix: ("exchange",),
    obstore: ("put", "delete"),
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


def without_renames(patch):
    """As on a FUSE mount of a bucket, which cannot rename folders, link or lock."""

    def refuse(*args):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    rename = os.rename
    patch(os, "rename", lambda old, new: refuse() if os.path.isdir(old) else rename(old, new))
    patch(os, "link", refuse)
    patch(posix.fcntl, "flock", refuse)
