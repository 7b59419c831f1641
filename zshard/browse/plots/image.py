"""LazyArray.imshow."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from zshard.browse.plots.axes import axes_or_new, set_title
from zshard.browse.plots.extents import Extent, drawable, extent_of, scale_of, title_of
from zshard.engine import views
from zshard.engine.array import Array
from zshard.engine.scratch import NDArray
from zshard.geometry.box import Shape

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A cell gets about this many pixels each way. With under one, matplotlib would leave some out.
_CELL_PIXELS = 4
_MOST_CELLS = 512  # each way, which bounds the memory however large the figure is
_MOST_RINGS = 20


def imshow(name: str, array: Array, ax: Axes | None) -> Axes:
    values = drawable(name, array)
    ndim, split = len(array.shape), _row_dims(values.shape)
    ax = axes_or_new(ax, 4.8 if split else 2.2)
    if not values.nbytes:
        set_title(ax, title_of(name, array, None))
        ax.set(xticks=[], yticks=[])
        return ax
    rows, columns = math.prod(values.shape[:split]), math.prod(values.shape[split:])
    tall, wide = _block_edge(rows, ax.bbox.height), _block_edge(columns, ax.bbox.width)
    extent = _pooled(views.reshaped(values, (rows, columns)), tall, wide)
    low, high, unit, label = scale_of(array, extent)
    if low < 0 < high:  # zero is in the middle, so the colour says the sign
        low, high = min(low, -high), max(-low, high)
    is_flawed = extent.nans + extent.infinities > 0

    from matplotlib import colormaps

    image = ax.imshow(
        np.ma.masked_array(_furthest_from_mean(extent, rows * columns) / unit, is_flawed),
        colormaps["coolwarm"].with_extremes(bad="black"),
        vmin=low,
        vmax=high,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, is_flawed.shape[1] * wide - 0.5, is_flawed.shape[0] * tall - 0.5, -0.5),
    )
    if not is_flawed.all():
        ax.figure.colorbar(image, ax=ax, label=label)
    if tall * wide > 1 and 0 < is_flawed.sum() <= _MOST_RINGS:
        down, across = np.nonzero(is_flawed)
        centres = (across + 0.5) * wide - 0.5, (down + 0.5) * tall - 0.5
        ax.scatter(*centres, s=160, facecolors="none", edgecolors="black", clip_on=False)
    ax.spines[:].set_visible(False)  # they would cover the outermost cells
    ax.locator_params(integer=True, min_n_ticks=1)
    ax.set(xlabel=_dims(range(split, ndim)), ylabel=_dims(range(split)))
    if not split:
        ax.set_yticks([])
    title = title_of(name, array, extent, "non-finite, in black")
    if tall * wide > 1:
        title += f"\npooled: the value furthest from the mean in each {tall:,} × {wide:,} block"
    set_title(ax, title)
    return ax


def _furthest_from_mean(extent: Extent, size: int) -> NDArray:
    """Not from zero, which would hide a dead weight among a norm layer's ones."""
    with np.errstate(all="ignore"):
        mean = extent.total.sum() / (size - extent.nans.sum() - extent.infinities.sum())
        return np.where(mean - extent.low > extent.high - mean, extent.low, extent.high)


def _row_dims(shape: Shape) -> int:
    """How many of the first dims to draw as rows: as many as make the matrix most nearly square."""

    def longer_side(split: int) -> int:
        return max(math.prod(shape[:split]), math.prod(shape[split:]))

    return min(range(1, len(shape)), key=longer_side, default=0)


def _dims(dims: range) -> str:
    if len(dims) > 1:
        return f"dims {dims[0]} to {dims[-1]}, flattened"
    return f"dim {dims[0]}" if dims else ""


def _block_edge(length: int, pixels: float) -> int:
    return -(-length // min(max(int(pixels / _CELL_PIXELS), 1), _MOST_CELLS))


def _pooled(matrix: Array, tall: int, wide: int) -> Extent:
    """The extent of each block. Those at the far edges may be smaller."""

    def of_blocks(part: Array) -> Extent:
        rows, columns = part.shape
        down, across = min(tall, rows), min(wide, columns)
        blocks = views.reshaped(part, (rows // down, down, columns // across, across))
        return extent_of(blocks, (1, 3))

    parts = [[of_blocks(part) for part in _cut(band, 1, wide)] for band in _cut(matrix, 0, tall)]
    fields = range(len(Extent._fields))
    return Extent(*(np.block([[part[at] for part in band] for band in parts]) for at in fields))


def _cut(array: Array, dim: int, edge: int) -> list[Array]:
    """The whole blocks along a dim, and then what is left."""
    rest = array.shape[dim] % edge
    whole = array.shape[dim] - rest
    spans = (0, whole), (whole, rest)
    return [views.narrowed(array, dim, start, length) for start, length in spans if length]
