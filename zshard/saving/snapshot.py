"""Copying a state to host memory, so that training may change it during a background save."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from zshard.engine.buffers import HostBuffer, Source
from zshard.engine.pages import own_pages
from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.engine.scratch import WINDOW, NDArray
from zshard.geometry.box import Box, Shape
from zshard.handlers.shards import BufferPiece, LocalShards
from zshard.saving.capture import shards_in
from zshard.storage.posix import cores_per_rank

_ALIGNMENT = 64


class _Copy(NamedTuple):
    source: Source
    box: Box
    out: NDArray


class Snapshot:
    """Each `take` reuses the memory of the last, since fresh pages are slow to touch."""

    def __init__(self) -> None:
        self._memory: NDArray | None = None

    def take(self, tree: object) -> None:
        """Copy every tensor of a captured tree to host memory, and point the tree at the copies."""
        views: dict[Hashable, list[LocalShards]] = {}
        for shards in shards_in(tree):
            if shards.pieces:
                views.setdefault(shards.memory, []).append(shards)
        sizes = [_padded(shards, piece) for shards, *_ in views.values() for piece in shards.pieces]
        if self._memory is None or len(self._memory) < sum(sizes):
            self._memory = None  # freed first, so that there are never two
            self._memory = own_pages(sum(sizes))
        starts = itertools.accumulate(sizes, initial=0)
        copies: list[_Copy] = []
        for aliases in views.values():
            dtype, pieces = aliases[0].dtype, []
            assert dtype is not None
            for box, buffer, start in aliases[0].pieces:
                out = np.ndarray(box.size, dtype.carrier, self._memory, next(starts))
                copies += _windows(buffer, start, out)
                pieces.append(BufferPiece(box, HostBuffer(out, dtype), (0,) * out.ndim))
            for shards in aliases:
                shards.pieces = pieces
        batches = batched(copies, lambda copy: copy.out.nbytes, 8 * WINDOW)
        jobs = [Work(partial(_copy, batch), 0) for batch in batches]
        run("snapshot", jobs, threads=min(cores_per_rank(), 8))


def _padded(shards: LocalShards, piece: BufferPiece) -> int:
    assert shards.dtype is not None
    return -(-piece.box.volume * shards.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _windows(source: Source, start: Shape, out: NDArray) -> list[_Copy]:
    if 0 < out.nbytes <= WINDOW:
        return [_Copy(source, Box(start, out.shape), out)]
    boxes = Box.whole(out.shape).split(WINDOW // out.itemsize)
    return [_Copy(source, box.shift(start), out[box.slices]) for box in boxes]


def _copy(copies: list[_Copy], advance: Advance) -> None:
    for source, box, out in copies:
        if out.dtype.kind == "u":
            np.positive(source.fetch(box), out=out)  # vector stores: a tenth faster than memcpy
        else:
            out[...] = source.fetch(box)
