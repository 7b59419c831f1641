"""Reading every step of a run for its statistics, while a trainer may be saving and deleting."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from zshard.browse.stats import Stats, numeric, tensors_in
from zshard.browse.verify import is_outage
from zshard.engine.array import Array
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import Advance, check_client
from zshard.engine.statistics import TensorStats, statistics_of
from zshard.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    ZshardError,
)
from zshard.formats.contents import Contents
from zshard.formats.native.array import StoredArray
from zshard.formats.native.reader import open_stored
from zshard.runs.folder import RunFolder
from zshard.runs.stats import RunStats
from zshard.tree.selection import Select, Selection
from zshard.tree.trees import Tree

if TYPE_CHECKING:
    from distributed import Client
T = TypeVar("T")


def run_stats(
    run: RunFolder, select: Select, client: Client | None, progress: Progress
) -> RunStats:
    """Of the steps that are committed now. Damaged ones are noted and left out."""
    check_client(client)
    reader = _Reader(run, Selection(select), client)
    total = reader.survey()
    with reporting(progress, "stats", total) as advance:
        steps = reader.each_step(partial(reader.measure, advance))
    return RunStats(run.store.url, steps, dict(sorted(reader.damaged.items())))


class _Reader:
    def __init__(self, run: RunFolder, selection: Selection, client: Client | None) -> None:
        self._run, self._selection, self._client = run, selection, client
        self._numbers = run.steps()
        self._known: dict[Hashable, TensorStats] = {}  # of the step that was read last
        self.damaged: dict[int, ZshardError] = {}

    def survey(self) -> int:
        """The bytes to read. A pattern that matches in no step is refused before any are read."""
        seen: set[Hashable] = set()
        latest: Tree = None

        def new_bytes(contents: Contents) -> int:
            nonlocal seen, latest
            sizes = {_origin(array): array.nbytes for array in numeric(self._tensors(contents))}
            nbytes = sum(sizes[origin] for origin in sizes.keys() - seen)
            seen, latest = set(sizes), contents.tree
            return nbytes

        total = sum(self.each_step(new_bytes).values())
        self._selection.apply(latest)
        return total

    def measure(self, advance: Advance, contents: Contents) -> Stats:
        arrays = self._tensors(contents)
        origins = {array: _origin(array) for array in numeric(arrays)}
        found = {a: self._known[origin] for a, origin in origins.items() if origin in self._known}
        found |= statistics_of([a for a in origins if a not in found], self._client, advance)
        self._known = {origin: found[array] for array, origin in origins.items()}
        return Stats(contents, arrays, found)

    def each_step(self, read: Callable[[Contents], T]) -> dict[int, T]:
        results = {n: self._read_step(n, read) for n in self._numbers if n not in self.damaged}
        if found := {n: result for n, result in results.items() if result is not None}:
            return found
        for error in self.damaged.values():
            raise error
        what = "every step went before it was read" if self._numbers else "no step has been saved"
        raise CheckpointNotFoundError(f"{what} in {self._run.store.where()}")

    def _read_step(self, number: int, read: Callable[[Contents], T]) -> T | None:
        """None if it is damaged or has gone. One that was replaced meanwhile is read again."""
        step = self._run.committed(number)
        while step is not None:
            try:
                return read(open_stored(self._run.child(number), step.root))
            except (CorruptCheckpointError, CheckpointNotFoundError, StorageError) as error:
                tried, step = step, self._run.committed(number)
                if step == tried:
                    if is_outage(error):
                        raise
                    self.damaged[number] = error
                    break
        return None

    def _tensors(self, contents: Contents) -> dict[str, Array]:
        return tensors_in(self._selection.prune(contents.with_values(self._selection)))


def _origin(array: Array) -> Hashable:
    """Equal for an array and its copy in an incremental step."""
    if not isinstance(array, StoredArray) or not array.nbytes:
        return array
    first = array.entry.identity((0,) * len(array.shape), array.origin.save_id)
    return first, array.entry.spec
