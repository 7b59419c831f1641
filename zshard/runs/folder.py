"""Finding a run's committed steps, while another process may be saving and deleting them.

That process deletes a step only after it has committed a higher one. So a search that goes upwards,
and then lists the run again, cannot miss them all.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from zshard.formats.native.documents import manifest_in
from zshard.spec import keys, values
from zshard.spec.manifest import Manifest
from zshard.storage.commit.ownership import LEASE
from zshard.storage.local import LocalStore
from zshard.storage.store import Store

_FEW_ON_AN_OBJECT_STORE = 8


class Step(NamedTuple):
    number: int
    root: bytes  # its manifest, which may be damaged


class Listing(NamedTuple):
    """What one listing of all the run's files shows."""

    with_root: set[int]
    with_lease: set[int]


class RunFolder:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._is_local = isinstance(store, LocalStore)
        # How many step folders to check one by one. Beyond that, one listing is cheaper.
        self.few = sys.maxsize if self._is_local else _FEW_ON_AN_OBJECT_STORE

    def path(self, step: int) -> str:
        return f"{self.store.url}/{step}"

    def source(self, step: int) -> str:
        """The path to read a step from. It may hold a signature, so it is never shown."""
        return self.path(step) + self.store.query

    def child(self, step: int) -> Store:
        return self.store.child(str(step))

    def numbers(self) -> list[int]:
        """The folders that are named like steps, in order, whatever they hold."""
        return sorted(map(int, filter(is_step_name, self.store.commits.child_names())))

    def committed(self, step: int) -> Step | None:
        for store in self.child(step).commits.places_to_read():
            if (root := manifest_in(store)) is not None:
                return Step(step, root)
        return None

    def listing(self) -> Listing:
        found = Listing(set(), set())
        for key in self.store.files():
            name, _, rest = key.partition("/")
            if rest == keys.METADATA and is_step_name(name):
                found.with_root.add(int(name))
            elif rest.startswith(LEASE) and is_step_name(name):
                found.with_lease.add(int(name))
        return found

    def metrics(self, step: Step) -> dict[str, float]:
        """A step's metrics. Raises if its manifest is damaged, or of a newer format."""
        where = self.store.where(f"{step.number}/{keys.METADATA}")
        return values.decode(Manifest.decode(step.root, where).metrics) or {}

    def all_committed(self) -> Iterator[Step]:
        return self._above(-1, self.numbers(), list)

    def steps(self) -> list[int]:
        return [step.number for step in self.all_committed()]

    def before(self, step: int) -> Step | None:
        """The highest committed step below this one."""
        numbers = [n for n in reversed(self.numbers()) if n < step]
        return next(filter(None, map(self.committed, self._worth_a_look(numbers))), None)

    def latest(self) -> Step | None:
        numbers = self.numbers()
        latest = next(filter(None, map(self.committed, self._worth_a_look(numbers[::-1]))), None)
        for later in self._above(latest.number if latest else -1, numbers, self._worth_a_look):
            latest = later
        return latest

    def _above(
        self, floor: int, numbers: list[int], choose: Callable[[list[int]], Iterable[int]]
    ) -> Iterator[Step]:
        """The committed steps above `floor`, in order, with those that appear meanwhile."""
        while True:
            for step in filter(
                None, map(self.committed, choose([n for n in numbers if n > floor]))
            ):
                floor = step.number
                yield step
            if numbers and floor == numbers[-1]:
                return
            seen, numbers = set(numbers), self.numbers()
            if all(number <= floor or number in seen for number in numbers):
                return

    def _worth_a_look(self, numbers: list[int]) -> Iterator[int]:
        """The first `few` numbers, and then any others that have a manifest in the listing."""
        yield from numbers[: self.few]
        if rest := numbers[self.few :]:
            yield from filter(self.listing().with_root.__contains__, rest)

    def is_link(self, step: int) -> bool:
        return self.child(step).url != self.path(step)

    def linked_from(self, step: int) -> set[int]:
        """The steps that this one links to, by its folder or a symlink directly inside that."""
        if not self._is_local:
            return set()
        paths = [self.path(step)]
        with suppress(OSError), os.scandir(self.path(step)) as entries:
            paths += [entry.path for entry in entries if entry.is_symlink()]
        targets = (os.path.relpath(os.path.realpath(path), self.store.url) for path in paths)
        return set(map(int, filter(is_step_name, (t.partition("/")[0] for t in targets))))


def is_step_name(name: str) -> bool:
    return name.isdecimal() and name == str(int(name))
