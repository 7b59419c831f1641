"""copy: the very same checkpoint at another path, checked where it has arrived."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from zshard.browse.checkpoint import Checkpoint, Source, contents_of
from zshard.engine.executor.chunks import blaming
from zshard.engine.progress import Progress, check_progress, reporting
from zshard.engine.scheduler import Advance, Work, batched, check_client, run
from zshard.errors import (
    CheckpointExistsError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedValueError,
    listing,
    warn,
)
from zshard.formats.contents import Contents
from zshard.formats.detect import open_contents
from zshard.formats.native.documents import read_manifest
from zshard.formats.native.output import Options, require_shared_storage
from zshard.formats.native.ownership import CHECKPOINT
from zshard.formats.native.parts import Part, parts_of, pieces
from zshard.spec import keys, limits
from zshard.spec.manifest import Manifest
from zshard.storage.commit.ownership import is_bookkeeping
from zshard.storage.commit.resuming import resumable
from zshard.storage.locate import Location, StorageOptions, locate_output, second_options
from zshard.storage.store import TEMPORARY, FileStatus, Link, Store, folders_of

if TYPE_CHECKING:
    from distributed import Client


def copy(
    path: Source,
    dst: Location,
    *,
    overwrite: bool = False,
    client: Client | None = None,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
    progress: Progress = None,
) -> Checkpoint:
    """Copy a zshard checkpoint byte for byte to any store, and return the copy, opened.

    What arrives is checked against the checksums, and `dst` appears whole or not at all. After a
    kill or a failure, the same call goes on where it stopped. If `dst` already is a sound copy,
    it is only checked.

    Args:
        path: A zshard checkpoint, by its path or opened. For anything else, use `reshard`.
        dst: Where to write.
        overwrite: Atomically replace another checkpoint at `dst`, or a damaged copy.
        client: A `distributed.Client` whose workers do the work, instead of this process's threads.
        storage_options: Settings and credentials for the source's URL.
        dst_storage_options: The same for `dst`. By default, `storage_options`.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    check_client(client)
    check_progress(progress)
    options = Options(overwrite)
    target = locate_output(dst, second_options(dst_storage_options, storage_options))
    copy_step(contents_of(path, storage_options), target, options.overwrite, client, progress)
    return Checkpoint(open_contents(target))


class Copied(NamedTuple):
    """A finished copy. A file that its source shares with the next one need not be sent again."""

    target: Store
    keys: Mapping[Hashable, str]  # by the size, time and inode of the source's file


def copy_step(
    contents: Contents,
    target: Store,
    overwrite: bool,
    client: Client | None,
    progress: Progress,
    earlier: Copied | None = None,
) -> Copied:
    target.require_writable()
    source, root = contents.store, _root_of(contents)
    _require_apart(source, target)
    try:
        job = _Copy(source, root, client, progress, earlier)
        job.make(target, overwrite)
    except CorruptCheckpointError:
        if source.get(keys.METADATA, limits.DOCUMENT_BYTES) != root:
            raise _gone(source, "while it was being copied") from None
        raise
    if job.left_out:  # last, since a filter can turn a warning into an error
        warn(
            f"the copy leaves out files that are no part of the checkpoint: {listing(job.left_out)}"
        )
    return Copied(target, {mark: key for key, mark in job.marks.items()})


def _root_of(contents: Contents) -> bytes:
    store = contents.store
    if contents.is_derived or contents.save_id is None:
        what = "derived from" if contents.is_derived else f"in the format {contents.format!r} at"
        raise UnsupportedValueError(
            f"copy takes a zshard checkpoint as it is stored, and this one is {what} "
            f"{store.where()}; zshard.reshard writes it as a new zshard checkpoint"
        )
    root = read_manifest(store)
    if root is None or _decode(store, root).save_id != contents.save_id:
        raise _gone(store, "after it was opened")
    return root


def _decode(store: Store, root: bytes) -> Manifest:
    return Manifest.decode(root, store.where(keys.METADATA))


