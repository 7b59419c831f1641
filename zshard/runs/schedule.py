"""Which steps are due to be saved."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta


class Schedule:
    def __init__(
        self,
        url: str,
        every: int | None,
        every_seconds: float | timedelta | None,
        signals: Iterable[int],
    ) -> None:
        self._every = every
        self.preempted = False

    def due(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def saving(self, step: object) -> None:
        """The manager was asked to save this step, which has not been checked yet."""
