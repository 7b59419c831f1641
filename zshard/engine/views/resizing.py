"""An array cut or padded to another shape."""

from __future__ import annotations

import numpy as np

from zshard.engine.array import Array, Cost
from zshard.engine.records import Compute
from zshard.engine.scratch import NDArray
from zshard.engine.views.rearranged import concatenated, narrowed
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid


def resized(array: Array, shape: Shape) -> Array:
    """The corner that the two shapes share, and zeros for the rest."""
    for dim, length in enumerate(shape):
        if length <= array.shape[dim]:
            array = narrowed(array, dim, 0, length)
        else:
            rest = Box.whole(array.shape).along(dim, 0, length - array.shape[dim])
            array = concatenated([array, Zeros(array, rest.size)], dim)
    return array


class Zeros(Array):
    has_checksums = True  # it reads nothing that could be damaged

    def __init__(self, like: Array, shape: Shape) -> None:
        grid = Grid.regular(shape, shape)
        super().__init__(like.name, like.store, like.dtype, grid, like.framework)
        self.token = f"zeros {like.dtype.name} {shape}"

    def resolve(self, position: Shape, box: Box) -> Compute:
        return Compute(_clear, (), box.size, self.dtype.itemsize)

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        return Cost(0, 0)


def _clear(out: NDArray) -> None:
    out[...] = np.zeros((), out.dtype)
