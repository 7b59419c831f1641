"""Finding out, and remembering, which steps are too damaged to load.

Only a `CorruptCheckpointError` is damage. An outage, a permission error or a newer format says
nothing about a step, so it is raised.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from zshard.engine.array import Array
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.formats.contents import Contents, LargeValue, RankValues
from zshard.formats.native.ownership import CHECKPOINT
from zshard.runs.folder import RunFolder, Step
from zshard.spec import keys
from zshard.storage.commit.ownership import has_bookkeeping, inventory_for
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.trees import Tree

_Check = tuple[Callable[[], object], int]  # what reads one chunk, and the chunk's size


class Damage:
    """The steps in which a manager's loads have met damage."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._steps: dict[int, Step] = {}
        self._agreed: set[int] = set()

    def note(self, step: Step | None, *, agreed: bool) -> None:
        """`agreed` if every rank notes it."""
        if step is not None:
            if agreed:
                self._agreed.add(step.number)
            self._steps[step.number] = step

    def forget(self, number: int) -> None:
        self._steps.pop(number, None)
        self._agreed.discard(number)

    def is_known(self, number: int) -> bool:
        """Whether it was found damaged, and nobody has saved it again since."""
        return (step := self._steps.get(number)) is not None and self._run.committed(number) == step

    def is_agreed(self, number: int) -> bool:
        """For answers that must be the same on all ranks."""
        return number in self._agreed and self.is_known(number)


def has_lost_manifest(store: Store) -> bool:
    """Whether a checkpoint's other files are here, and no unfinished save or deletion says why."""
    if store.has(keys.METADATA) or has_bookkeeping(store):
        return False
    # A save in place may have begun, or even committed, during the look.
    found = inventory_for(store, CHECKPOINT)
    return found is not None and not has_bookkeeping(store) and not store.has(keys.METADATA)


def require_sound(
    contents: Contents, part: int = 0, parts: int = 1, progress: Progress = False
) -> None:
    """Check one part of the tensors and values that a load could read. Raise at the first damage.

    Unlike `verify`, it passes over what no load reads, such as a `config.json` that was edited.
    """
    leaves = [leaf for _, leaf in trees.leaves(contents.tree)]
    checks = _checks(leaves)[part::parts]
    for value in _values(leaves, part, parts):
        checks += _checks([leaf for _, leaf in trees.leaves(value)])
    store = contents.store
    work = [
        Work(partial(_check, batch), sum(nbytes for _, nbytes in batch))
        for batch in batched(checks, lambda check: check[1], store.task_bytes)
    ]
    with reporting(progress, "check", sum(nbytes for _, nbytes in checks)) as advance:
        run("check", work, threads=store.read_threads, advance=advance)


def _values(leaves: list[object], part: int, parts: int) -> Iterator[Tree]:
    yield from (leaf.read() for leaf in leaves[part::parts] if type(leaf) is LargeValue)
    for leaf in leaves:
        if type(leaf) is RankValues:
            yield from (leaf[rank] for rank in leaf if rank % parts == part)


def _checks(leaves: list[object]) -> list[_Check]:
    return [
        (partial(array.verify, at), array.grid.box(at).volume * array.dtype.itemsize)
        for array in dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Array))
        for at in array.grid.positions()
    ]


def _check(checks: list[_Check], advance: Advance) -> None:
    for read, nbytes in checks:
        read()
        advance(nbytes)
