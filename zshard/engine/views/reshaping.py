"""Reshaping, as merging each group of dims into one and then dividing that anew.

The groups are as small as both shapes allow. So a dim that a reshape leaves alone is a group of
its own, and a slice along it stays a slice of the stored array.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from operator import mul

from numpy.lib.stride_tricks import as_strided

from zshard.engine.array import Array
from zshard.engine.read_patterns import GAP_BYTES
from zshard.engine.scratch import WINDOW, NDArray
from zshard.engine.views.base import Input, Rule, View, windows_in
from zshard.errors import MismatchError
from zshard.geometry.box import Box, Shape, boxes_of_flat_range, flat_index, row_major_strides
from zshard.geometry.grid import Grid
from zshard.spec import limits

Groups = tuple[Shape, ...]  # a shape, divided into runs of dims


def reshaped(array: Array, shape: Shape) -> Array:
    """The same elements in row-major order."""
    if min(shape, default=0) < 0 or math.prod(shape) != math.prod(array.shape):
        raise MismatchError(f"cannot reshape {array.name!r} from {array.shape} to {shape}")
    if len(shape) > limits.DIMS:
        raise MismatchError(f"a tensor has at most {limits.DIMS} dims, not {len(shape)}")
    if shape == array.shape:
        return array
    ends = {*itertools.accumulate(shape, mul)} & {*itertools.accumulate(array.shape, mul)}
    bounds = sorted(ends - {1}) if math.prod(shape) else []
    before, after = _grouped(array.shape, bounds), _grouped(shape, bounds)
    merged = array if _is_flat(before) else _Merged(array, before)
    return merged if _is_flat(after) else _Divided(merged, after)


def _grouped(shape: Shape, bounds: list[int]) -> Groups:
    """Start a new group wherever the dims so far multiply to one of the bounds, but the last."""
    groups: list[list[int]] = [[]]
    for length, volume in zip(shape, itertools.accumulate(shape, mul), strict=True):
        groups[-1].append(length)
        if length != 1 and volume in bounds[:-1]:
            groups.append([])
    return tuple(map(tuple, groups))


def _is_flat(groups: Groups) -> bool:
    return all(len(group) == 1 for group in groups)


def _by_group(groups: Groups, box: Box) -> Iterator[tuple[Shape, Box]]:
    at = 0
    for group in groups:
        dims = slice(at, at := at + len(group))
        yield group, Box(box.offset[dims], box.size[dims])


def _cover(groups: Groups, box: Box) -> Box:
    """The least box of the merged dims that holds a box."""
    firsts, sizes = [], []
    for group, part in _by_group(groups, box):
        firsts.append(flat_index(part.offset, group))
        sizes.append(flat_index(tuple(length - 1 for length in part.size), group) + 1)
    return Box(tuple(firsts), tuple(sizes))


def _boxes(groups: Groups, merged: Box) -> Iterator[Box]:
    """The boxes that make up a box of the merged dims."""
    for parts in itertools.product(*map(boxes_of_flat_range, groups, merged.offset, merged.stop)):
        yield Box(sum((part.offset for part in parts), ()), sum((part.size for part in parts), ()))


def _outermost(group: Shape) -> int:
    return next((dim for dim, length in enumerate(group) if length > 1), 0)


class _Merged(View):
    def __init__(self, array: Array, groups: Groups) -> None:
        cuts, at = [], 0
        for group in groups:
            dim = _outermost(group)
            starts = array.grid.starts[at + dim] if group else ()
            cuts.append([start * math.prod(group[dim + 1 :]) for start in starts])
            at += len(group)
        super().__init__([array], Grid.from_cuts(tuple(map(math.prod, groups)), cuts), groups)
        self._groups = groups
        self._only_squeezes = all(math.prod(group) == max(group, default=1) for group in groups)

    def cut(self, box: Box, itemsize: int) -> Iterator[Box]:
        if not self._only_squeezes:
            yield from box.split(WINDOW // itemsize)
            return
        (source,) = _boxes(self._groups, box)
        for window in windows_in(self.inputs[0], source, itemsize):
            yield _cover(self._groups, window)

    def rules(self, window: Box) -> Iterator[Rule]:
        for source in _boxes(self._groups, window):
            yield Rule(_cover(self._groups, source), (Input(self.inputs[0], source),))


class _Divided(View):
    def __init__(self, array: Array, groups: Groups) -> None:
        cuts: list[list[int]] = []
        for group, starts in zip(groups, array.grid.starts, strict=True):
            outermost = _outermost(group)
            for dim, row in enumerate(row_major_strides(group)):
                on_rows = (at // row for at in starts if at % row == 0)
                cuts.append(list(on_rows) if dim == outermost and row else [])
        super().__init__([array], Grid.from_cuts(sum(groups, ()), cuts), groups)
        self._groups = groups

    def cut(self, box: Box, itemsize: int) -> Iterator[Box]:
        for window in windows_in(self.inputs[0], _cover(self._groups, box), itemsize):
            parts = (part.intersect(box) for part in _boxes(self._groups, window))
            yield from (part for part in parts if part.volume)

    def rules(self, window: Box) -> Iterator[Rule]:
        """A window with gaps in the input is read over them if they are short, or else in runs."""
        cover = _cover(self._groups, window)
        source, spare = (Input(self.inputs[0], cover),), cover.volume - window.volume
        if not spare:
            yield Rule(window, source)
            return
        dims = list(self._dims_with_gaps(window))
        if spare * self.dtype.itemsize <= GAP_BYTES * math.prod(window.size[d] for d in dims):
            yield Rule(window, source, partial(_pick, self._groups))
            return
        for at in range(window.offset[dims[0]], window.stop[dims[0]]):
            yield from self.rules(window.along(dims[0], at, 1))

    def _dims_with_gaps(self, box: Box) -> Iterator[int]:
        """Those along which each index starts a new run in the input."""
        at = 0
        for group, part in _by_group(self._groups, box):
            for dim, length in enumerate(part.size):
                if length > 1 and part.size[dim + 1 :] != group[dim + 1 :]:
                    yield at + dim
            at += len(group)


def _pick(groups: Groups, cover: NDArray, out: NDArray) -> None:
    strides = sum(map(row_major_strides, groups, cover.strides), ())
    out[...] = as_strided(cover, out.shape, strides)
