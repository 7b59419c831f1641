"""Which of a run's steps are worth keeping."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from zshard.errors import UnsupportedValueError, listing, nearest
from zshard.geometry.sharding import is_count

Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Policy:
    """The manager's options of these names."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    metric: str | None = None
    mode: str = "min"

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            if (value := getattr(self, name)) is not None and not is_count(value, 1):
                raise UnsupportedValueError(f"{name}= takes a whole number from 1, not {value!r}")
        if self.keep_every is not None and self.newest is None:
            raise UnsupportedValueError(
                "keep_every= needs keep_last=, since without it every step is kept"
            )
        if not isinstance(self.metric, str | None):
            raise UnsupportedValueError(f"metric= takes a name, not {self.metric!r}")
        if self.keep_best is not None and self.metric is None:
            raise UnsupportedValueError("keep_best= needs metric=, the name to rank steps by")
        if not isinstance(self.mode, str) or self.mode not in ("min", "max"):
            raise UnsupportedValueError(f"mode= takes 'min' or 'max', not {self.mode!r}")

    @property
    def newest(self) -> int | None:
        """How many of the newest steps stay, or None for all. At least one does, to resume from."""
        return self.keep_last or (1 if self.keep_best else None)

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    def ranked(self, steps: Mapping[int, Metrics]) -> list[int]:
        """The steps that have a number for the metric, best first. The earlier wins a tie."""
        assert self.metric is not None
        sign = 1 if self.mode == "min" else -1
        scores = ((sign * each.get(self.metric, math.nan), n) for n, each in steps.items())
        return [n for _, n in sorted(pair for pair in scores if not math.isnan(pair[0]))]

    def doubt(self, steps: Mapping[int, Metrics]) -> str | None:
        """A sentence if these steps have metrics but none has `metric`, which may be misspelt."""
        assert self.metric is not None
        names = sorted({name for metrics in steps.values() for name in metrics})
        if not names or self.metric in names:
            return None
        return f"the metric {self.metric!r} is not among {listing(names)}" + nearest(
            self.metric, names
        )
