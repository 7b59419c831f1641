"""All of a tensor's statistics as one reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zshard.engine.array import Array
from zshard.engine.reducing import (
    MAX,
    MIN,
    MOMENTS,
    SUM,
    Axes,
    Moments,
    Reduction,
    Summary,
    in_double,
    summarise_each,
)
from zshard.engine.scheduler import Advance
from zshard.engine.scratch import NDArray

if TYPE_CHECKING:
    from distributed import Client

# Doubles beyond this, or below its inverse, are scaled so that their squares stay in range.
_EXTREME, _SCALE = 2.0**400, 2.0**600


class TensorStats(NamedTuple):
    """One tensor's statistics, as NumPy computes them in float64.

    A NaN makes the first five NaN, and an infinity spreads as it does in NumPy. An empty tensor
    has NaN for the first four. A complex tensor's `min`, `max` and `mean` are complex.

    Attributes:
        min: The least element. That of an integer tensor is exact.
        max: The greatest element.
        mean: The mean.
        std: The standard deviation, with `ddof=0`.
        norm: The square root of the sum of squares.
        zeros: How many elements are zero.
        nonfinite: How many elements are NaN or infinite.
    """

    min: float
    max: float
    mean: float
    std: float
    norm: float
    zeros: int
    nonfinite: int


def as_real(record: TensorStats) -> TensorStats:
    """With the real parts of a complex tensor's statistics, to be shown beside others."""
    return record._replace(min=record.min.real, max=record.max.real, mean=record.mean.real)


_EMPTY = TensorStats(math.nan, math.nan, math.nan, math.nan, 0.0, 0, 0)


class _Totals(NamedTuple):
    least: NDArray
    greatest: NDArray
    zeros: NDArray
    nonfinite: NDArray
    scale: NDArray  # the rest are of the elements times this
    total: NDArray
    elements: NDArray
    origin: NDArray
    offset: NDArray
    squares: NDArray

    @property
    def moments(self) -> Moments:
        return Moments(self.elements, self.origin, self.offset, self.squares)

    def scaled_to(self, scale: NDArray) -> _Totals:
        if (ratio := scale / self.scale) == 1:
            return self
        return self._replace(
            scale=scale,
            total=self.total * ratio if np.isfinite(self.total) else self.total,
            origin=self.origin * ratio,
            offset=self.offset * ratio,
            squares=self.squares * ratio * ratio,
        )


def _summarise(values: NDArray, axes: Axes) -> Summary:
    shape, values = (1,) * values.ndim, values.reshape(-1)
    (least,), (greatest,) = MIN.summarise(values, (0,)), MAX.summarise(values, (0,))
    zeros = np.count_nonzero(values == 0)
    nonfinite = values.size - np.count_nonzero(np.isfinite(values))
    scale = 1.0
    if values.dtype in (np.float64, np.complex128) and not nonfinite:
        largest = np.abs(values).max()
        if not 1 / _EXTREME < largest < _EXTREME:
            scale = _SCALE if largest < 1 else 1 / _SCALE
            values = values * scale
    sums = *SUM.summarise(values, (0,)), *MOMENTS.summarise(values, (0,))
    found = least, greatest, zeros, nonfinite, scale, *sums
    return tuple(np.asarray(each).reshape(shape) for each in found)


def _from_counts(values: NDArray, counts: NDArray) -> Summary:
    """Types this narrow need no scale, and their means cannot hide their spreads."""
    values, elements = in_double(values), float(counts.sum())
    (total,) = SUM.summarise(values * counts, (0,))
    offset = total.item() / elements - float(values[0])
    squares = (np.square(values - total.item() / elements) * counts).sum()
    tallies = counts[values == 0].sum(), counts[~np.isfinite(values)].sum()
    found = values.min(), values.max(), *tallies, 1.0, total, elements, values[0], offset, squares
    return tuple(np.reshape(each, 1) for each in found)


def _merge(first: Summary, second: Summary) -> Summary:
    a, b = _Totals(*first), _Totals(*second)
    scale = np.minimum(a.scale, b.scale)
    a, b = a.scaled_to(scale), b.scaled_to(scale)
    extremes = np.minimum(a.least, b.least), np.maximum(a.greatest, b.greatest)
    counts = a.zeros + b.zeros, a.nonfinite + b.nonfinite
    return *extremes, *counts, scale, a.total + b.total, *MOMENTS.merge(a.moments, b.moments)


def _finish(summary: Summary) -> TensorStats:
    least, greatest, zeros, nonfinite, scale, total, elements, *_, squares = (
        each.item() for each in summary
    )
    mean = total / int(elements)
    if nonfinite:
        std, norm = math.nan, math.nan if np.isnan(least) else math.inf
    else:
        size = abs(mean) * math.sqrt(elements)
        mean, std = mean / scale, math.sqrt(squares / elements) / scale
        norm = math.hypot(math.sqrt(squares), size) / scale
    # The plus signs turn bools into integers.
    return TensorStats(+least, +greatest, mean, std, norm, zeros, nonfinite)


def statistics_of(
    arrays: Sequence[Array], client: Client | None, advance: Advance
) -> dict[Array, TensorStats]:
    """Of distinct numeric arrays, in one pass."""
    filled = [array for array in arrays if array.nbytes]
    whole = [(array, tuple(range(len(array.shape)))) for array in filled]
    summaries = summarise_each(whole, Reduction(_summarise, _merge, _from_counts), client, advance)
    return dict.fromkeys(arrays, _EMPTY) | dict(zip(filled, map(_finish, summaries), strict=True))
