"""Comparing two stored arrays, a window at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zshard.engine.array import Array
from zshard.engine.casting import widened
from zshard.engine.planner import ArraySource
from zshard.engine.scratch import CACHED_ELEMENTS, NDArray
from zshard.geometry.box import Box


class Gap(NamedTuple):
    """How two arrays differ. The norms leave out what is not finite."""

    changed: int = 0
    largest: float = 0.0
    norm: float = 0.0
    reference_norm: float = 0.0
    nonfinite_in_first: bool = False
    nonfinite_in_second: bool = False

    def plus(self, other: Gap) -> Gap:
        return Gap(
            self.changed + other.changed,
            max(self.largest, other.largest),
            math.hypot(self.norm, other.norm),
            math.hypot(self.reference_norm, other.reference_norm),
            self.nonfinite_in_first or other.nonfinite_in_first,
            self.nonfinite_in_second or other.nonfinite_in_second,
        )


def comparison_boxes(first: Array, second: Array, box: Box) -> Iterator[Box]:
    for window in first.windows(box, max(first.dtype.itemsize, second.dtype.itemsize)):
        yield window.target.shift(box.offset)


def gap_in(first: Array, second: Array, box: Box) -> Gap:
    """Compare one of `comparison_boxes`: by bits if the dtypes are equal, else by value."""
    ours = ArraySource(first, first.dtype, "first").fetch(box)
    theirs = ArraySource(second, second.dtype, "second").fetch(box)
    total = Gap()
    for piece in Box.whole(box.size).split(CACHED_ELEMENTS):
        a, b = ours[piece.slices].ravel(), theirs[piece.slices].ravel()
        bitwise = int(np.count_nonzero(a != b)) if first.dtype == second.dtype else None
        if "opaque" in (first.dtype.family, second.dtype.family):
            total = total.plus(Gap(a.size if bitwise is None else bitwise))
        else:
            total = total.plus(
                _numeric_gap(widened(a, first.dtype), widened(b, second.dtype), bitwise)
            )
    return total


def _norm(sizes: NDArray) -> float:
    finite = sizes[np.isfinite(sizes)]
    scale = float(finite.max(initial=0))  # so that the squares do not overflow
    return scale and scale * math.sqrt(np.square(finite / scale).sum())


def _numeric_gap(a: NDArray, b: NDArray, changed: int | None) -> Gap:
    with np.errstate(all="ignore"):
        wide = np.result_type(a, b, np.float64)
        reference = _norm(np.abs(a.astype(wide)))
        in_first = not np.isfinite(a).all()
        if changed == 0:
            return Gap(0, 0.0, 0.0, reference, in_first, in_first)
        in_second = not np.isfinite(b).all()
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        a, b = a[differs], b[differs]
        if np.result_type(a, b).kind in "iu":  # in floats, large neighbours would be equal
            distance = (np.maximum(a, b).astype("u8") - np.minimum(a, b).astype("u8")).astype(float)
        else:
            distance = np.abs(a.astype(wide) - b)
        largest = float(distance.max(initial=0)) if np.isfinite(distance).all() else math.inf
        changed = a.size if changed is None else changed
        return Gap(changed, largest, _norm(distance), reference, in_first, in_second)


def are_equal(first: Array, second: Array, box: Box | None = None) -> bool:
    """In their shapes, and in their values: all of them, or those within a box."""
    if first is second or first.shape != second.shape:
        return first is second
    whole = Box.whole(first.shape)
    boxes = comparison_boxes(first, second, whole if box is None else box.intersect(whole))
    return not any(gap_in(first, second, each).changed for each in boxes)
