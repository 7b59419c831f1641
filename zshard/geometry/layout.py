"""How a mesh splits a tensor: the one description behind DTensors and `Sharding` rules."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid

Span = tuple[int, int]


class Cut(NamedTuple):
    """Divide a dim into parts, split each part over mesh axes, and keep one piece of each.

    `parts` is a number of parts, sized by torch.chunk's rule, or their sizes.
    """

    axes: Shape
    parts: int | Shape = 1


class ShardPiece(NamedTuple):
    """A box of the global tensor, and where it starts in a rank's local tensor."""

    box: Box
    local: Shape


class Shard(NamedTuple):
    shape: Shape
    pieces: tuple[ShardPiece, ...]

    @staticmethod
    @lru_cache(maxsize=256)
    def whole(shape: Shape) -> Shard:
        return _shard(Layout((), ((),) * len(shape)), shape, ())


class Layout(NamedTuple):
    """A mesh's shape, and for each dim of a tensor the cuts that split it, outermost first."""

    mesh: Shape
    cuts: tuple[tuple[Cut, ...], ...]

    @property
    def replica_axes(self) -> Shape:
        splitting = {axis for cuts in self.cuts for cut in cuts for axis in cut.axes}
        return tuple(axis for axis in range(len(self.mesh)) if axis not in splitting)

    def shard(self, shape: Shape, coordinate: Shape) -> Shard:
        """What the rank at a mesh coordinate holds."""
        return _shard(self, shape, coordinate)

    def grid(self, shape: Shape) -> Grid:
        return _grid(self, shape)


@lru_cache(maxsize=4096)
def _shard(layout: Layout, shape: Shape, coordinate: Shape) -> Shard:
    dims = [
        _spans(length, cuts, layout.mesh, coordinate)
        for length, cuts in zip(shape, layout.cuts, strict=True)
    ]
    placed = [list(zip(spans, _running_starts(spans), strict=False)) for spans in dims]
    pieces = tuple(
        ShardPiece(
            Box(tuple(span[0] for span, _ in corner), tuple(span[1] for span, _ in corner)),
            tuple(local for _, local in corner),
        )
        for corner in itertools.product(*placed)
    )
    return Shard(tuple(sum(length for _, length in spans) for spans in dims), pieces)


@lru_cache(maxsize=1024)
def _grid(layout: Layout, shape: Shape) -> Grid:
    boundaries = []
    for length, cuts in zip(shape, layout.cuts, strict=True):
        axes = {axis for cut in cuts for axis in cut.axes}
        varying = Box.whole([size if axis in axes else 1 for axis, size in enumerate(layout.mesh)])
        boundaries.append(
            {start for at in varying.points() for start, _ in _spans(length, cuts, layout.mesh, at)}
        )
    return Grid.from_cuts(shape, boundaries)


def _spans(length: int, cuts: tuple[Cut, ...], mesh: Shape, coordinate: Shape) -> list[Span]:
    """The non-empty (start, length) runs of one dim that a coordinate holds, in local order."""
    spans = [(0, length)] if length else []
    for cut in cuts:
        kept: list[Span] = []
        for part in _parts(cut, sum(size for _, size in spans)):
            for axis in cut.axes:
                part = _chunk(part, mesh[axis], coordinate[axis])
            for start, size in _to_global(spans, part):
                if kept and sum(kept[-1]) == start:
                    kept[-1] = (kept[-1][0], kept[-1][1] + size)
                else:
                    kept.append((start, size))
        spans = kept
    return spans


def _parts(cut: Cut, length: int) -> list[Span]:
    if isinstance(cut.parts, int):
        return [_chunk((0, length), cut.parts, index) for index in range(cut.parts)]
    return list(zip(itertools.accumulate(cut.parts, initial=0), cut.parts, strict=False))


def _chunk(span: Span, count: int, index: int) -> Span:
    """Part `index` of `count` by torch.chunk's rule: equal parts, then a short one, then none."""
    start, length = span
    step = -(-length // count)
    skipped = min(index * step, length)
    return start + skipped, min(step, length - skipped)


def _running_starts(spans: list[Span]) -> Iterator[int]:
    return itertools.accumulate((length for _, length in spans), initial=0)


def _to_global(spans: list[Span], local: Span) -> Iterator[Span]:
    for (start, length), at in zip(spans, _running_starts(spans), strict=False):
        low, high = max(at, local[0]), min(at + length, sum(local))
        if low < high:
            yield start + low - at, high - low
