"""Tidying a run after a save: deleting old steps, and what crashed saves left.

A run may have thousands of folders, and on an object store each look into one is a round trip. So
what a look finds is remembered, and each save looks into only a few.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from zshard.errors import ZshardError, listing, warn
from zshard.formats.native.ownership import CHECKPOINT
from zshard.runs.folder import RunFolder
from zshard.spec.manifest import Manifest
from zshard.storage.commit.janitor import Janitor


class _Found(Enum):
    """What a folder held at the last look."""

    UNKNOWN = auto()  # there has been none
    STEP = auto()
    LEASE = auto()  # a save or a deletion that is under way, or has crashed
    NOTHING = auto()  # that is, nothing of zshard's
    ERROR = auto()


class Retention:
    def __init__(self, run: RunFolder, keep_last: int | None, keep_every: int | None) -> None:
        self._run, self._keep_last, self._keep_every = run, keep_last, keep_every
        self._janitor = Janitor(CHECKPOINT)
        self._found: dict[int, _Found] = {}
        self._fresh: set[int] = set()  # the folders that this tidying has looked into
        self._warnings: list[str] = []
        self._dice = random.Random()  # the module's own generator may be part of the training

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
            if self._keep_last is not None:
                self._delete_old_steps(saved, numbers, self._keep_last - 1)
        with self._only_warning(failed):
            self._run.store.commits.sweep()
        for message in self._warnings:  # last, since a filter can turn a warning into an error
            warn(message)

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
        """Those that are committed. If many are unknown, one listing answers for the whole run."""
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
        if later := self._steps_among(numbers):
            self._warnings.append(
                f"saved step {saved}, but later steps exist: {listing(later)}. They are kept, "
                f"and latest() gives {later[-1]}; delete them if the run was rolled back"
            )

    def _delete_old_steps(self, saved: int, numbers: list[int], wanted: int) -> None:
        earlier = [n for n in reversed(numbers) if n < saved]
        ordinary = [n for n in earlier[wanted:] if not self._keep_every or n % self._keep_every]
        if not (candidates := self._steps_among(ordinary)):
            return
        oldest_kept = self._oldest_kept(saved, earlier, wanted)
        expired = {n for n in candidates if n < oldest_kept}
        holders = [n for n in numbers if n not in expired and self._found[n] is not _Found.NOTHING]
        while expired and holders:  # a step that holds a kept step's data is kept too
            needed = expired & self._run.linked_from(holders.pop())
            expired -= needed
            holders += needed
        for step in sorted(expired, reverse=True):
            self._delete(step)

    def _oldest_kept(self, saved: int, earlier: list[int], wanted: int) -> int:
        """The last of the `wanted` newest steps among `earlier`, or 0 if there are too few."""
        kept = [saved]
        while (missing := wanted + 1 - len(kept)) and earlier:
            for step in self._steps_among(earlier[:missing]):
                if len(kept) > self._run.few or self._opens(step):
                    kept.append(step)
            earlier = earlier[missing:]
        return 0 if missing else kept[-1]

    def _opens(self, number: int) -> bool:
        """A step with a damaged manifest must not take the place of a sound one."""
        with self._only_warning(f"step {number} does not count among those to keep"):
            if step := self._run.committed(number):
                return bool(Manifest.decode(step.root, self._run.store.where(str(number))))
            self._found[number] = _Found.UNKNOWN
        return False

    def _delete(self, step: int) -> None:
        if self._run.is_link(step):
            return  # what it leads to is another step, or is not this run's to delete
        self._found[step] = _Found.UNKNOWN
        with self._only_warning(f"could not delete step {step}"):
            if left := self._run.child(step).commits.delete(CHECKPOINT):
                self._warnings.append(
                    f"deleted step {step}, but left files that zshard did not write: "
                    f"{listing(left)}"
                )

    @contextmanager
    def _only_warning(self, what: str) -> Iterator[None]:
        try:
            yield
        except ZshardError as error:
            self._warnings.append(f"{what}: {error}")
