"""Comparing two stored arrays, a window at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zshard.engine.array import Array
from zshard.engine.casting import widened
from zshard.engine.scratch import WINDOW, NDArray, scratch_array
from zshard.geometry.box import Box

_ELEMENTS = 1 << 17


class Gap(NamedTuple):
    """How two arrays differ. Sums of squares leave out what is not finite."""

    changed: int = 0
    largest: float = 0.0
    squared: float = 0.0
    reference_squared: float = 0.0

    def plus(self, other: Gap) -> Gap:
        return Gap(
            self.changed + other.changed,
            max(self.largest, other.largest),
            self.squared + other.squared,
            self.reference_squared + other.reference_squared,
        )


def comparison_boxes(first: Array, second: Array, box: Box) -> Iterator[Box]:
    for part in first.parts(box):
        piece = part.in_request.shift(box.offset)
        yield from piece.split(WINDOW // second.dtype.itemsize)


def gap_in(first: Array, second: Array, box: Box) -> Gap:
    """Compare one of `comparison_boxes`: by bits if the dtypes are equal, else by value."""
    first.read_box(box, ours := scratch_array("first", box.size, first.dtype.carrier))
    second.read_box(box, theirs := scratch_array("second", box.size, second.dtype.carrier))
    total = Gap()
    for piece in Box.whole(box.size).split(_ELEMENTS):
        a, b = ours[piece.slices].ravel(), theirs[piece.slices].ravel()
        bitwise = int(np.count_nonzero(a != b)) if first.dtype == second.dtype else None
        if "opaque" in (first.dtype.family, second.dtype.family):
            total = total.plus(Gap(a.size if bitwise is None else bitwise))
        else:
            total = total.plus(
                _numeric_gap(widened(a, first.dtype), widened(b, second.dtype), bitwise)
            )
    return total


def _numeric_gap(a: NDArray, b: NDArray, changed: int | None) -> Gap:
    with np.errstate(all="ignore"):
        wide = np.result_type(a, b, np.float64)
        size = np.abs(a.astype(wide))
        reference = float(np.square(size).sum(where=np.isfinite(size)))
        if changed == 0:
            return Gap(reference_squared=reference)
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        distance = np.abs(a[differs].astype(wide) - b[differs])
        finite = np.isfinite(distance)
        largest = float(distance.max(initial=0)) if finite.all() else float("inf")
        squared = float(np.square(distance).sum(where=finite))
    return Gap(int(differs.sum()) if changed is None else changed, largest, squared, reference)


def are_equal(first: Array, second: Array, box: Box) -> bool:
    return not any(gap_in(first, second, b).changed for b in comparison_boxes(first, second, box))
