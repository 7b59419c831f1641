"""The writer's choice of tiles and blocks. Readers follow what was written, so this may change."""

import math
from functools import lru_cache

import numpy as np

from zshard.geometry.box import Shape
from zshard.geometry.grid import Grid
from zshard.spec import limits
from zshard.spec.array_spec import ArraySpec
from zshard.spec.dtypes import DType

_STRIPS = 8
_STRIP_BYTES = 256
_SMALL_TENSOR = 64 << 10
_TILE_SMALLEST, _TILE_LOW, _TILE_HIGH = 8 << 10, 128 << 10, 256 << 10
_BETTER_THAN_BARE = 16 << 10
_BLOCKS_PER_TENSOR = 64
_BLOCK_LOW, _BLOCK_HIGH = 4 << 10, 128 << 10


@lru_cache(maxsize=1024)
def choose_spec(dtype: DType, grid: Grid, compression: str | None) -> ArraySpec:
    tile = _regular_tile(dtype.itemsize, grid)
    regular = tile is not None
    if not regular:
        tile = _rectilinear_tile(dtype.itemsize, grid)
    tile_bytes = math.prod(tile or ()) * dtype.itemsize
    if compression and tile and tile_bytes <= limits.COMPRESSED_TILE_BYTES and dtype.itemsize < 256:
        return ArraySpec(dtype, grid, regular, tile, tile_bytes, compression)
    return ArraySpec(dtype, grid, regular, tile, _block(dtype.itemsize, grid.shape, tile), None)


def _regular_tile(itemsize: int, grid: Grid) -> Shape | None:
    """None if the grid is not regular, or if padding its last chunks would waste much space."""
    if grid.steps is None:
        return None
    nbytes = math.prod(grid.shape) * itemsize
    if nbytes <= _SMALL_TENSOR:
        return grid.steps
    # Tiles that also divide the short last chunk need no padding.
    exact = tuple(map(math.gcd, grid.steps, grid.shape))
    for unit in (grid.steps, exact):
        tile = _tile(itemsize, grid.shape, unit, _TILE_SMALLEST)
        padded = math.prod(-(-n // edge) * edge for n, edge in zip(grid.shape, tile, strict=True))
        tidy = padded * itemsize - nbytes <= max(_SMALL_TENSOR, nbytes // 16)
        if tidy and (unit == grid.steps or math.prod(tile) * itemsize >= _STRIP_BYTES):
            return tile
    return None


def _rectilinear_tile(itemsize: int, grid: Grid) -> Shape | None:
    unit = tuple(math.gcd(*grid.edges(dim)) for dim in range(len(grid.shape)))
    tile = _tile(itemsize, grid.shape, unit, _BETTER_THAN_BARE)
    return tile if math.prod(tile) * itemsize >= _BETTER_THAN_BARE else None


def _tile(itemsize: int, shape: Shape, unit: Shape, smallest: int) -> Shape:
    """A tile whose edges divide `unit`, with no strip so narrow that it is under `smallest`."""
    edges = list(unit)
    if len(shape) >= 2:
        edges[-1] = _strip_width(itemsize, shape[-1], unit, smallest)
    nbytes = itemsize
    for dim in reversed(range(len(edges))):
        stacked = dim < len(edges) - 2
        edges[dim] = 1 if stacked and nbytes >= _TILE_LOW else _height(edges[dim], nbytes)
        nbytes *= edges[dim]
    return tuple(edges)


def _strip_width(itemsize: int, width: int, unit: Shape, smallest: int) -> int:
    narrowest = max(_STRIP_BYTES, smallest / math.prod(unit[:-1])) / itemsize
    ideal = max(width / _STRIPS, narrowest)
    widths = [d for d in _divisors(unit[-1]) if d >= max(narrowest, ideal / 4)] or [unit[-1]]
    return min(widths, key=lambda candidate: abs(math.log(candidate / ideal)))


def _height(edge: int, row_bytes: int) -> int:
    if edge * row_bytes <= _TILE_HIGH:
        return edge
    heights = [d for d in _divisors(edge) if d * row_bytes >= _TILE_LOW]
    return max((d for d in heights if d * row_bytes <= _TILE_HIGH), default=heights[0])


def _divisors(number: int) -> list[int]:
    candidates = np.arange(1, math.isqrt(number) + 1)
    small = candidates[number % candidates == 0].tolist()
    return sorted({*small, *(number // divisor for divisor in small)})


def _block(itemsize: int, shape: Shape, tile: Shape | None) -> int:
    """About 1/64 of the rows, scaled by powers of two so that common reshards land on blocks."""
    edges = shape if tile is None else tile
    dim = next((d for d, edge in enumerate(edges) if edge > 1), None)
    if dim is None:
        return _BLOCK_LOW
    block = max(shape[dim] // _BLOCKS_PER_TENSOR, 1) * math.prod(edges[dim + 1 :]) * itemsize
    while block < _BLOCK_LOW:
        block *= 2
    while block > _BLOCK_HIGH:
        block = -(-block // 2)
    return block
