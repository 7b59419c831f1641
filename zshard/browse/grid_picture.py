"""A chunk grid as a small SVG, whose size does not grow with the grid."""

from __future__ import annotations

from functools import lru_cache

from zshard.browse.markup import Pictured
from zshard.browse.plots.grid import dims_to_show
from zshard.geometry.grid import Grid

_LONGEST, _SHORTEST = 128, 24  # pixels


def picture(grid: Grid) -> Pictured | None:
    """In the tensor's proportions as far as they fit, with a caption if it has more dims."""
    if not grid.shape or not grid.size:
        return None
    rows, columns = dims_to_show(grid, {})
    lengths = grid.shape[columns], (0 if rows is None else grid.shape[rows])
    width, height = (max(_LONGEST * length // max(lengths), _SHORTEST) for length in lengths)
    caption = "" if len(grid.shape) <= 2 else f"dims {rows} and {columns}"
    return Pictured(caption, _svg(grid, width, height))


@lru_cache(maxsize=256)
def thumbnail(grid: Grid) -> str:
    return _svg(grid, 26, 14) if grid.shape and grid.size else ""


def _svg(grid: Grid, width: int, height: int) -> str:
    rows, columns = dims_to_show(grid, {})
    lines = [f"M{x}.5 0v{height}" for x in _cuts(grid, columns, width - 1)]
    if rows is not None:
        lines += (f"M0 {y}.5h{width}" for y in _cuts(grid, rows, height - 1))
    outline = f"M.5 .5h{width - 1}v{height - 1}H.5z"
    return (
        f'<svg width="{width}" height="{height}"><path d="{outline}{"".join(lines)}" '
        'stroke="currentColor" fill="currentColor" fill-opacity=".15"/></svg>'
    )


def _cuts(grid: Grid, dim: int, pixels: int) -> list[int]:
    """Where lines go. Of those too close to tell apart, only some are drawn."""
    starts = grid.starts[dim]
    every = -(-len(starts) // (pixels // 3))
    return sorted({start * pixels // grid.shape[dim] for start in starts[every::every]})
