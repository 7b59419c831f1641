"""Checking every stored byte of a checkpoint."""

from __future__ import annotations

import errno
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from dask.utils import format_bytes

from zshard.browse.display import Display, Section, Shown, count
from zshard.browse.folding import fold
from zshard.engine.array import Array
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.errors import CorruptCheckpointError, StorageError, UnsupportedValueError
from zshard.formats.contents import Contents, LargeValue, RankValues
from zshard.formats.native.array import StoredArray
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


class SoundChunks:
    """The chunks that the last checkpoint had sound. The next need not read those that it shares.

    The steps of an incremental run share files by hard links, which only a folder has.
    """

    def __init__(self) -> None:
        self._sound: set[Hashable] = set()
        self._marks: list[tuple[int, Hashable]] = []

    def others(self, chunks: list[_Chunk], store: Store) -> list[_Chunk]:
        """Those of a checkpoint's chunks that have to be read."""
        files = {file.key: file[1:] for file in store.statuses()} if store.is_folder else {}
        marks = [_mark(chunk, files) for chunk in chunks]
        pairs = list(zip(chunks, marks, strict=True))
        self._marks = [(chunk.number, mark) for chunk, mark in pairs if mark is not None]
        return [chunk for chunk, mark in pairs if mark not in self._sound]

    def settle(self, damaged: Container[int | str]) -> None:
        self._sound = {mark for number, mark in self._marks if number not in damaged}


def _mark(chunk: _Chunk, files: Mapping[str, Hashable]) -> Hashable:
    """Equal only for the same bytes of the same files, checked against the same expectations."""
    array = chunk.array
    if not files or not isinstance(array, StoredArray):
        return None
    try:
        extent, footer = array.locate(chunk.position)
    except (CorruptCheckpointError, StorageError):
        return None  # reading it will say why
    held_in = files.get(extent.key), files.get(footer.key or extent.key)
    return held_in, extent.offset, extent.size, array.entry.spec, chunk.position, footer.identity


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
        if self.ok:
            facts.append(("note", "verify checks the bytes; stats finds NaNs and infinities"))
        rows = list(self.damaged.items())
        unchecked = [[label] for label in fold(dict.fromkeys(self.unchecked))]
        sections = [
            Section("damaged", count(len(rows), "name"), rows, is_open=True),
            Section("unchecked", count(len(self.unchecked), "name"), unchecked, header=["name"]),
        ]
        return Display(title, facts, ["name", "damage"], rows, sections)


def verify(
    contents: Contents, client: Client | None, progress: Progress, known: SoundChunks | None = None
) -> VerifyReport:
    damaged: dict[str, str] = {}
    names: dict[Array, dict[str, None]] = {}
    unchecked: list[str] = []
    if contents.refresh is not None and not contents.refresh():
        where = contents.store.where(keys.METADATA)
        damaged["(metadata)"] = f"{where} has changed or gone since it was opened; open it again"
    _gather(contents.tree, (), names, damaged, unchecked)
    arrays, store = list(names), contents.store
    chunks = _chunks_of(arrays)
    if known is not None:
        chunks = known.others(chunks, store)
    work = _chunk_work(chunks, store, _check_whole)
    for files in batched(contents.metadata().items(), lambda _: 0, store.task_bytes):
        work.append(Work(partial(_check_metadata, store, files), 0))
    findings = _run(work, store, client, progress)
    if contents.save_id is not None:  # the files of other formats have no checksums
        checks = [Work(partial(_check_file, contents.files, name), 0) for name in contents.files]
        findings += _run(checks, store, None, None)
    if known is not None:
        known.settle({subject for subject, _ in findings})
    for subject, reason in findings:
        for name in names[arrays[subject]] if isinstance(subject, int) else [subject]:
            damaged.setdefault(name, reason)
    unchecked += [name for array in arrays if not array.has_checksums for name in names[array]]
    total = sum(chunk.nbytes for chunk in chunks)
    return VerifyReport(damaged, [name for name in unchecked if name not in damaged], total)


def unloadable(
    arrays: Sequence[Array], store: Store, client: Client | None, progress: Progress
) -> dict[Array, str]:
    """The arrays that a load would fail on, and why. Only other Zarr readers mind other damage."""
    findings = _run(_chunk_work(_chunks_of(arrays), store, _check_used), store, client, progress)
    return {arrays[int(number)]: reason for number, reason in reversed(findings)}


def _chunks_of(arrays: Sequence[Array]) -> list[_Chunk]:
    return [_Chunk(n, array, at) for n, array in enumerate(arrays) for at in array.grid.positions()]


def _chunk_work(
    chunks: list[_Chunk], store: Store, check: Callable[[_Chunk], None]
) -> list[Work[list[_Finding]]]:
    return [
        Work(partial(_check_chunks, check, batch), sum(chunk.nbytes for chunk in batch))
        for batch in batched(chunks, lambda chunk: chunk.nbytes, store.task_bytes)
    ]


def _run(
    work: list[Work[list[_Finding]]], store: Store, client: Client | None, progress: Progress
) -> list[_Finding]:
    with reporting(progress, "verify", sum(task.nbytes for task in work)) as advance:
        found = run("verify", work, threads=store.read_threads, client=client, advance=advance)
    return [finding for batch in found for finding in batch]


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


def _check_whole(chunk: _Chunk) -> None:
    chunk.array.verify(chunk.position)


def _check_used(chunk: _Chunk) -> None:
    """A format with no checksums of zshard's may still have a check of its own."""
    kind = Array if chunk.array.has_checksums else type(chunk.array)
    kind.verify(chunk.array, chunk.position)


def _check_chunks(
    check: Callable[[_Chunk], None], chunks: list[_Chunk], advance: Advance
) -> list[_Finding]:
    findings = []
    for chunk in chunks:
        findings += _damage(chunk.number, partial(check, chunk))
        advance(chunk.nbytes)
    return findings


def _check_file(files: Mapping[str, bytes], name: str, advance: Advance) -> list[_Finding]:
    return _damage(name, partial(files.__getitem__, name))


def _damage(subject: int | str, read: Callable[[], object]) -> list[_Finding]:
    try:
        read()
    except (CorruptCheckpointError, StorageError) as error:
        if is_outage(error):
            raise
        return [_Finding(subject, str(error))]
    return []


def is_outage(error: Exception) -> bool:
    """Whether the store failed in a way that says nothing about the data."""
    return isinstance(error, StorageError) and error.errno not in (errno.EIO, errno.EISDIR)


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
