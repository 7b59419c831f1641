"""Checking every stored byte of a checkpoint."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from dask.utils import format_bytes

from zshard.browse.display import Display, Shown, count
from zshard.engine.array import Array
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.errors import CorruptCheckpointError, StorageError, UnsupportedValueError
from zshard.formats.contents import Contents, LargeValue, RankValues
from zshard.geometry.box import Shape
from zshard.spec import keys, limits
from zshard.spec.hierarchy import is_equivalent
from zshard.spec.values import Unreadable
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.trees import Tree

if TYPE_CHECKING:
    from distributed import Client


class _Chunk(NamedTuple):
    number: int  # of its array, which stands for the array in a worker's reply
    array: Array
    position: Shape

    @property
    def nbytes(self) -> int:
        return self.array.grid.box(self.position).volume * self.array.dtype.itemsize


class _Finding(NamedTuple):
    subject: int | str  # an array's number, or a name
    reason: str


@dataclass(frozen=True, repr=False)
class VerifyReport(Shown):
    """What `verify` found. It is true if `ok`.

    Attributes:
        damaged: Each damaged tensor, value or file by name, with what is wrong.
        unchecked: Names in other formats, which have no checksums that zshard checks.
        bytes_checked: The size of all the tensors that were read.
    """

    damaged: dict[str, str]
    unchecked: list[str]
    bytes_checked: int

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged."""
        return not self.damaged

    def __bool__(self) -> bool:
        return self.ok

    def _display(self) -> Display:
        facts = [("read", format_bytes(self.bytes_checked))]
        if self.unchecked:
            facts.append(("unchecked", f"{count(len(self.unchecked), 'name')} with no checksums"))
        title = "No damage found" if self.ok else f"Damaged: {len(self.damaged):,}"
        return Display(title, facts, ["name", "damage"], list(self.damaged.items()))


def verify(contents: Contents, client: Client | None, progress: Progress) -> VerifyReport:
    damaged: dict[str, str] = {}
    names: dict[Array, dict[str, None]] = {}
    unchecked: list[str] = []
    if contents.refresh is not None and not contents.refresh():
        where = contents.store.where(keys.METADATA)
        damaged["(metadata)"] = f"{where} has changed or gone since it was opened; open it again"
    _gather(contents.tree, (), names, damaged, unchecked)
    arrays, store = list(names), contents.store
    chunks = [
        _Chunk(n, array, at) for n, array in enumerate(arrays) for at in array.grid.positions()
    ]
    work: list[Work[Sequence[_Finding]]] = [
        Work(partial(_check_chunks, batch), sum(chunk.nbytes for chunk in batch))
        for batch in batched(chunks, lambda chunk: chunk.nbytes, store.task_bytes)
    ]
    for files in batched(contents.metadata().items(), lambda _: 0, store.task_bytes):
        work.append(Work(partial(_check_metadata, store, files), 0))
    total = sum(array.nbytes for array in arrays)
    with reporting(progress, "verify", total) as advance:
        findings = run("verify", work, threads=store.read_threads, client=client, advance=advance)
    if contents.save_id is not None:  # the files of other formats have no checksums
        checks = [Work(partial(_check_file, contents.files, name), 0) for name in contents.files]
        findings += run("verify", checks, threads=store.read_threads)
    for subject, reason in (finding for batch in findings for finding in batch):
        for name in names[arrays[subject]] if isinstance(subject, int) else [subject]:
            damaged.setdefault(name, reason)
    unchecked += [name for array in arrays if not array.has_checksums for name in names[array]]
    return VerifyReport(damaged, [name for name in unchecked if name not in damaged], total)


def _gather(
    tree: Tree,
    base: trees.Path,
    names: dict[Array, dict[str, None]],
    damaged: dict[str, str],
    unreadable: list[str],
) -> None:
    """Find every array, reading the large and per-rank values on the way."""
    found = list(trees.leaves(tree, base))
    # Arrays first, so that they are named as the checkpoint names them.
    found.sort(key=lambda pair: not isinstance(pair[1], Array))
    unique = trees.unique_names(path for path, _ in found)
    for name, (path, leaf) in zip(unique, found, strict=True):
        readers = []
        if isinstance(leaf, Array):
            names.setdefault(leaf, {})[name] = None
        elif type(leaf) is Unreadable:
            unreadable.append(name)
        elif type(leaf) is LargeValue:
            readers = [leaf.read]
        elif type(leaf) is RankValues:
            readers = [partial(leaf.__getitem__, rank) for rank in leaf]
        for read in readers:
            try:
                _gather(read(), path, names, damaged, unreadable)
            except (CorruptCheckpointError, UnsupportedValueError) as error:
                damaged.setdefault(name, str(error))


def _check_chunks(chunks: list[_Chunk], advance: Advance) -> list[_Finding]:
    findings = []
    for chunk in chunks:
        findings += _damage(chunk.number, partial(chunk.array.verify, chunk.position))
        advance(chunk.nbytes)
    return findings


def _check_file(files: Mapping[str, bytes], name: str, advance: Advance) -> list[_Finding]:
    return _damage(name, partial(files.__getitem__, name))


def _damage(subject: int | str, read: Callable[[], object]) -> list[_Finding]:
    try:
        read()
    except (CorruptCheckpointError, StorageError) as error:
        if isinstance(error, StorageError) and error.errno not in (errno.EIO, errno.EISDIR):
            raise  # an outage says nothing about the data
        return [_Finding(subject, str(error))]
    return []


def _check_metadata(
    store: Store, files: list[tuple[str, bytes]], advance: Advance
) -> list[_Finding]:
    """zshard reads only the manifest, but other Zarr readers rely on these."""
    return [
        _Finding(
            keys.display_name(key.rpartition("/")[0]),
            f"{store.where(key)} is missing or changed. zshard can still load the data, but other "
            "Zarr readers cannot; reshard writes a sound copy",
        )
        for key, expected in files
        if not is_equivalent(store.get(key, limits.DOCUMENT_BYTES), expected)
    ]
