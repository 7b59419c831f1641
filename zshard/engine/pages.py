"""Huge pages for new tensors, whose first touch is otherwise slower than reading them."""

import ctypes
import errno
import mmap
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

_HUGE_PAGE = 2 << 20
_ALLOCATOR_GAP = 64 << 10  # headers and rounding between two neighbours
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


def _runs(allocations: list[Bounds]) -> Iterator[list[Bounds]]:
    run: list[Bounds] = []
    for bounds in sorted(allocations):
        if run and bounds[0] - run[-1][1] > _ALLOCATOR_GAP:
            yield run
            run = []
        run.append(bounds)
    yield from [run] if run else ()


def prefer_huge_pages(allocations: Iterable[Bounds]) -> None:
    """Advise the kernel about memory that is about to be filled. No byte changes."""
    for run in _runs(list(allocations)) if _are_allowed() else ():
        start, stop = run[0][0] + -run[0][0] % _HUGE_PAGE, run[-1][1] - run[-1][1] % _HUGE_PAGE
        if stop <= start:
            continue
        _madvise(start, stop - start, mmap.MADV_HUGEPAGE)
        # Advice comes too late where two meet, since the allocator has written a header there.
        for page in {at - at % _HUGE_PAGE for at, _ in run if start <= at < stop}:
            if _madvise(page, _HUGE_PAGE, _MADV_COLLAPSE) and ctypes.get_errno() == errno.ENOMEM:
                return
