"""Memory by the page, and huge pages, without which a first touch is slower than a read."""

import ctypes
import errno
import mmap
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

PAGE = 4096
_HUGE_PAGE = 2 << 20
_GAP = 32 << 10  # headers, rounding and small tensors between two neighbours
_MADV_HUGEPAGE = 14
_MADV_WIPEONFORK = 18  # since Linux 4.14
_MADV_COLLAPSE = 25  # since Linux 6.1
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

Bounds = tuple[int, int]  # the first address, and the one after the last


@cache
def _are_allowed() -> bool:
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False


def _runs(allocations: Iterable[Bounds]) -> list[list[Bounds]]:
    """Neighbours. Each is larger than the gaps, so a run is mostly memory that will be filled."""
    runs: list[list[Bounds]] = []
    for start, stop in sorted(each for each in allocations if each[1] - each[0] > 4 * _GAP):
        if not runs or start - runs[-1][-1][1] > _GAP:
            runs.append([])
        runs[-1].append((start, stop))
    return runs


def prefer_huge_pages(allocations: Iterable[Bounds]) -> None:
    """Advise Linux about memory that is about to be filled. No byte changes."""
    seams: set[int] = set()
    for run in _runs(allocations) if _are_allowed() else ():
        start, stop = run[0][0] + -run[0][0] % _HUGE_PAGE, run[-1][1] - run[-1][1] % _HUGE_PAGE
        if start < stop:
            _madvise(start, stop - start, _MADV_HUGEPAGE)
            seams.update(at - at % _HUGE_PAGE for at, _ in run if start <= at < stop)
    # Advice comes too late where two meet, since the allocator has written a header there.
    for page in seams:
        if _madvise(page, _HUGE_PAGE, _MADV_COLLAPSE) and ctypes.get_errno() == errno.ENOMEM:
            return  # Linux has none to spare, and each search for one is slow


def own_pages(size: int) -> NDArray[np.uint8]:
    """Bytes that start on a page, and go back to Linux when they are dropped.

    NumPy's do neither. They start 16 bytes into a page, and on AMD Zen Linux copies five times
    slower when the destination is 1 to 31 bytes further into its page than the source. And malloc
    keeps what a thread has freed in that thread's arena, so memory would grow with each save.
    """
    try:
        memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from None
    if _are_allowed():
        with suppress(OSError):
            memory.madvise(_MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


def keep_from_children(memory: NDArray[np.uint8]) -> bool:
    """Give a forked child zeros in place of these own pages. False if the system cannot.

    Pages that are shared with a child, such as a data loader's, are copied at their next write.
    """
    address = memory.ctypes.data
    return sys.platform == "linux" and not _madvise(address, memory.nbytes, _MADV_WIPEONFORK)
