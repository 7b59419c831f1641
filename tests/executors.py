"""Choosing the executor, and making the kernel's system calls visible to Python."""

import ctypes
import errno
import os
import threading
from contextlib import contextmanager
from functools import partial

import pytest

from tests.support import skip_outside_ci
from zshard.engine.executor import compiled

EXECUTORS = ["kernel", "numpy"]
_HAS_KERNEL = compiled.is_built
on_both = pytest.mark.usefixtures("executor")


def require_kernel():
    if not _HAS_KERNEL:
        skip_outside_ci("the kernel is not built; install a C compiler, and zshard again")


def use(patch, executor):
    """`patch` works like setattr."""
    if executor == "kernel":
        require_kernel()
    patch(compiled, "is_built", executor == "kernel")


def in_a_child(function):
    """The function, for another process to call on the executor that this one uses."""
    return partial(_call_with, compiled.is_built, function)


def _call_with(is_built, function, *args):
    compiled.is_built = is_built
    return function(*args)


class _SystemCalls(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("open", "read", "write", "fsync", "mkdir")]


_raised = threading.local()


def _system_call(result, *arguments):
    def decorate(function):
        def call(*args):
            try:
                return function(*args) or 0
            except OSError as error:
                ctypes.set_errno(error.errno)
            except BaseException as error:  # it cannot pass through C, so it is raised afterwards
                _raised.error = error
                ctypes.set_errno(errno.EIO)
            return -1

        return ctypes.CFUNCTYPE(result, *arguments, use_errno=True)(call)

    return decorate


def _memory(address, length):
    return memoryview((ctypes.c_char * length).from_address(address)).cast("B")


_INT, _SIZE, _PATH, _ADDRESS = ctypes.c_int, ctypes.c_ssize_t, ctypes.c_char_p, ctypes.c_void_p
_CALLS = {
    "open": _system_call(_INT, _PATH, _INT)(
        lambda path, flags: os.open(os.fsdecode(path), flags, 0o666)
    ),
    "read": _system_call(_SIZE, _INT, _ADDRESS, _SIZE, ctypes.c_int64, ctypes.c_bool)(
        lambda fd, to, length, offset, _: os.preadv(fd, [_memory(to, length)], offset)
    ),
    "write": _system_call(_SIZE, _INT, _ADDRESS, _SIZE)(
        lambda fd, data, length: os.write(fd, _memory(data, length))
    ),
    "fsync": _system_call(_INT, _INT)(lambda fd: os.fsync(fd)),
    "mkdir": _system_call(_INT, _PATH)(lambda path: os.mkdir(os.fsdecode(path))),
}


def _raising_afterwards(function, *args):
    result = function(*args)
    if error := vars(_raised).pop("error", None):
        raise error
    return result


def through_os(patch):
    """Have the kernel call the `os` module, so that a patch to that reaches both executors."""
    if not compiled.is_built:
        return
    kernel = compiled.kernel
    table = _SystemCalls.in_dll(ctypes.CDLL(kernel.__file__), "zshard_system_calls")
    for name, call in _CALLS.items():
        patch(table, name, ctypes.cast(call, ctypes.c_void_p).value)
    for name in ("read_files", "write_files"):
        if not isinstance(function := getattr(kernel, name), partial):
            patch(kernel, name, partial(_raising_afterwards, function))


@contextmanager
def system_call(name, replacement):
    """Replace one function of `os`, for both executors."""
    with pytest.MonkeyPatch.context() as patching:
        through_os(patching.setattr)
        patching.setattr(os, name, replacement)
        yield replacement
