"""The errors and the warning that zshard raises."""

from __future__ import annotations

import difflib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class ZshardError(Exception):
    """The base of every error that zshard raises."""


class CheckpointNotFoundError(ZshardError, FileNotFoundError):
    """The path holds no committed checkpoint."""


class CheckpointExistsError(ZshardError, FileExistsError):
    """The path holds something that a save must not replace."""


class CorruptCheckpointError(ZshardError, ValueError):
    """A stored file is missing, damaged, or part of another save."""


class MismatchError(ZshardError, ValueError):
    """What was asked for does not fit what is stored, or ranks disagree about a save."""


class ShardingError(ZshardError, ValueError):
    """A mesh, rule, placement or set of shards describes no valid layout."""


class UnsupportedValueError(ZshardError, TypeError, ValueError):
    """zshard cannot store or read this value, or does not know this option."""


class StorageError(ZshardError, OSError):
    """The file system or object store failed."""


class RankTimeoutError(ZshardError, TimeoutError):
    """A rank died, or never joined a collective save."""


class UnknownNameError(MismatchError, KeyError):
    """A lookup by name failed. It is a KeyError so that mappings behave as mappings."""

    __str__ = Exception.__str__


class ZshardWarning(UserWarning):
    """zshard did something that the caller may not have meant."""


class Caller(NamedTuple):
    """The line outside zshard that called it, which warnings point at."""

    file: str
    line: int
    namespace: dict[str, Any]

    @staticmethod
    def here() -> Caller:
        package, frame = os.path.dirname(__file__) + os.sep, sys._getframe()
        while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
            frame = frame.f_back
        return Caller(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)

    def receive_warnings(self) -> None:
        """For another thread that works on this caller's behalf, in a context of its own."""
        _caller.set(self)


_caller: ContextVar[Caller | None] = ContextVar("zshard_caller", default=None)


def warn(message: str) -> None:
    file, line, namespace = _caller.get() or Caller.here()
    module = namespace.get("__name__", "<string>")
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, ZshardWarning, file, line, module, registry)


@contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """Around the import of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedValueError(
            f"{feature} needs {error.name}; install it, or zshard's {extra!r} extra"
        ) from None


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote a few items for a message. Quoting keeps control characters out of terminals."""
    quoted = [repr(item) for item in items]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def nearest(name: str, names: Iterable[str]) -> str:
    """Return a suffix for a message that suggests the names most like `name`, if any is."""
    known = list(names)
    nested = [other for other in known if other.endswith(name) or name.endswith(other)]
    close = nested[:3] or difflib.get_close_matches(name, known, n=3, cutoff=0.5)
    return f" (nearest: {listing(close)})" if close else ""
