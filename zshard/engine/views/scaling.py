"""A quantized array's values: each code times the scale of the block that it lies in."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from zshard.engine.array import Array
from zshard.engine.casting import cast, widened
from zshard.engine.scratch import CACHED_ELEMENTS, NDArray
from zshard.engine.views.base import Input, Rule, View, windows_in
from zshard.errors import MismatchError
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.spec import dtypes
from zshard.spec.dtypes import DType

FLOAT4 = dtypes.named("float4_e2m1fn_x2")
EXPONENT = dtypes.named("float8_e8m0fnu")


class Scaled(View):
    """`codes` are float8, or bytes that each hold two float4 along the last dim, low half first.

    `scales` has one element for each `block` of values. Bytes there are biased exponents of 2.
    """

    def __init__(self, codes: Array, scales: Array, block: Shape, dtype: DType) -> None:
        self._codes = codes.dtype if codes.dtype.is_float8 else FLOAT4
        self._scales = scales.dtype if scales.dtype.family == "float" else EXPONENT
        self._block = block
        self._per_byte = (
            (1,) * len(block) if codes.dtype.is_float8 else (1,) * len(block[1:]) + (2,)
        )
        cuts = [
            [at * count for at in starts]
            for starts, count in zip(codes.grid.starts, self._per_byte, strict=True)
        ]
        grid = Grid.from_cuts(Box.whole(codes.shape).scale(self._per_byte).size, cuts)
        super().__init__([codes, scales], grid, block, dtype)

    def cut(self, box: Box, itemsize: int) -> Iterator[Box]:
        for_a_byte = max(itemsize, self._scales.itemsize) * max(self._per_byte, default=1)
        for window in windows_in(self.inputs[0], box.tiles(self._per_byte), for_a_byte):
            yield window.scale(self._per_byte).intersect(box)

    def rules(self, window: Box) -> Iterator[Rule]:
        codes, scales = self.inputs
        inputs = (
            Input(codes, window.tiles(self._per_byte)),
            Input(scales, window.tiles(self._block)),
        )
        yield Rule(window, inputs, partial(self._multiply, window))

    def _multiply(self, window: Box, codes: NDArray, scales: NDArray, out: NDArray) -> None:
        is_wide = 8 in (self.dtype.itemsize, self._scales.itemsize)
        wide = dtypes.named("float64" if is_wide else "float32")
        table = _values_of(self._codes).astype(wide.numpy)
        for part in Box.whole(window.size).split(CACHED_ELEMENTS):
            box = part.shift(window.offset)
            values = self._decoded(table, _within(codes, window, box, self._per_byte), box)
            factors = widened(_within(scales, window, box, self._block), self._scales)
            try:
                with np.errstate(all="ignore", over="raise"):
                    values *= self._spread(factors, box)
            except FloatingPointError:
                raise MismatchError(
                    f"{self.name!r} times its scale does not fit {wide.name}; use float64"
                ) from None
            cast(self.name, wide, self.dtype, values.view(wide.carrier), out[part.slices])

    def _decoded(self, table: NDArray, codes: NDArray, box: Box) -> NDArray:
        values = np.asarray(table.take(codes, axis=0))
        if self._codes != FLOAT4:
            return values
        skipped = box.offset[-1] % 2
        return values.reshape(*box.size[:-1], -1)[..., skipped : skipped + box.size[-1]]

    def _spread(self, scales: NDArray, box: Box) -> NDArray:
        """The scales of the blocks that a box touches, so that they broadcast over it."""
        for dim in reversed(range(scales.ndim)):
            if scales.shape[dim] > 1:
                blocks = np.arange(box.offset[dim], box.stop[dim]) // self._block[dim]
                scales = scales.take(blocks - blocks[0], axis=dim)
        return scales


def _within(data: NDArray, window: Box, box: Box, block: Shape) -> NDArray:
    """Of data with an element for each block that a window touches, that which a box touches."""
    return data[box.tiles(block).relative_to(window.tiles(block).offset).slices]


@cache
def _values_of(dtype: DType) -> NDArray:
    """What each byte stands for. Looking that up is several times as fast as ml_dtypes' cast."""
    every = np.arange(256, dtype=np.uint8)
    if dtype != FLOAT4:
        return widened(every, dtype)
    import ml_dtypes

    halves = np.stack([every & 15, every >> 4], axis=-1)
    return np.asarray(halves.view(ml_dtypes.float4_e2m1fn), np.float32)
