"""Drawing a chunk grid, and target shards over it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from zshard.browse.display import count, format_shape, printable
from zshard.browse.plots.axes import axes_or_new, set_title
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Box
from zshard.geometry.grid import Grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 64
_MOST_TICKS = 9


def draw(name: str, grid: Grid, targets: dict[Box, list[int]] | None, ax: Axes | None) -> Axes:
    if not grid.shape or not grid.size:
        raise UnsupportedValueError(f"{name!r} has shape {grid.shape}, so there is nothing to draw")
    rows, columns = dims_to_show(grid, targets or {})
    ax = axes_or_new(ax, 1.9 if rows is None else 4.6)
    if targets:
        _draw_targets(ax, targets, rows, columns)
    else:
        ax.set_facecolor("#e8eef7")
    line: dict[str, Any] = {
        "colors": "black",
        "linewidths": 1 if grid.size <= 256 else 0.3,
        "linestyles": "dashed" if targets else "solid",
    }
    height = 1 if rows is None else grid.shape[rows]
    ax.vlines(list(grid.starts[columns])[1:], 0, height, **line)
    ax.set(xlim=(0, grid.shape[columns]), ylim=(height, 0), xlabel=f"dim {columns}", yticks=[])
    ax.set_xticks(_ticks(grid, columns))
    if rows is not None:
        ax.hlines(list(grid.starts[rows])[1:], 0, grid.shape[columns], **line)
        ax.set(ylabel=f"dim {rows}", yticks=_ticks(grid, rows))
    legend = " (dashed), under target shards" if targets else ""
    title = (
        f"{printable(name, 70)}\n{format_shape(grid.shape)} in {count(grid.size, 'chunk')}{legend}"
    )
    set_title(ax, title)
    return ax


def dims_to_show(grid: Grid, targets: dict[Box, list[int]]) -> tuple[int | None, int]:
    """The two dims that are cut the most."""

    def cuts(dim: int) -> tuple[int, int]:
        return len({*grid.starts[dim], *(box.offset[dim] for box in targets)}), grid.shape[dim]

    *rows, columns = sorted(sorted(range(len(grid.shape)), key=cuts)[-2:])
    return (rows[0] if rows else None), columns


def _ticks(grid: Grid, dim: int) -> list[int]:
    starts = list(grid.starts[dim])
    return [*starts[:: -(-len(starts) // (_MOST_TICKS - 1))], grid.shape[dim]]


def _draw_targets(ax: Axes, targets: dict[Box, list[int]], rows: int | None, columns: int) -> None:
    from matplotlib import colormaps
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import Rectangle

    flat: dict[tuple[int, int, int, int], set[int]] = {}
    for box, ranks in targets.items():
        top, height = (0, 1) if rows is None else (box.offset[rows], box.size[rows])
        flat.setdefault((box.offset[columns], top, box.size[columns], height), set()).update(ranks)
    patches = [Rectangle((left, top), width, height) for left, top, width, height in flat]
    colours = [colormaps["Set3"](min(ranks) % 12) for ranks in flat.values()]
    edge = 1.5 if len(flat) <= _MOST_LABELS else 0
    ax.add_collection(
        PatchCollection(patches, facecolors=colours, edgecolors="white", linewidths=edge)
    )
    crowded = len({left for left, *_ in flat}) > 8
    for (left, top, width, height), holders in flat.items() if len(flat) <= _MOST_LABELS else ():
        first, *others = sorted(holders)
        label = f"rank {first}" + (f"\n+{len(others)} more" if others else "")
        background = {"facecolor": colormaps["Set3"](first % 12), "linewidth": 0, "pad": 1}
        style: dict[str, Any] = {
            "ha": "center",
            "va": "center",
            "fontsize": 8,
            "rotation": 90 * crowded,
            "bbox": background,
        }
        ax.text(left + width / 2, top + height / 2, label, **style)
