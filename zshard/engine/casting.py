"""Casts that refuse to lose a value."""

import numpy as np

from zshard.engine.scratch import CACHED_ELEMENTS, NDArray
from zshard.errors import MismatchError
from zshard.geometry.box import Box
from zshard.spec.dtypes import EXTENSION_FLOATS, DType


def can_cast(source: DType, target: DType) -> bool:
    if source == target:
        return True
    if source.family in ("bool", "int"):
        return target.family in ("bool", "int", "float")
    return source.family == target.family != "opaque"


def widened(data: NDArray, dtype: DType) -> NDArray:
    """Carrier data as numbers that NumPy computes with natively."""
    values = data.view(dtype.numpy)
    return values.astype(np.float32) if dtype.name in EXTENSION_FLOATS else values


def cast(name: str, source: DType, target: DType, data: NDArray, out: NDArray) -> None:
    """Cast between carrier arrays. Floats may round, but not overflow; integers stay exact."""
    for box in Box.whole(data.shape).split(CACHED_ELEMENTS):
        with np.errstate(all="ignore"):
            before = widened(data[box.slices], source)
            result = before.astype(target.numpy)
            lost = _lost(before, widened(result, target), source)
        if lost.any():
            raise MismatchError(
                f"{name!r} holds {before[lost].flat[0]}, which does not fit {target.name}; "
                f"use a wider dtype, such as the stored {source.name}"
            )
        out[box.slices] = result.view(target.carrier)


def _lost(before: NDArray, after: NDArray, source: DType) -> NDArray:
    if source.family in ("bool", "int"):
        # The way back finds rounding, and the comparison finds wrapping.
        return np.asarray((after.astype(before.dtype) != before) | (after != before))
    if np.isfinite(after).all():
        return np.zeros((), bool)
    return np.asarray((np.isinf(before) != np.isinf(after)) | (np.isnan(before) != np.isnan(after)))
