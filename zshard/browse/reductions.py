"""NumPy's reductions, with their arguments, over a stored array."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from zshard.browse.indexing import read_index
from zshard.engine import reducing
from zshard.engine.array import Array
from zshard.engine.casting import widened
from zshard.engine.reducing import Axes, Moments, in_double, summarise
from zshard.engine.scratch import NDArray
from zshard.errors import MismatchError, UnsupportedValueError

Axis: TypeAlias = int | tuple[int, ...] | None
Statistic: TypeAlias = Literal["sum", "mean", "std", "var", "min", "max"]


def reduce(
    array: Array,
    statistic: Statistic,
    axis: Axis,
    dtype: DTypeLike | None,
    out: NDArray | None,
    keepdims: bool,
    options: Mapping[str, object],
    ddof: float = 0,
) -> object:
    """A float `dtype`, or that of `out`, is only the result's: the arithmetic is in float64."""
    is_opaque = array.dtype.family == "opaque"
    if is_opaque and array.dtype.in_torch:
        raise UnsupportedValueError(
            f"{array.name!r} is {array.dtype.name}, which NumPy shows only as bits, so it has no "
            f"{statistic}; load it with torch"
        )
    if dtype is not None and (is_opaque or np.dtype(dtype).kind in "biuO"):
        options = {**options, "dtype": dtype}  # NumPy converts each element first
    if options or is_opaque or not array.shape or not array.nbytes:
        options = {**options, "ddof": ddof} if ddof else options
        compute = getattr(_in_memory(array), statistic)
        result = np.asarray(compute(axis=axis, keepdims=keepdims, **options))
    else:
        ndim = len(array.shape)
        axes = tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)
        result = _streamed(array, statistic, axes, ddof)
        result = result if keepdims else result.squeeze(axes)
    if dtype is not None:
        result = result.astype(dtype)
    if out is None:
        return result[()]
    if out.shape != result.shape:
        raise MismatchError(f"out= has shape {out.shape}, but the result has {result.shape}")
    np.copyto(out, result, casting="unsafe")
    return out


def _in_memory(array: Array) -> NDArray:
    values = np.asarray(read_index(array, ..., array.dtype))
    return values if array.dtype.family == "opaque" else in_double(widened(values, array.dtype))


def _streamed(array: Array, statistic: Statistic, axes: Axes, ddof: float) -> NDArray:
    count = math.prod(array.shape[dim] for dim in axes)
    if statistic in ("min", "max"):
        (extreme,) = summarise(array, reducing.MIN if statistic == "min" else reducing.MAX, axes)
        return extreme
    with np.errstate(all="ignore"):
        if statistic in ("std", "var"):
            squares = Moments(*summarise(array, reducing.MOMENTS, axes)).squares
            variance = squares / max(count - ddof, 0)
            return np.sqrt(variance) if statistic == "std" else variance
        (total,) = summarise(array, reducing.SUM, axes)
        if statistic == "mean":
            return np.asarray(total / count, np.float64 if total.dtype == object else None)
    if total.dtype == object:
        with suppress(OverflowError):  # a sum that 64 bits cannot hold stays a Python integer
            return total.astype(np.uint64 if array.dtype.numpy.kind == "u" else np.int64)
    return total
