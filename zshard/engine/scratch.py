"""Reused buffers, by name, for each thread."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from zshard.engine.pages import own_pages
from zshard.geometry.box import Shape

NDArray: TypeAlias = np.ndarray[Any, Any]

# The most tensor data that one step of a task holds. It bounds every buffer in the engine.
WINDOW = 8 << 20
# Arithmetic goes through this many elements at a time, so that its temporaries stay in cache.
CACHED_ELEMENTS = 1 << 17


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.kept: dict[tuple[int, str], NDArray] = {}


_buffers = _Buffers()


@contextmanager
def own_scratch() -> Iterator[None]:
    """Use other buffers, since a callback or a signal handler may be interrupting a task."""
    _buffers.depth += 1
    try:
        yield
    finally:
        _buffers.depth -= 1


def scratch(name: str, size: int) -> NDArray:
    """At least `size` bytes, valid until this thread next asks for the same name."""
    buffer = _buffers.kept.get(key := (_buffers.depth, name))
    if buffer is None or len(buffer) < size:
        buffer = _buffers.kept[key] = own_pages(max(size, WINDOW + (WINDOW >> 2)))
    return buffer


def scratch_array(name: str, shape: Shape, dtype: np.dtype[Any]) -> NDArray:
    return np.ndarray(shape, dtype, scratch(name, math.prod(shape) * dtype.itemsize))
