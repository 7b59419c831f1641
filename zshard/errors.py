"""The errors and the warning that zshard raises."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType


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


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside zshard."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ZshardWarning, stacklevel=level)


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
