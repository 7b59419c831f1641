"""How a chunk divides into bands of tiles. Arithmetic on shapes, with no I/O."""

from __future__ import annotations

from functools import lru_cache

from zshard.engine.records import Band, Window, WritePattern
from zshard.engine.scratch import WINDOW
from zshard.geometry.box import Box, Shape, flat_index
from zshard.spec.chunk import Tiling


@lru_cache(maxsize=64)
def write_pattern(tiling: Tiling, shape: Shape, compression: str | None) -> WritePattern:
    """For a chunk that holds `shape` of its array. Whatever more its tiles cover is padding."""
    chunk = Box.whole(shape)

    def band(tiles: Box) -> Band:
        boxes = tiles.scale(tiling.tile).split(WINDOW // tiling.itemsize)
        numbers = [flat_index(tile, tiling.counts) for tile in tiles.points()]
        return Band(tiles.size, numbers, [Window(box.size, box.intersect(chunk)) for box in boxes])

    bands = Box.whole(tiling.stored).split(WINDOW // tiling.tile_bytes)
    return WritePattern(tiling, shape, list(map(band, bands)), compression)
