"""Looking for damage in a step.

`verify` lists all that is wrong with a checkpoint. This stops at the first damage, can be divided
among ranks, and passes over files that no load reads, such as a `config.json` that was edited.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from functools import partial
from typing import NamedTuple

from zshard.browse.verify import is_outage
from zshard.engine.array import Array
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.errors import CorruptCheckpointError, StorageError
from zshard.formats.contents import Contents, LargeValue, RankValues
from zshard.formats.native.ownership import CHECKPOINT
from zshard.geometry.box import Shape
from zshard.spec import keys
from zshard.storage import waiting
from zshard.storage.commit.ownership import has_bookkeeping, inventory_for
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.trees import Tree

_SECONDS_BEFORE_A_SECOND_TRY = 1.0


class Finding(NamedTuple):
    reason: str = ""  # empty if nothing is wrong
    chunk: str = ""  # the label of the damaged chunk, if a chunk was at fault
    is_io_error: bool = False  # the cause may then be a bad sector, or only a failing mount


class _Chunk(NamedTuple):
    array: Array
    position: Shape

    @property
    def label(self) -> str:
        """A name for the chunk that is the same in each step of a run."""
        return f"{self.array.name}{self.position}"

    @property
    def nbytes(self) -> int:
        return self.array.grid.box(self.position).volume * self.array.dtype.itemsize


def has_lost_manifest(store: Store) -> bool:
    """Whether a checkpoint's files are here without a manifest, a save or a deletion."""
    if store.has(keys.METADATA) or has_bookkeeping(store):
        return False
    # Both checks are made again, since a save may have begun, or even committed, meanwhile.
    found = inventory_for(store, CHECKPOINT)
    return found is not None and not has_bookkeeping(store) and not store.has(keys.METADATA)


def find_damage(
    contents: Contents,
    part: int = 0,
    parts: int = 1,
    *,
    among: Container[str] | None = None,
    progress: Progress = False,
) -> Finding:
    """Check one of a step's `parts`, or only the chunks whose labels are in `among`.

    An outage of the store is raised, and not reported as damage.
    """

    def look() -> Finding:
        at_fault: dict[Exception, str] = {}
        try:
            chunks = [
                chunk
                for chunk in _chunks_of_part(contents, part, parts)
                if among is None or chunk.label in among
            ]
            work = [
                Work(partial(_check, batch, at_fault), sum(chunk.nbytes for chunk in batch))
                for batch in batched(chunks, lambda chunk: chunk.nbytes, contents.store.task_bytes)
            ]
            with reporting(progress, "check", sum(task.nbytes for task in work)) as advance:
                run("check", work, threads=contents.store.read_threads, advance=advance)
        except (CorruptCheckpointError, StorageError) as error:
            if is_outage(error):
                raise
            return Finding(str(error), at_fault.get(error, ""), isinstance(error, OSError))
        return Finding()

    if (finding := look()).is_io_error:
        waiting.wait(_SECONDS_BEFORE_A_SECOND_TRY)
        finding = look()
    return finding


def _chunks_of_part(contents: Contents, part: int, parts: int) -> list[_Chunk]:
    """The chunks to check. Large and per-rank values are read, since they may hold tensors."""
    leaves = [leaf for _, leaf in trees.leaves(contents.tree)]
    chunks = _chunks(leaves)[part::parts]
    for value in _values(leaves, part, parts):
        chunks += _chunks([leaf for _, leaf in trees.leaves(value)])
    return chunks


def _values(leaves: list[object], part: int, parts: int) -> Iterator[Tree]:
    yield from (leaf.read() for leaf in leaves[part::parts] if type(leaf) is LargeValue)
    for leaf in leaves:
        if type(leaf) is RankValues:
            yield from (leaf[rank] for rank in leaf if rank % parts == part)


def _chunks(leaves: list[object]) -> list[_Chunk]:
    arrays = dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Array))
    return [_Chunk(array, at) for array in arrays for at in array.grid.positions()]


def _check(chunks: list[_Chunk], at_fault: dict[Exception, str], advance: Advance) -> None:
    for chunk in chunks:
        try:
            chunk.array.verify(chunk.position)
        except Exception as error:
            at_fault[error] = chunk.label
            raise
        advance(chunk.nbytes)