def _gone(source: Store, when: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{source.where()} was replaced or deleted {when}, so nothing was copied"
    )


def _require_apart(source: Store, target: Store) -> None:
    place = target
    while not _is_same(source, place):
        place, name = place.split()
        if not name:
            return
    how = "is" if place is target else "lies inside"
    raise UnsupportedValueError(
        f"{target.where()} {how} the checkpoint that is to be copied; choose another path"
    )


def _is_same(source: Store, other: Store) -> bool:
    """A source that passed for its own copy might next be deleted."""
    with suppress(OSError):
        if source.is_folder and other.is_folder:
            return os.path.samefile(source.url, other.url)  # as through two mount points
        # Other options may reach the same server, or another with a bucket of that name.
        return source.url == other.url and _root_status(source) == _root_status(other)
    return False


def _root_status(store: Store) -> FileStatus | None:
    return next((status for status in store.statuses() if status.key == keys.METADATA), None)


class _Item(NamedTuple):
    part: Part
    sizes: dict[str, int]  # of its files in the source
    may_have_arrived: bool
    shared: list[Link]  # those of its files that the earlier copy has

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())


class _Copy:
    def __init__(
        self,
        source: Store,
        root: bytes,
        client: Client | None,
        progress: Progress,
        earlier: Copied | None,
    ) -> None:
        self._earlier = earlier
        self._source, self._root, self._client, self._progress = source, root, client, progress
        self._parts = parts_of(source, _decode(source, root))
        self._statuses = {status.key: status for status in source.statuses()}
        self._sizes = {key: self._size(part, key) for part in self._parts for key in part.keys}
        self.marks = {key: file[1:] for key, file in self._statuses.items() if key in self._sizes}
        ours = {keys.METADATA, *self._sizes, *(f for key in self._sizes for f in folders_of(key))}
        self.left_out = sorted(
            key
            for key in self._statuses.keys() - ours
            if not is_bookkeeping(key) and not TEMPORARY.search(key)
        )

    def _size(self, part: Part, key: str) -> int:
        if key in self._statuses:
            return self._statuses[key].size
        # A listing does not follow links to folders.
        with blaming(part.name, self._source, key), closing(self._source.open(key)) as blob:
            return blob.size()

    def make(self, target: Store, overwrite: bool) -> None:
        if self._is_done(target, overwrite):
            return
        try:
            self._write(target, overwrite)
        except CheckpointExistsError:
            if not self._is_done(target, overwrite):  # a rival may have made the same copy
                raise

    def _is_done(self, target: Store, overwrite: bool) -> bool:
        """Whether the target already is a sound copy."""
        for place in target.commits.places_to_read():
            if (root := place.get(keys.METADATA, limits.DOCUMENT_BYTES)) is not None:
                break
        if root != self._root:
            return False
        statuses = list(place.statuses())
        if not (fault := self._shared_file(place, statuses) or self._damage(place, statuses)):
            target.commits.recover(CHECKPOINT)
            return True
        if not overwrite or not target.is_folder:
            advice = "pass overwrite=True" if target.is_folder else "delete it first"
            raise CheckpointExistsError(
                f"{target.where()} already holds this checkpoint, but is no sound copy of it; "
                f"if the source verifies, {advice} to copy it anew. ({fault})"
            )
        return False

    def _shared_file(self, target: Store, statuses: list[FileStatus]) -> str | None:
        theirs = {self._statuses[key].inode for key in self._sizes.keys() & self._statuses}
        shared = (status.key for status in statuses if target.is_folder and status.inode in theirs)
        key = next(shared, None)
        return key and f"{target.where(key)} is a link to the source's file"

    def _damage(self, target: Store, statuses: list[FileStatus]) -> str | None:
        try:
            self._run(partial(_check, target), target, {s.key: s.size for s in statuses})
        except CorruptCheckpointError as error:
            return str(error)
        return None

    def _write(self, target: Store, overwrite: bool) -> None:
        root, on_cluster = self._root, self._client is not None
        with resumable(
            target, CHECKPOINT, root, b"copy" + root, overwrite=overwrite, on_cluster=on_cluster
        ) as attempt:
            earlier = self._earlier.target if self._earlier else None
            transfer = _Transfer(self._source, attempt.store, earlier, may_repeat=on_cluster)
            self._run(transfer.run, attempt.store, attempt.leftovers)
            self._require_all(attempt.store)

    def _require_all(self, target: Store) -> None:
        arrived = {(status.key, status.size) for status in target.statuses()}
        require_shared_storage(target, [key for key, _ in self._sizes.items() - arrived])

    def _run(
        self, task: Callable[[list[_Item], Advance], None], target: Store, there: Mapping[str, int]
    ) -> None:
        items, held = [], self._earlier.keys if self._earlier else {}
        for part in self._parts:
            sizes = {key: self._sizes[key] for key in part.keys}
            shared = [Link(old, key) for key in sizes if (old := held.get(self.marks.get(key)))]
            items.append(_Item(part, sizes, sizes.items() <= there.items(), shared))
        items.sort(key=lambda item: -item.nbytes)  # so that no large file is left for the end
        task_bytes = min(self._source.task_bytes, target.task_bytes)
        work = [
            Work(partial(task, batch), sum(item.nbytes for item in batch))
            for batch in batched(items, lambda item: item.nbytes, task_bytes)
        ]
        threads = max(self._source.write_threads, target.write_threads)
        with reporting(self._progress, "copy", sum(self._sizes.values())) as advance:
            run("copy", work, threads=threads, client=self._client, advance=advance)


