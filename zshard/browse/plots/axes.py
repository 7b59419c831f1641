"""What all plots share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zshard.errors import UnsupportedValueError, needing_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_or_new(ax: Axes | None, height: float) -> Axes:
    """The caller's axes, or those of a new figure that is `height` inches high."""
    with needing_extra("plot", "a plot"):
        import matplotlib.axes
    if isinstance(ax, matplotlib.axes.Axes):
        return ax
    if ax is not None:
        raise UnsupportedValueError(f"ax= takes one matplotlib Axes, not a {type(ax).__name__}")
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(7, height), layout="constrained")[1]


def set_title(ax: Axes, title: str) -> None:
    """A title in which the dollar signs of a name are not mathematics."""
    ax.set_title(title, parse_math=False, fontsize=10)
