"""Drawing a statistic by layer, and by step."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from zshard.browse.display import count, printable
from zshard.browse.layer_order import layer_and_role
from zshard.browse.plots.axes import axes_or_new, set_title
from zshard.engine.statistics import TensorStats, as_real
from zshard.errors import UnsupportedValueError, listing

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

# Red is kept for what is not finite, and grey for the crowd.
_COLOURS = [f"C{number}" for number in (0, 1, 2, 4, 5, 6, 8, 9)]
_RED, _GREY = "tab:red", "0.65"
_MOST_TICKS = 32
_LABEL = 44
_WIDE_RANGE = 30  # values that span more than this get a logarithmic axis
_LARGEST = 1e100  # beyond this, or its inverse, the arithmetic of ticks may overflow
_FEW = 0.05  # negative values this rare do not get half of a logarithmic axis
_DECADES = 12  # the most that such an axis shows on each side of zero, where it has both

_Axis = Literal["x", "y"]


def plot_by_layer(
    records: Mapping[str, TensorStats], statistic: str, ax: Axes | None, weights: Container[str]
) -> Axes:
    """`records` are in layer order. Layers go down the page, so that their names can be read."""
    _check(statistic)
    places = {name: layer_and_role(name) for name in records}
    layers = list(dict.fromkeys(layer for layer, _ in places.values()))
    rows = {layer: row for row, layer in enumerate(layers)}
    # There are few colours, and the weights get them before the optimizer's state.
    roles = Counter(role for name, (_, role) in places.items() if name in weights)
    roles = roles or Counter(role for _, role in places.values())
    common = [role for role, _ in roles.most_common() if role][: len(_COLOURS)]
    dots = defaultdict(list)
    for name, (layer, role) in places.items():
        dots[role if role in common else ""].append((_value(records[name], statistic), rows[layer]))

    ax = axes_or_new(ax, 2.2 + 0.15 * min(len(layers), _MOST_TICKS))
    size = 5 if len(layers) <= _MOST_TICKS else 3
    legend: dict[str, Artist] = {}
    for role, colour in [("", _GREY), *zip(common, _COLOURS, strict=False)]:
        if dots[role]:
            (line,) = ax.plot(*zip(*dots[role], strict=True), "o", color=colour, ms=size, mew=0)
            legend[role or "other"] = line
    legend |= _scale(ax, "x", [dot for group in dots.values() for dot in group])
    if marked := {rows[places[name][0]] for name in records if records[name].nonfinite}:
        legend["NaN or infinity"] = _on_frame(ax, "x", 1, marked, "x", _RED)
    ticks = range(0, len(layers), math.ceil(len(layers) / _MOST_TICKS) or 1)
    labels = [printable(layers[row], _LABEL) for row in ticks]
    ax.set_yticks(ticks, labels, parse_math=False, fontsize=7)
    ax.set(xlabel=statistic, ylim=(max(len(layers), 1), -1))
    set_title(ax, f"{statistic} of {count(len(records), 'tensor')}, by layer")
    _finish(ax, {} if list(legend) == ["other"] else legend, columns=2)
    return ax


def plot_by_step(
    run: Mapping[int, Mapping[str, TensorStats]],
    statistic: str,
    ax: Axes | None,
    names: Sequence[str],
    highlighted: Sequence[str],
    nonfinite: Mapping[int, Sequence[str]],
) -> Axes:
    """A line for each of `names`. `nonfinite` has the names to mark, by step."""
    _check(statistic)
    steps = list(run)
    lines = {name: [_value(run[step].get(name), statistic) for step in steps] for name in names}

    ax = axes_or_new(ax, 4.6 + 0.18 * len(highlighted))  # the legend has a row for each
    legend: dict[str, Artist] = {}
    if crowd := [line for name, line in lines.items() if name not in highlighted]:
        # One line with gaps, since thousands of lines are slow to draw.
        x = np.tile([*steps, math.nan], len(crowd))
        y = [value for line in crowd for value in (*line, math.nan)]
        (legend[count(len(crowd), "other tensor")],) = ax.plot(x, y, ".-", c=_GREY, lw=0.4, ms=2)
    for name, colour in zip(highlighted, _COLOURS, strict=False):
        (legend[name],) = ax.plot(steps, lines[name], ".-", color=colour)
    dots = [dot for line in lines.values() for dot in zip(line, steps, strict=True)]
    legend |= _scale(ax, "y", dots)
    if nonfinite:
        first = min(nonfinite)
        ax.axvline(first, color=_RED, linestyle=":", linewidth=1)
        label = f"NaN or infinity, first in {printable(nonfinite[first][0], _LABEL)}"
        legend[label] = _on_frame(ax, "y", 1, nonfinite, "x", _RED)
    ax.update_datalim([(steps[0], 1), (steps[-1], 1)], updatey=False)
    ax.autoscale_view()
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="step", ylabel=statistic)
    set_title(ax, f"{statistic} of {count(len(names), 'tensor')}, by step")
    _finish(ax, legend, columns=1)
    return ax


def _check(statistic: str) -> None:
    if statistic not in TensorStats._fields:
        raise UnsupportedValueError(
            f"plot draws one of {listing(TensorStats._fields)}, not {statistic!r:.200}"
        )


def _value(record: TensorStats | None, statistic: str) -> float:
    """NaN, which leaves a gap, where there is nothing to draw."""
    value = math.nan if record is None else float(getattr(as_real(record), statistic))
    if not math.isfinite(value):
        return math.nan
    return math.copysign(min(max(abs(value), 1 / _LARGEST), _LARGEST), value) if value else 0.0


def _on_frame(
    ax: Axes, axis: _Axis, end: int, places: Iterable[int], marker: str, colour: str
) -> Artist:
    """Mark steps or layers at the low (0) or high (1) end of an axis that cannot show them."""
    across = sorted(places)
    x, y = ([end] * len(across), across) if axis == "x" else (across, [end] * len(across))
    frame = ax.get_yaxis_transform() if axis == "x" else ax.get_xaxis_transform()
    return ax.plot(x, y, marker, c=colour, ms=5, mew=1.5, transform=frame, clip_on=False)[0]


def _scale(ax: Axes, axis: _Axis, dots: Sequence[tuple[float, int]]) -> dict[str, Artist]:
    """Scale the axis of the values. Returns the legend's entry for any that it cannot show."""
    values = np.array([value for value, _ in dots])
    sizes = np.abs(values[np.abs(values) > 0])
    if not sizes.size or sizes.max() / _WIDE_RANGE < sizes.min():
        return {}
    set_scale = ax.set_xscale if axis == "x" else ax.set_yscale
    if (values < 0).sum() > _FEW * sizes.size:
        least = max(np.quantile(sizes, 0.05, method="lower"), sizes.max() / 10**_DECADES)
        decades = math.log10(sizes.max() / least)  # the ticks next to zero need room
        linear = 10.0 ** math.floor(math.log10(least))
        set_scale("symlog", linthresh=linear, linscale=1 + decades / 5)
        ax.locator_params(axis=axis, numticks=7)
        return {}
    set_scale("log", nonpositive="mask")
    if places := {place for value, place in dots if value <= 0}:
        label = "zero or less" if (values < 0).any() else "zero"
        return {label: _on_frame(ax, axis, 0, places, "<" if axis == "x" else "v", "0.4")}
    return {}


def _finish(ax: Axes, legend: Mapping[str, Artist], columns: int) -> None:
    ax.grid(alpha=0.2)
    if not legend:
        return
    labels = [printable(label, 2 * _LABEL // columns) for label in legend]
    box = ax.legend(
        list(legend.values()),
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=4.5,  # below the axis's label, where it covers no data
        ncols=columns,
        fontsize=8,
        frameon=False,
    )
    for text in box.get_texts():
        text.set_parse_math(False)