def _check(target: Store, items: list[_Item], advance: Advance) -> None:
    for item in items:
        item.part.check(target, advance)
        if not item.may_have_arrived:
            where = target.where(item.part.keys[0])
            raise CorruptCheckpointError(f"{where} has another size, or lies behind a link")
        advance(item.nbytes)


def _is_sound(part: Part, store: Store, advance: Advance) -> bool:
    try:
        part.check(store, advance)
    except CorruptCheckpointError:
        return False
    return True


class _Transfer(NamedTuple):
    source: Store
    target: Store
    earlier: Store | None
    may_repeat: bool  # a cluster may run a task twice, even at once

    def run(self, items: list[_Item], advance: Advance) -> None:
        wanted = []
        for item in items:
            if item.may_have_arrived and _is_sound(item.part, self.target, advance):
                advance(item.nbytes)
            else:
                wanted.append(item)
        self._send(wanted, advance)
        for part in (item.part for item in wanted):
            if not _is_sound(part, self.target, advance):
                part.check(self.source, advance)  # only now is the source read a second time
                raise StorageError(
                    f"{self.target.where(part.keys[0])} was damaged on its way or in that store, "
                    "since the source's is sound; copy again, which keeps what did arrive"
                )

    def _send(self, items: list[_Item], advance: Advance) -> None:
        linked = self._link([link for item in items for link in item.shared])
        with self.target.batch(may_repeat=self.may_repeat) as write:
            for item in items:
                for key, size in item.sizes.items():
                    if key in linked or self._copied_by_server(key):
                        advance(size)
                    else:
                        write(key, partial(self._read, item.part.name, key, size, advance), size)

    def _link(self, links: list[Link]) -> set[str]:
        if not links or self.earlier is None or not self.target.can_link(self.earlier):
            return set()
        done = self.target.link(self.earlier, links, synced=True)
        return {link.new for link, is_done in zip(links, done, strict=True) if is_done}

    def _copied_by_server(self, key: str) -> bool:
        """Never on a file system, where a link would share the source's fate."""
        if self.target.is_folder or not self.target.can_link(self.source):
            return False
        return all(self.target.link(self.source, [Link(key, key)]))

    def _read(self, name: str, key: str, size: int, advance: Advance) -> Iterator[memoryview]:
        with blaming(name, self.source, key):
            for piece in pieces(self.source, key, size):
                yield piece
                advance(len(piece))
