"""LazyArray.hist."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from zshard.browse.plots.axes import axes_or_new, set_title
from zshard.browse.plots.extents import Scale, drawable, extent_of, real, scale_of, title_of
from zshard.engine.array import Array
from zshard.engine.reducing import SUM, Reduction, Summary, summarise
from zshard.engine.scratch import NDArray
from zshard.errors import UnsupportedValueError
from zshard.geometry.sharding import is_count

if TYPE_CHECKING:
    import matplotlib.axes

_MOST_BINS = 10_000
_EXACT_INTEGERS = 2**51  # float64 holds the halves between these


def hist(
    name: str, array: Array, bins: int, ax: matplotlib.axes.Axes | None
) -> matplotlib.axes.Axes:
    if not is_count(bins) or not 1 <= bins <= _MOST_BINS:
        raise UnsupportedValueError(f"bins= takes a number from 1 to {_MOST_BINS:,}, not {bins!r}")
    values = drawable(name, array)
    axes = tuple(range(len(values.shape)))
    ax = axes_or_new(ax, 3.2)
    extent = extent_of(values, axes) if values.nbytes else None
    set_title(ax, title_of(name, array, extent))
    if extent is None or extent.low > extent.high:
        ax.set(xticks=[], yticks=[])
        return ax
    scale = scale_of(array, extent)
    low, high = float(extent.low), float(extent.high)
    if array.dtype.family in ("int", "bool") and max(-low, high) < _EXACT_INTEGERS:
        # Each bin takes as many whole numbers as the next, or the counts would show false stripes.
        width = math.ceil((high - low + 1) / bins)
        bins = math.ceil((high - low + 1) / width)
        scale = scale._replace(low=low - 0.5, high=low - 0.5 + bins * width)
        ax.locator_params("x", integer=True, min_n_ticks=1)
    binned = partial(_binned, scale, bins)
    reduction = Reduction(lambda part, _: binned(part, None), SUM.merge, binned)
    (counts,) = summarise(values, reduction, axes)
    edges = np.linspace(scale.low, scale.high, bins + 1)
    ax.stairs(counts.item(), edges, fill=True)
    # On a logarithmic scale, one outlier shows beside a billion other values.
    ax.set(xlabel=scale.label, ylabel="count", yscale="log", ylim=(0.5, 2 * counts.item().max()))
    return ax


def _binned(scale: Scale, bins: int, values: NDArray, counts: NDArray | None) -> Summary:
    """A summary has one element here, so that element is the array of counts."""
    summary = np.empty((1,) * values.ndim, object)
    in_units = np.divide(real(values), scale.unit, dtype=np.float64)
    binned, _ = np.histogram(in_units, bins, (scale.low, scale.high), weights=counts)
    summary[(0,) * values.ndim] = binned
    return (summary,)
