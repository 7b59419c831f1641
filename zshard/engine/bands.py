"""A chunk in bands of tiles, and a band's rows turned into tiles that lie end to end."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from zshard.engine.scratch import WINDOW, NDArray, scratch_array
from zshard.geometry.box import Box, Shape, flat_index, row_major_strides
from zshard.spec.array_spec import ArraySpec
from zshard.spec.chunk import Tiling, tiling_of

IN_CACHE_BYTES = 1 << 20


class Piece(NamedTuple):
    """At most a window of a band."""

    size: Shape
    held: Box  # in the array, without the padding


class Band(NamedTuple):
    """Consecutive tiles, which a row-major source delivers in one read."""

    counts: Shape
    numbers: list[int]
    pieces: list[Piece]  # several only where one tile is larger than a window


@lru_cache(maxsize=64)  # a model repeats its shapes
def bands(spec: ArraySpec, position: Shape) -> list[Band]:
    tiling, chunk = tiling_of(spec, position), spec.grid.box(position)

    def band(tiles: Box) -> Band:
        boxes = tiles.scale(tiling.tile).shift(chunk.offset).split(WINDOW // tiling.itemsize)
        numbers = [flat_index(tile, tiling.counts) for tile in tiles.points()]
        return Band(tiles.size, numbers, [Piece(box.size, box.intersect(chunk)) for box in boxes])

    return list(map(band, Box.whole(tiling.stored).split(WINDOW // tiling.tile_bytes)))


@lru_cache(maxsize=64)
def blocks_of(tiling: Tiling) -> list[slice]:
    return [slice(at, at + tiling.block) for at in range(0, tiling.tile_bytes, tiling.block)]


@lru_cache(maxsize=1024)
def steps_of(counts: Shape, tiling: Tiling) -> list[tuple[Shape, tuple[Any, ...]]]:
    """A band in parts that stay in the CPU's cache: each one's count of tiles, and its slices."""
    most = max(IN_CACHE_BYTES // tiling.tile_bytes, *counts[-1:], 1)
    return [(part.size, part.scale(tiling.tile).slices) for part in Box.whole(counts).split(most)]


@lru_cache(maxsize=1024)
def _tiles_in_turn(counts: Shape, tiling: Tiling, spacing: int) -> tuple[Shape, Shape]:
    """The shape and strides that show tiles, `spacing` bytes apart, in the order of their band."""
    between = row_major_strides(counts, spacing)
    within = row_major_strides(tiling.tile, tiling.itemsize)
    shape = tuple(length for pair in zip(counts, tiling.tile, strict=True) for length in pair)
    return shape, tuple(step for pair in zip(between, within, strict=True) for step in pair)


def lay_out(data: NDArray, counts: Shape, tiling: Tiling, space: NDArray, spacing: int) -> None:
    """Copy a band so that its tiles lie one after another, `spacing` bytes apart."""
    if counts and counts[-1] > 1:
        # NumPy gathers a strip at a time, which from main memory is half as fast as this detour.
        cached = scratch_array("band", data.shape, data.dtype)
        cached[...] = data
        data = cached
    shape, strides = _tiles_in_turn(counts, tiling, spacing)
    np.ndarray(shape, data.dtype, space, 0, strides)[...] = data.reshape(shape)
