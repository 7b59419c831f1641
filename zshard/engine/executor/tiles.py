"""Copying a band's rows into tiles that lie end to end."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from zshard.engine.scratch import NDArray, scratch_array
from zshard.geometry.box import Box, Shape, Slices, row_major_strides
from zshard.spec.chunk import Tiling

IN_CACHE_BYTES = 1 << 20


class Slab(NamedTuple):
    """Whole rows of a band's tiles, few enough to stay in the CPU's cache."""

    counts: Shape
    slices: Slices


@lru_cache(maxsize=1024)
def slabs_of(counts: Shape, tiling: Tiling) -> list[Slab]:
    most = max(IN_CACHE_BYTES // tiling.tile_bytes, *counts[-1:], 1)
    parts = Box.whole(counts).split(most)
    return [Slab(part.size, part.scale(tiling.tile).slices) for part in parts]


@lru_cache(maxsize=64)
def blocks_of(tiling: Tiling) -> list[slice]:
    return [slice(at, at + tiling.block) for at in range(0, tiling.tile_bytes, tiling.block)]


@lru_cache(maxsize=1024)
def _as_rows(counts: Shape, tiling: Tiling, spacing: int) -> tuple[Shape, Shape]:
    """The shape and strides under which tiles, `spacing` bytes apart, read as rows."""
    between = row_major_strides(counts, spacing)
    within = row_major_strides(tiling.tile, tiling.itemsize)
    shape = tuple(length for pair in zip(counts, tiling.tile, strict=True) for length in pair)
    return shape, tuple(step for pair in zip(between, within, strict=True) for step in pair)


def lay_out(data: NDArray, counts: Shape, tiling: Tiling, space: NDArray, spacing: int) -> None:
    """Copy rows into `space` as tiles that start `spacing` bytes apart."""
    if counts and counts[-1] > 1:
        # NumPy gathers a strip at a time, which from main memory is half as fast as this detour.
        cached = scratch_array("band", data.shape, data.dtype)
        cached[...] = data
        data = cached
    shape, strides = _as_rows(counts, tiling, spacing)
    np.ndarray(shape, data.dtype, space, 0, strides)[...] = data.reshape(shape)
