"""Views that move whole boxes: transposing, narrowing and joining. Dims are counted from 0."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from zshard.engine.array import Array
from zshard.engine.views.base import Input, Rule, Shifting, View, windows_in
from zshard.engine.views.reshaping import reshaped
from zshard.errors import MismatchError
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid


def transposed(array: Array, axes: Sequence[int]) -> Array:
    """Dim `i` of the result is dim `axes[i]` of the array."""
    dims = list(range(len(array.shape)))
    if sorted(axes) != dims:
        raise MismatchError(
            f"transposing {array.name!r}, of shape {array.shape}, takes each of its dims once, in "
            f"their new order, as in NumPy; got {tuple(axes)}"
        )
    return array if list(axes) == dims else _Transposed(array, tuple(axes))


def narrowed(array: Array, dim: int, start: int, length: int) -> Array:
    if not 0 <= start <= start + length <= array.shape[dim]:
        raise MismatchError(
            f"{array.name!r} has {array.shape[dim]:,} elements along dim {dim}, so it has no "
            f"{length:,} from {start:,}"
        )
    box = Box.whole(array.shape).along(dim, start, length)
    return array if box.size == array.shape else _Narrowed(array, box)


def named(array: Array, name: str) -> Array:
    """The same elements under another name."""
    view = _Narrowed(array, Box.whole(array.shape))
    view.name = name
    return view


def concatenated(arrays: Sequence[Array], dim: int) -> Array:
    _require_alike(arrays, dim)
    if len(arrays) == 1:
        return arrays[0]
    # Joining tensors one at a time, in a loop, makes one view and not a chain.
    groups = (a.inputs if isinstance(a, _Concatenated) and a.dim == dim else [a] for a in arrays)
    return _Concatenated([each for group in groups for each in group], dim)


def stacked(arrays: Sequence[Array], dim: int) -> Array:
    _require_alike(arrays, None)
    shape = arrays[0].shape
    return concatenated([reshaped(each, (*shape[:dim], 1, *shape[dim:])) for each in arrays], dim)


def _require_alike(arrays: Sequence[Array], except_along: int | None) -> None:
    def outline(array: Array) -> list[int | None]:
        return [None if dim == except_along else n for dim, n in enumerate(array.shape)]

    first = arrays[0]
    for other in arrays:
        if other.dtype != first.dtype:
            raise MismatchError(
                f"cannot join {first.name!r}, which is {first.dtype.name}, and {other.name!r}, "
                f"which is {other.dtype.name}; give them one dtype with astype()"
            )
        if outline(other) != outline(first):
            along = "" if except_along is None else f" along dim {except_along}"
            raise MismatchError(
                f"cannot join {first.name!r}, of shape {first.shape}, and {other.name!r}, of shape "
                f"{other.shape}{along}"
            )


def _permuted(box: Box, axes: Shape) -> Box:
    return Box(tuple(box.offset[dim] for dim in axes), tuple(box.size[dim] for dim in axes))


class _Transposed(View):
    def __init__(self, array: Array, axes: Shape) -> None:
        shape = tuple(array.shape[dim] for dim in axes)
        super().__init__([array], Grid(shape, tuple(array.grid.starts[dim] for dim in axes)), axes)
        self._axes, self._back = axes, tuple(map(axes.index, range(len(axes))))

    def cut(self, box: Box, itemsize: int) -> Iterator[Box]:
        for window in windows_in(self.inputs[0], _permuted(box, self._back), itemsize):
            yield _permuted(window, self._axes)

    def rules(self, window: Box) -> Iterator[Rule]:
        source = Input(self.inputs[0], _permuted(window, self._back))
        yield Rule(window, (source,), axes=self._back)


class _Narrowed(Shifting):
    def __init__(self, array: Array, box: Box) -> None:
        name = array.name
        if isinstance(array, _Narrowed):
            box = box.shift(array._origin)
            (array,) = array.inputs
        cuts = [
            [at - start for at in starts if start < at < stop]
            for starts, start, stop in zip(array.grid.starts, box.offset, box.stop, strict=True)
        ]
        super().__init__([array], Grid.from_cuts(box.size, cuts), box)
        self.name = name
        self._origin: Shape = box.offset

    def input_of(self, box: Box) -> Input:
        return Input(self.inputs[0], box.shift(self._origin))


class _Concatenated(Shifting):
    """Its grid is cut between the inputs, so a chunk always lies within one of them."""

    def __init__(self, arrays: Sequence[Array], dim: int) -> None:
        *starts, length = itertools.accumulate((each.shape[dim] for each in arrays), initial=0)
        shape = Box.whole(arrays[0].shape).along(dim, 0, length).size
        cuts: list[set[int]] = [set() for _ in shape]
        for array, start in zip(arrays, starts, strict=True):
            for each, own in enumerate(array.grid.starts):
                cuts[each].update(at + start * (each == dim) for at in own)
        super().__init__(list(arrays), Grid.from_cuts(shape, cuts), dim)
        self.dim, self._starts = dim, starts

    def input_of(self, box: Box) -> Input:
        dim = self.dim
        number = bisect_right(self._starts, box.offset[dim]) - 1
        within = box.along(dim, box.offset[dim] - self._starts[number], box.size[dim])
        return Input(self.inputs[number], within)
