"""The range of a tensor's finite values, and a count of the others: what both plots of it need."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from zshard.browse.display import format_shape, printable
from zshard.engine import views
from zshard.engine.array import Array
from zshard.engine.reducing import Axes, Reduction, Summary, summarise
from zshard.engine.scratch import NDArray
from zshard.errors import UnsupportedValueError

# matplotlib's arithmetic overflows well before float64 does, and it takes tiny numbers for zero.
_MOST_DIGITS = 100
_LEAST_SPREAD = 1e-9  # of a range, for its size; in less, bins and ticks would run together


class Extent(NamedTuple):
    """The first three are of the finite values. With none, `low` is above `high`."""

    low: NDArray
    high: NDArray
    total: NDArray
    nans: NDArray
    infinities: NDArray


def real(values: NDArray) -> NDArray:
    """What is drawn: floats, and of complex numbers, their magnitudes."""
    if values.dtype.kind == "c":
        return np.asarray(np.hypot(values.real, values.imag, dtype=np.float64))
    return values if values.dtype == np.float32 else values.astype(np.float64, copy=False)


def _extent(values: NDArray, axes: Axes) -> Summary:
    def along(function: np.ufunc, terms: NDArray, dtype: type | None = None) -> NDArray:
        for axis in axes:  # several times as fast as all at once, where the last is short
            terms = function.reduce(terms, axis, dtype, keepdims=True)
        return terms

    values = real(values)
    low, high = along(np.minimum, values), along(np.maximum, values)
    nans = infinities = np.zeros(low.shape, np.int64)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        is_finite = np.isfinite(values)
        low = along(np.minimum, np.where(is_finite, values, np.inf))
        high = along(np.maximum, np.where(is_finite, values, -np.inf))
        nans = along(np.add, np.isnan(values), np.int64)
        infinities = along(np.add, np.isinf(values), np.int64)
        values = np.where(is_finite, values, 0)
    total = along(np.add, values, np.float64)
    return Extent(low.astype(np.float64), high.astype(np.float64), total, nans, infinities)


def _from_counts(values: NDArray, counts: NDArray) -> Summary:
    values = real(values)
    low, high, *_ = _extent(values, (0,))
    terms = np.where(np.isfinite(values), values, 0), np.isnan(values), np.isinf(values)
    return low, high, *((each * counts).sum(keepdims=True) for each in terms)


def _merge(first: Summary, second: Summary) -> Summary:
    functions = np.minimum, np.maximum, np.add, np.add, np.add
    return tuple(function(a, b) for function, a, b in zip(functions, first, second, strict=True))


def extent_of(array: Array, axes: Axes) -> Extent:
    """Along some axes of an array that has elements."""
    summary = summarise(array, Reduction(_extent, _merge, _from_counts), axes)
    return Extent(*(each.squeeze(axes) for each in summary))


def drawable(name: str, array: Array) -> Array:
    """The array, with at least one dim."""
    if array.dtype.family == "opaque":
        raise UnsupportedValueError(
            f"{name!r} is {array.dtype.name}, which zshard reads only as bits, so it has no values "
            "to draw"
        )
    return views.reshaped(array, array.shape or (1,))


class Scale(NamedTuple):
    """A range that is not empty and holds all the finite values, counted in `unit`."""

    low: float
    high: float
    unit: float
    label: str


def scale_of(array: Array, extent: Extent) -> Scale:
    low, high = float(extent.low.min()), float(extent.high.max())
    label = "magnitude" if array.dtype.family == "complex" else "value"
    if low > high:
        return Scale(0, 1, 1, label)
    size, unit = max(-low, high) or 1, 1.0
    if abs(math.log10(size)) > _MOST_DIGITS:
        unit = 10.0 ** max(math.floor(math.log10(size)), -307)
        low, high, size, label = low / unit, high / unit, size / unit, f"{label} / {unit:.0e}"
    margin = size / 10 if high - low < size * _LEAST_SPREAD else 0
    return Scale(low - margin, high + margin, unit, label)


def title_of(name: str, array: Array, extent: Extent | None, non_finite: str = "non-finite") -> str:
    """The name, and what its values are. An empty tensor has no extent."""
    title = f"{printable(name, 70)}\n{array.dtype.name} {format_shape(array.shape)}"
    if extent is None:
        return f"{title}, no values"
    low, high = extent.low.min(), extent.high.max()
    if low <= high:
        title += f", from {low:.4g} to {high:.4g}" if low < high else f", only {low:.4g}"
    nans, infinities = int(extent.nans.sum()), int(extent.infinities.sum())
    if not nans + infinities:
        return f"{title}, all finite"
    return f"{title}\n{nans + infinities:,} {non_finite}: {nans:,} NaN, {infinities:,} infinite"
