"""Reporting the operating system's errors as `StorageError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from zshard.errors import StorageError, ZshardError


def failure(doing: str, path: str, error: OSError) -> StorageError:
    wrapped = StorageError(f"cannot {doing} {path!r}: {error.strerror or error}")
    wrapped.errno = error.errno
    return wrapped


@contextmanager
def failing_as(doing: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, ZshardError):
            raise
        raise failure(doing, path, error) from error
