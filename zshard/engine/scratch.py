"""Reused buffers, one of each name for each thread."""

import math
import threading
from typing import Any, TypeAlias

import numpy as np

from zshard.geometry.box import Shape

NDArray: TypeAlias = np.ndarray[Any, Any]

# The most tensor data that one step of a task holds. It bounds every buffer in the engine.
WINDOW = 8 << 20
PAGE = 4096

_buffers = threading.local()


def aligned_bytes(size: int) -> NDArray:
    """Uninitialised bytes that start on a page.

    NumPy's start 16 bytes into one, and on AMD Zen the kernel copies five times slower when the
    destination is 1 to 31 bytes further into its page than the source.
    """
    raw = np.empty(size + PAGE, np.uint8)
    skip = -raw.__array_interface__["data"][0] % PAGE
    return raw[skip : skip + size]


def scratch(name: str, size: int) -> NDArray:
    """At least `size` bytes, valid until this thread next asks for the same name."""
    buffer: NDArray | None = getattr(_buffers, name, None)
    if buffer is None or len(buffer) < size:
        buffer = aligned_bytes(max(size, WINDOW + (WINDOW >> 2)))
        setattr(_buffers, name, buffer)
    return buffer


def scratch_array(name: str, shape: Shape, dtype: np.dtype[Any]) -> NDArray:
    return np.ndarray(shape, dtype, scratch(name, math.prod(shape) * dtype.itemsize))
