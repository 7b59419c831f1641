"""A run's statistics: where it diverged, and which norms grow fastest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from heapq import nlargest
from typing import TYPE_CHECKING, NamedTuple

from zshard.browse.display import Display, Shown, count
from zshard.browse.plots.stats import plot_by_step
from zshard.browse.stats import (
    FEW_TENSORS,
    Kind,
    Stats,
    data_frame,
    format_number,
    has_nan,
    worth_drawing,
)
from zshard.errors import UnknownNameError, ZshardError, listing

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_GROWING_WEIGHTS, _GROWING_MOMENTS = 5, 3


class Growth(NamedTuple):
    """From the first step at which a tensor's norm is finite and not zero, to the last."""

    name: str
    factor: float
    from_step: int
    to_step: int
    from_norm: float
    to_norm: float


class RunStats(Shown, Mapping[int, Stats]):
    """What `CheckpointManager.stats` found: a mapping from each step to its statistics."""

    def __init__(
        self, path: str, steps: dict[int, Stats], damaged: Mapping[int, ZshardError]
    ) -> None:
        self._path, self._steps, self._damaged = path, steps, damaged

    def __getitem__(self, step: int) -> Stats:
        if step not in self._steps:
            why = f"is damaged: {self._damaged[step]}" if step in self._damaged else "was not read"
            raise UnknownNameError(f"step {step!r} {why}; the steps are {listing(self._steps)}")
        return self._steps[step]

    def __iter__(self) -> Iterator[int]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def first_nonfinite(self) -> tuple[int, str] | None:
        """The first step with a NaN or an infinity, and its first such tensor, or None.

        Tensors go by layer, and the model's come before the optimizer's. One that has only held
        the infinities that it began with, as a mask does, is named only if no other can be.
        """
        for step, names in self._diverged.items():
            return step, names[0]
        return (min(self), self._masks[0]) if self._masks else None

    def plot(self, statistic: str = "norm", *, ax: Axes | None = None) -> Axes:
        """Draw a statistic by step, with a line for each tensor and a cross for a non-finite step.

        The tensors whose norms grew most are coloured and named. So are all, if there are few.
        Among many tensors, integers and single numbers get no line.
        """
        kinds = {name: kind for stats in self.values() for name, kind in stats._kinds.items()}
        names = worth_drawing(kinds)
        coloured = names if len(names) <= FEW_TENSORS else [growth.name for growth in self._growing]
        marked = self._diverged or ({min(self): self._masks} if self._masks else {})
        return plot_by_step(self, statistic, ax, names, coloured, marked)

    def to_pandas(self) -> pandas.DataFrame:
        """A row for each step and name, and a column for each statistic."""
        rows = (((step, name), r) for step, stats in self.items() for name, r in stats.items())
        return data_frame(rows, ["step", "name"])

    @cached_property
    def _masks(self) -> list[str]:
        """The tensors with infinities in the first step, which never gain more, or a NaN."""
        first = self[min(self)]
        return [
            name
            for name in first._nonfinite
            if not any(
                has_nan(stats[name]) or stats[name].nonfinite > first[name].nonfinite
                for stats in self.values()
                if name in stats
            )
        ]

    @cached_property
    def _diverged(self) -> dict[int, list[str]]:
        """The other non-finite tensors in layer order, for each step that has any."""
        masks = set(self._masks)
        return {
            step: [name for name in stats._layered if name in names]
            for step, stats in self.items()
            if (names := {name for name in stats if stats[name].nonfinite} - masks)
        }

    @cached_property
    def _growing(self) -> list[Growth]:
        """Moments start near zero and would crowd out the weights, so they are ranked apart."""
        norms: dict[tuple[str, Kind], list[tuple[int, float]]] = {}
        for step, stats in self.items():
            for name, kind in stats._kinds.items():
                if kind.has_trend and 0 < (norm := stats[name].norm) < math.inf:
                    norms.setdefault((name, kind), [(step, norm)])[1:] = [(step, norm)]
        weights: list[Growth] = []
        moments: list[Growth] = []
        for (name, kind), ((start, before), (end, after)) in norms.items():
            if after > before:
                growth = Growth(name, after / before, start, end, before, after)
                (moments if kind.in_optimizer else weights).append(growth)
        fastest = partial(nlargest, key=lambda growth: growth.factor)
        return fastest(_GROWING_WEIGHTS, weights) + fastest(_GROWING_MOMENTS, moments)

    def _display(self) -> Display:
        title = f"No NaN or infinity in {count(len(self), 'step')}"
        facts: list[tuple[str, object]] = [("path", self._path)]
        facts.append(("steps", f"{len(self):,}, from {min(self)} to {max(self)}"))
        if self._diverged:
            step, names = next(iter(self._diverged.items()))
            title = f"NaN or infinity from step {step}"
            if finite := [earlier for earlier in self if earlier < step]:
                facts.append(("finite up to", f"step {max(finite)}"))
            facts += self[step]._as_first(names[0])
            spread = [f"{len(names):,} at step {step}" for step, names in self._diverged.items()]
            facts.append(("tensors affected", ", ".join(spread[:4]) + ", …" * (len(spread) > 4)))
        elif self._masks:
            title = "No NaN, but infinities from the first step on"
        if self._masks:
            facts.append(("infinite from the start", listing(self._masks, 3)))
        if self._damaged:
            facts.append(("damaged, and left out", listing(self._damaged)))
        rows = [
            [
                growth.name,
                f"× {growth.factor:.4g}",
                f"{format_number(growth.from_norm)} → {format_number(growth.to_norm)}",
                f"{growth.from_step} → {growth.to_step}",
            ]
            for growth in self._growing
        ]
        header = ["fastest-growing norms", "growth", "norm", "steps"]
        return Display(title, [*facts, *self[max(self)]._notes()], header, rows)
