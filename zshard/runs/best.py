"""The best of a run's steps, by the metrics in their manifests."""

from __future__ import annotations

from collections.abc import Callable

from zshard.errors import CorruptCheckpointError, warn
from zshard.runs.damage import Damage
from zshard.runs.folder import RunFolder
from zshard.runs.policy import Metrics, Policy


def best_step(run: RunFolder, policy: Policy, damage: Damage) -> int | None:
    steps: dict[int, Metrics] = {}
    for step in run.all_committed():
        try:
            if not damage.is_agreed(step.number):
                steps[step.number] = run.metrics(step)
        except CorruptCheckpointError as error:
            warn(f"step {step.number} is passed over, though it may have been the best: {error}")
    if doubt := policy.doubt(steps):
        warn(f"no step is best, since {doubt}")
    return next(iter(policy.ranked(steps)), None)


class Ranking:
    """Decides which old steps `keep_best` saves from deletion.

    Metrics are remembered, and another process may have replaced any step since. So a step goes
    only once it, and the steps that beat it, have been read again.
    """

    def __init__(self, policy: Policy, damage: Damage) -> None:
        self._policy, self._damage = policy, damage
        self._metrics: dict[int, Metrics] = {}

    def spared(
        self, expired: set[int], others: list[int], read: Callable[[int], Metrics | None], few: int
    ) -> set[int]:
        """The steps in `expired` that are among the best, or may be.

        `read` gives None for a step that cannot be read. Of the `others` that were never read, only
        `few` are read now. The rest displace no step until a later call reads them, so too many
        steps may be kept, but never too few.
        """
        known = self._metrics = {n: self._metrics[n] for n in others if n in self._metrics}
        fresh: set[int] = set()
        wanted = expired.union([n for n in others if n not in known][:few])
        while wanted:
            for number in sorted(wanted):
                known.pop(number, None)
                if (metrics := read(number)) is not None:
                    known[number] = metrics
            fresh |= wanted
            wanted = self._leaders() - fresh
        spared = self._leaders() | expired.difference(known)
        if self._policy.doubt(known):
            spared.update(number for number, metrics in known.items() if metrics)
        return spared & expired

    def forget(self, step: int) -> None:
        self._metrics.pop(step, None)

    def _leaders(self) -> set[int]:
        """The best steps. A damaged one is kept for repair, but does not count as one of them."""
        leaders: set[int] = set()
        places = self._policy.keep_best
        for number in self._policy.ranked(self._metrics):
            if not places:
                break
            leaders.add(number)
            places -= not self._damage.is_known(number)
        return leaders
