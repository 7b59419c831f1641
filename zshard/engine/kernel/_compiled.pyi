# Tilings, segments and ranges are packed as in executor/encoding.py. A tiling of None means bytes
# with no checksums. An argument that does not fit the others raises ValueError before any work.

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, Any]
# The tiling, the segments, the ranges to announce, and the offset of the footer.
_Pattern: TypeAlias = tuple[bytes | None, bytes, bytes, int]
# The chunk's path, offset, size and version; the pattern; the footer's identity and its own path;
# the target; and the bytes to report.
_Read: TypeAlias = tuple[bytes, int, int, bytes | None, _Pattern, bytes, bytes | None, _Array, int]
# The path of the file that it starts; the source and its tiling; the footer's identity and path.
_Part: TypeAlias = tuple[bytes | None, _Array | bytes, bytes | None, bytes, bytes | None]

def read_files(
    reads: tuple[_Read, ...], buffer: _Array, advance: Callable[[int], None], /
) -> tuple[int, int]:
    """How many reads are complete, and the errno of the next, or 0 if its bytes did not pass."""

def write_files(
    folders: tuple[bytes, ...],
    parts: tuple[_Part, ...],
    buffer: _Array,
    advance: Callable[[int], None],
    /,
) -> tuple[int, bytes]:
    """Write and sync files and folders. Returns an errno, or 0, and the path that it is about."""

def untile_step(
    tiling: bytes | None,
    segments: bytes,
    sums: bytes | memoryview,
    data: memoryview,
    out: _Array,
    /,
) -> bool:
    """Copy fetched bytes into place. False if they fail their checksums."""

def tile_band(tiling: bytes, source: _Array, out: _Array, sums: _Array, /) -> None:
    """Fill `out` with sealed tiles, and `sums` with their blocks' checksums."""

def count_patterns(data: _Array, counts: _Array, /) -> None:
    """Add 1 to the 64-bit count that each element, of 8 or 16 bits, is the index of."""

def instructions() -> str:
    """The name of the loops that were chosen for this processor."""

def use_portable_loops(portable: bool, /) -> None:
    """For tests: use the loops of a processor with no CRC instruction."""
