"""Tidying a run after a save: deleting old steps, and what crashed saves left.

A run may have thousands of folders, and on an object store each look into one is a round trip. So
what a look finds is remembered, and each save looks into only a few.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from zshard.errors import MismatchError, ZshardError, listing, warn
from zshard.formats.native.deleting import delete_checkpoint
from zshard.formats.native.ownership import CHECKPOINT
from zshard.runs.best import Ranking
from zshard.runs.damage import Damage
from zshard.runs.folder import RunFolder
from zshard.runs.policy import Metrics, Policy
from zshard.runs.removal import left_behind
from zshard.storage.commit.janitor import Janitor


class _Found(Enum):
    """What a folder held at the last look."""

    UNKNOWN = auto()  # it has not been looked into
    STEP = auto()
    LEASE = auto()  # a save or a deletion that is under way, or has crashed
    NOTHING = auto()  # no file of zshard's
    ERROR = auto()


class Pruned(NamedTuple):
    deleted: list[int]  # in a dry run, the steps that would be deleted
    kept: list[int]
    warnings: list[str]
    failed: list[str]  # a sentence for each step that could not be deleted, and so is in `kept`


class Retention:
    def __init__(self, run: RunFolder, policy: Policy, damage: Damage) -> None:
        self._run, self._policy, self._damage = run, policy, damage
        self._ranking = Ranking(policy, damage)
        # The warnings about the metric's name that were already given.
        self._doubts: set[str] = set()
        self._janitor = Janitor(CHECKPOINT)
        self._found: dict[int, _Found] = {}
        self._fresh: set[int] = set()  # the folders that this tidying has looked into
        self._warnings: list[str] = []
        self._dice = random.Random()  # training may depend on the global generator's state

    def tidy(self, saved: int) -> None:
        """The step is already committed, so a failure here is only a warning."""
        self._fresh, self._warnings = {saved}, []
        failed = f"step {saved} is saved, but cleaning up after it failed"
        with self._only_warning(failed):
            numbers = self._run.numbers()
            self._found = {n: self._found.get(n, _Found.UNKNOWN) for n in numbers}
            self._found[saved] = _Found.STEP
            self._look_again()
            self._warn_of_later_steps(saved, [n for n in numbers if n > saved])
            if self._policy.keep_best:
                self._ranking.forget(saved)
                self._warn_of_missing_metric(saved)
            for step in self._expired(saved, self._run.few):
                self._warnings += self._delete(step)
        with self._only_warning(failed):
            self._run.store.commits.sweep()
        # Warnings come last, since a filter can turn one into an error.
        for message in self._warnings:
            warn(message)

    def prune(self, *, dry_run: bool) -> Pruned:
        """Delete the steps that a manager would, had it just saved the newest one that opens."""
        steps = self._run.steps()
        self._found = dict.fromkeys(steps, _Found.STEP)
        if (newest := next(filter(self._opens, reversed(steps)), None)) is None:
            return Pruned([], steps, self._warnings, [])
        if self._policy.keep_best:
            metrics = {step: self._metrics(step) or {} for step in steps}
            if not any(self._policy.metric in each for each in metrics.values()):
                reason = self._policy.doubt(metrics) or "its steps have no metrics"
                raise MismatchError(f"nothing in {self._run.store.where()} is pruned: {reason}")
        expired = self._expired(newest, len(steps))
        failures = {step: [] if dry_run else self._delete(step) for step in expired}
        deleted = {step for step in expired if not failures[step]}
        failed = [sentence for each in failures.values() for sentence in each]
        warnings = list(dict.fromkeys(self._warnings))
        return Pruned(sorted(deleted), sorted(set(steps) - deleted), warnings, failed)

    def forget(self, step: int) -> None:
        """Say that a step has been deleted."""
        self._found.pop(step, None)

    def _look(self, number: int) -> None:
        """Note what a folder holds, and clean it if a crash left that."""
        if number in self._fresh:
            return
        self._fresh.add(number)
        self._found[number] = _Found.ERROR
        with self._only_warning(f"could not check step {number}, so it stays as it is"):
            if self._run.committed(number):
                self._found[number] = _Found.STEP
            else:
                leased = self._janitor.visit(self._run.child(number))
                self._found[number] = _Found.LEASE if leased else _Found.NOTHING

    def _holding(self, *kinds: _Found) -> list[int]:
        return [number for number, found in self._found.items() if found in kinds]

    def _look_again(self) -> None:
        """Look into each folder with a lease, and a few others, so that all get their turn."""
        few, unknown = self._run.few, self._holding(_Found.UNKNOWN)[::-1]
        # A crash is likeliest in the newest. The rest are shuffled, so that a series of short
        # jobs does not look into the same ones for ever.
        newest, older = unknown[: few // 2], unknown[few // 2 :]
        idle = self._holding(_Found.NOTHING, _Found.ERROR)
        for numbers in (older, idle):
            self._dice.shuffle(numbers)
        for number in self._holding(_Found.LEASE) + (newest + older + idle)[:few]:
            self._look(number)

    def _steps_among(self, numbers: list[int]) -> list[int]:
        """The committed steps among these. If many are unknown, the whole run is listed once."""
        unknown = [n for n in numbers if self._found[n] is _Found.UNKNOWN]
        if unknown and len(self._fresh) + len(unknown) > 2 * self._run.few:
            with_root, with_lease = self._run.listing()
            for number in self._holding(_Found.UNKNOWN):
                other = _Found.LEASE if number in with_lease else _Found.NOTHING
                self._found[number] = _Found.STEP if number in with_root else other
        else:
            for number in unknown:
                self._look(number)
        return [n for n in numbers if self._found[n] is _Found.STEP]

    def _warn_of_later_steps(self, saved: int, numbers: list[int]) -> None:
        # A run that fell back was already warned of its damaged later steps, and will replace them.
        later = self._steps_among(numbers)
        if not all(map(self._damage.is_known, later)):
            self._warnings.append(
                f"saved step {saved}, but later steps exist: {listing(later)}. They are kept, "
                f"and latest() gives {later[-1]}; delete them if the run was rolled back"
            )

    def _warn_of_missing_metric(self, saved: int) -> None:
        """Warn once for each set of names, since a run may save more often than it validates."""
        metrics = self._metrics(saved) or {}
        if (doubt := self._policy.doubt({saved: metrics})) and doubt not in self._doubts:
            self._doubts.add(doubt)
            self._warnings.append(
                f"step {saved} cannot be among the best, since {doubt}. Until some step has it, "
                "those with other metrics are kept"
            )

    def _expired(self, saved: int, few: int) -> list[int]:
        """The steps to delete, newest first. Those after `saved` are not deleted or counted."""
        if self._policy.newest is None:
            return []
        numbers, wanted = list(self._found), self._policy.newest - 1
        earlier = sorted((n for n in numbers if n < saved), reverse=True)
        ordinary = [n for n in earlier[wanted:] if not self._policy.is_milestone(n)]
        if not (candidates := self._steps_among(ordinary)):
            return []
        oldest_kept = self._oldest_kept(saved, earlier, wanted, few)
        expired = {n for n in candidates if n < oldest_kept}
        if expired and self._policy.keep_best:
            others = [n for n in (saved, *earlier) if self._found[n] is _Found.STEP]
            expired -= self._ranking.spared(expired, others, self._metrics, few)
        holders = [n for n in numbers if n not in expired and self._found[n] is not _Found.NOTHING]
        while expired and holders:  # a step that holds a kept step's data is kept too
            needed = expired & self._run.linked_from(holders.pop())
            expired -= needed
            holders += needed
        # A link is never deleted. It leads to another step, or to something outside the run.
        return sorted((n for n in expired if not self._run.is_link(n)), reverse=True)

    def _oldest_kept(self, saved: int, earlier: list[int], wanted: int, few: int) -> int:
        """The oldest of the `wanted` newest sound steps in `earlier`, or 0 if there are too few."""
        kept = [saved]
        while (missing := wanted + 1 - len(kept)) and earlier:
            for step in self._steps_among(earlier[:missing]):
                if (len(kept) > few or self._opens(step)) and not self._damage.is_known(step):
                    kept.append(step)
            earlier = earlier[missing:]
        return 0 if missing else kept[-1]

    def _opens(self, number: int) -> bool:
        """Whether its manifest can be read. A damaged step must not displace a sound one."""
        return self._metrics(number, "does not count among those to keep") is not None

    def _metrics(self, number: int, otherwise: str = "may be among the best") -> Metrics | None:
        """A step's metrics. None if it has gone, or if they are unreadable, which is warned of."""
        with self._only_warning(f"step {number} {otherwise}"):
            if step := self._run.committed(number):
                return self._run.metrics(step)
            self._found[number] = _Found.UNKNOWN
        return None

    def _delete(self, step: int) -> list[str]:
        """Delete a step. The result is empty, or has a sentence that says why that failed."""
        self._found[step] = _Found.UNKNOWN
        try:
            if left := delete_checkpoint(self._run.child(step)):
                self._warnings.append(left_behind(step, left))
        except ZshardError as error:
            return [f"could not delete step {step}: {error}"]
        return []

    @contextmanager
    def _only_warning(self, what: str) -> Iterator[None]:
        try:
            yield
        except ZshardError as error:
            self._warnings.append(f"{what}: {error}")
