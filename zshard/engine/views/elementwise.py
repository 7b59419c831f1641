"""Views whose every element is computed from the same element of an array."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from zshard.engine.array import Array
from zshard.engine.casting import can_cast, cast
from zshard.engine.views.base import Input, Rule, View, windows_in
from zshard.errors import MismatchError
from zshard.geometry.box import Box
from zshard.spec.dtypes import DType


def converted(array: Array, dtype: DType) -> Array:
    if dtype == array.dtype:
        return array
    if not can_cast(array.dtype, dtype):
        raise MismatchError(
            f"{array.name!r} is stored as {array.dtype.name}, which does not cast to {dtype.name}"
        )
    return Elementwise(array, partial(cast, array.name, array.dtype, dtype), "cast", dtype)


class Elementwise(View):
    """`function(data, out)` gets carrier arrays of one shape, and may change `data`."""

    def __init__(
        self, array: Array, function: Callable[..., None], settings: object, dtype: DType
    ) -> None:
        super().__init__([array], array.grid, settings, dtype)
        self._function = function

    def cut(self, box: Box, itemsize: int) -> Iterator[Box]:
        return windows_in(self.inputs[0], box, itemsize)

    def rules(self, window: Box) -> Iterator[Rule]:
        yield Rule(window, (Input(self.inputs[0], window),), self._function)
