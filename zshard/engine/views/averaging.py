"""The weighted mean of arrays, element by element."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from zshard.engine.array import Array, Cost
from zshard.engine.casting import widened
from zshard.engine.planner import ArraySource, cost_of
from zshard.engine.scratch import CACHED_ELEMENTS, NDArray, scratch_array
from zshard.engine.views.base import Rule, View, windows_in
from zshard.geometry.box import Box, Shape
from zshard.spec import dtypes
from zshard.spec.dtypes import DType

_SUM = np.dtype(np.float64)
_AT_ONCE = CACHED_ELEMENTS // 4  # rounding has several temporaries, which must all stay in cache


class Mean(View):
    """Of float or complex arrays of one shape and dtype. It has the last one's grid.

    The weights are positive, and must add up to at most 1, so that no sum overflows.
    """

    def __init__(self, name: str, inputs: Sequence[Array], weights: Sequence[float]) -> None:
        super().__init__(inputs, inputs[-1].grid, tuple(weights))
        self.name, self._weights = name, weights
        # The two parts of a complex number are averaged apart, so an infinity stays in its own.
        self._parts = 2 if self.dtype.family == "complex" else 1
        self._real = (
            dtypes.named(f"float{4 * self.dtype.itemsize}") if self._parts > 1 else self.dtype
        )

    def cut(self, box: Box, itemsize: int) -> Iterator[Box]:
        return windows_in(self.inputs[-1], box, max(itemsize, self._parts * _SUM.itemsize))

    def rules(self, window: Box) -> Iterator[Rule]:
        # A rule's inputs each take a buffer and an open file, so this one reads its own in turn.
        yield Rule(window, (), partial(self._average, window))

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        wanted = [box.shift(self.grid.box(position).offset) for box in boxes]
        return Cost.total(cost_of(array, wanted) for array in self.inputs)

    def _average(self, window: Box, out: NDArray) -> None:
        def read(array: Array, buffer: str) -> NDArray:
            data = ArraySource(array, array.dtype, buffer).fetch(window)
            return data.reshape(-1).view(self._real.carrier)

        result = read(self.inputs[0], "mean result")
        total = scratch_array("mean total", result.shape, _SUM)
        differs = scratch_array("mean differs", result.shape, np.dtype(bool))
        total[...], differs[...] = -0.0, False  # -0.0 is the zero that changes nothing when added
        parts = [part.slices for part in Box.whole(result.shape).split(_AT_ONCE)]
        for at, (array, weight) in enumerate(zip(self.inputs, self._weights, strict=True)):
            data = read(array, "mean term") if at else result
            with np.errstate(all="ignore"):
                for part in parts:
                    total[part] += np.multiply(widened(data[part], self._real), weight, dtype=_SUM)
                    differs[part] |= data[part] != result[part]
        with np.errstate(all="ignore"):
            for part in parts:
                mean = _rounded(total[part] / math.fsum(self._weights), self._real)
                # Where all agree, their bits stay. In float64, (x + x + x) / 3 is not always x.
                # Choosing by xor has no branches, and is several times as fast as np.where.
                result[part] ^= (result[part] ^ mean) * differs[part]
        out[...] = result.view(self.dtype.carrier).reshape(out.shape)


def _rounded(values: NDArray, dtype: DType) -> NDArray:
    """The bits of the nearest values that a dtype has."""
    if dtype.name in dtypes.EXTENSION_FLOATS:
        # ml_dtypes goes through float32, and so rounds twice. Rounding to odd makes that harmless.
        single = values.astype(np.float32)
        is_inexact, is_too_large = single != values, np.abs(single) > np.abs(values)
        values = ((single.view(np.uint32) - is_too_large) | is_inexact).view(np.float32)
    return values.astype(dtype.numpy).view(dtype.carrier)
