"""Whether strided views address the same bytes."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zshard.engine.scratch import NDArray
from zshard.geometry.box import Shape


def share_memory(first: NDArray, second: NDArray) -> bool:
    """Also true where it would take too long to find out."""
    try:
        return np.shares_memory(first, second, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


@lru_cache(maxsize=256)
def overlaps_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether two elements of a view share a byte. The strides count bytes."""
    if 0 in shape:
        return False
    # Only its addresses are used, so it needs no memory of its own.
    view = as_strided(np.empty(1, f"V{itemsize}"), shape, strides)
    # Two elements first differ along some dim. Shifting both puts one at the start of that dim.
    for _ in shape:
        if share_memory(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False
