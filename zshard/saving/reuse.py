"""Each rank's side of an incremental save: it hashes its chunks, and links the unchanged ones."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import TypeVar

from zshard.coordination.coordinator import Coordinator
from zshard.coordination.messages import M
from zshard.engine.executor.chunks import blaming
from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.errors import CorruptCheckpointError, StorageError
from zshard.formats.native.array import Origin, StoredArray, forget_tables
from zshard.formats.native.output import put_all
from zshard.formats.native.writer import ChunkWrite, Destination, Packed, packed
from zshard.saving.hashes import added, has_same_bytes, hash_of
from zshard.saving.messages import BasePlan, Hashes, Linked, PartialHash, Reused, ToLink, Unlinked
from zshard.saving.rank_writer import TakenOver
from zshard.saving.request import BaseChoice
from zshard.saving.reuse_plan import ReusePlanner
from zshard.saving.scrubbing import windows_to_read
from zshard.spec import keys
from zshard.spec.hierarchy import zarr_metadata
from zshard.spec.manifest import Catalog
from zshard.spec.table import PackEntry
from zshard.storage.posix import cores_per_rank
from zshard.storage.store import Link, Store

T = TypeVar("T")
Reply = TypeVar("Reply", bound=tuple[object, ...])

_HASH_TASK_BYTES = 64 << 20
_LINKS_IN_A_TASK = 1024
_NO_ARRAY = -1


class Reuse:
    """`chunks` has the chunks that this rank would write, by the number of their array."""

    def __init__(
        self,
        coordinator: Coordinator,
        destination: Destination,
        catalog: Catalog,
        chunks: dict[int, list[ChunkWrite]],
        plan: BasePlan,
        choice: BaseChoice | None,
    ) -> None:
        self._coordinator, self._destination, self._chunks = coordinator, destination, chunks
        self._catalog = catalog
        self._arrays = {array.number: array for array in plan.arrays}
        self._origin: Origin | None = None  # stays None on a rank that was given no base
        if choice is not None and plan.arrays:
            store = choice.store(plan.name)
            if destination.store.can_link(store):
                self._origin = Origin(store, plan.save_id, destination.packed)
        self._started = time.monotonic()
        self._failed: set[int] = set()  # arrays that differ from the base, or are unsound in it
        self._damage: str | None = None
        self._entries: dict[int, PackEntry] = {}  # by the chunks' new numbers

    def run(self, planner: ReusePlanner | None) -> TakenOver:
        """Only rank 0 has a planner."""
        forget_tables()  # the base's pack table may have been damaged since it was last read
        wanted = self._ask(self._hash(), ToLink, planner.to_link if planner else None)
        if not wanted.arrays:
            return TakenOver(wanted.unchanged, (), [])
        reused = self._ask(self._link(wanted), Reused, planner.reused if planner else None)
        if reused.arrays != wanted.arrays:
            # Each rank deletes the links that it made. NFS could hide another rank's deletion from
            # the rank that is about to write there.
            dropped = set(wanted.arrays).difference(reused.arrays)
            links = self._chunk_links(dropped) + self._pack_links(wanted.packs, reused.packs)
            with self._coordinator.busy():
                self._destination.store.delete([link.new for _, link in links])
            # No rank writes until all have deleted, since a deletion also removes empty folders.
            self._ask(Unlinked(), Unlinked, lambda _: Unlinked())
        with self._coordinator.busy():
            self._describe()
        return TakenOver(
            wanted.unchanged, reused.arrays, self._packs(reused.arrays), is_described=True
        )

    @cached_property
    def _metadata(self) -> dict[str, bytes]:
        """This rank's share of the zarr.json files of all arrays and groups, changed or not."""
        objects = {} if self._destination.packed else zarr_metadata(self._catalog)
        return dict(islice(objects.items(), self._coordinator.rank, None, self._coordinator.size))

    def _describe(self) -> None:
        store, objects = self._destination.store, self._metadata
        if store.is_folder:  # a linked zarr.json stays only if it has the right bytes
            objects = {key: data for key, data in objects.items() if not _holds(store, key, data)}
        put_all(store, objects)

    def _packs(self, arrays: Iterable[int]) -> list[Packed]:
        own = self._own(arrays) if self._destination.packed else []
        numbers = (chunk.entry.number(chunk.position) for _, chunk in own)
        return packed((0, number, self._entries[number]) for number in numbers)

    def _heartbeat(self, nbytes: int) -> None:
        self._coordinator.heartbeat()

    def _ask(
        self, message: M, kind: type[Reply], answer: Callable[[list[M]], Reply] | None
    ) -> Reply:
        reply = None
        if (messages := self._coordinator.gather(message)) and answer is not None:
            with self._coordinator.busy():
                reply = answer(messages)
        return self._coordinator.broadcast(kind, reply)

    def _own(self, arrays: Iterable[int]) -> list[tuple[int, ChunkWrite]]:
        return [(array, chunk) for array in arrays for chunk in self._chunks.get(array, ())]

    def _run(
        self, label: str, call: Callable[..., list[T]], batches: Iterable[object], threads: int
    ) -> list[T]:
        work: list[Work[list[T]]] = [Work(partial(call, batch), 0) for batch in batches]
        done = run(label, work, threads=threads, advance=self._heartbeat)
        return [result for batch in done for result in batch]

    def _hash(self) -> Hashes:
        batches = batched(self._own(self._chunks), lambda pair: pair[1].nbytes, _HASH_TASK_BYTES)
        parts = self._run("hash", _hash_batch, batches, min(cores_per_rank(), 8))
        self._read_base([n for n, a in self._arrays.items() if not a.has_hash], self._compare)
        return Hashes(added(parts), sorted(self._failed), self._damage, blaming.damage_met)

    def _compare(
        self, array: int, chunk: ChunkWrite, stored: StoredArray, advance: Advance
    ) -> None:
        if not has_same_bytes(chunk, stored, advance):
            self._failed.add(array)

    def _link(self, wanted: ToLink) -> Linked:
        self._damage, turns = None, dict(zip(wanted.arrays, wanted.turns, strict=True))

        def check(array: int, chunk: ChunkWrite, stored: StoredArray, advance: Advance) -> None:
            stored.verify(chunk.position, advance, windows_to_read(chunk, turns[array]))
            if self._destination.packed:
                number = chunk.entry.number(chunk.position)
                self._entries[number] = stored.pack_entry(chunk.position)

        self._read_base(wanted.arrays, check)
        sound = (array for array in wanted.arrays if array not in self._failed)
        links = self._chunk_links(sound)
        # Each zarr.json takes a disk block, so link those too.
        if self._destination.store.is_folder:
            links += [(_NO_ARRAY, Link(key, key)) for key in self._metadata]
        # Sorted by folder, so that each folder is synced once.
        self._failed.update(self._refused(sorted(links, key=lambda pair: pair[1]), wanted))
        refused_packs = self._refused(self._pack_links(wanted.packs), wanted)
        return Linked(sorted(self._failed.intersection(wanted.arrays)), refused_packs, self._damage)

    def _read_base(
        self, arrays: Iterable[int], visit: Callable[[int, ChunkWrite, StoredArray, Advance], None]
    ) -> None:
        own = self._own(arrays)
        if (origin := self._origin) is None:
            self._failed.update(array for array, _ in own)
            return

        def read(batch: list[tuple[int, ChunkWrite]], advance: Advance) -> list[None]:
            for array, chunk in batch:
                known = self._arrays[array]
                entry = chunk.entry._replace(first=known.first, reused=known.reused)
                stored = StoredArray(keys.display_name(entry.folder), origin, entry)
                try:
                    if array not in self._failed:
                        visit(array, chunk, stored, advance)
                except (CorruptCheckpointError, StorageError) as error:
                    if origin.store.last_outage() > self._started:
                        raise  # the store is down, so every other read and write would wait too
                    self._failed.add(array)
                    self._damage = self._damage or str(error)
                advance(0)
            return []

        batches = batched(own, lambda pair: pair[1].nbytes, origin.store.task_bytes)
        self._run("check", read, batches, origin.store.read_threads)

    def _chunk_links(self, arrays: Iterable[int]) -> list[tuple[int, Link]]:
        own = [] if self._destination.packed else self._own(arrays)
        return [
            (n, Link(key, key)) for n, chunk in own for key in chunk.entry.files(chunk.position)
        ]

    def _pack_links(
        self, packs: tuple[int, ...], but: Iterable[int] = ()
    ) -> list[tuple[int, Link]]:
        """This rank's share of the links to packs. A pack may hold chunks of several ranks."""
        share = set(packs[self._coordinator.rank :: self._coordinator.size]).difference(but)
        old, new = self._origin.save_id if self._origin else "", self._destination.save_id
        return [(pack, Link(keys.pack_key(old, pack), keys.pack_key(new, pack))) for pack in share]

    def _refused(self, links: list[tuple[int, Link]], wanted: ToLink) -> list[int]:
        """Make the links. Returns the array or pack number of each that the store refused."""
        if (origin := self._origin) is None:
            return [number for number, _ in links]
        store = self._destination.store

        def link(batch: list[tuple[int, Link]], advance: Advance) -> list[int]:
            def each_link() -> Iterator[Link]:
                for _, each in batch:
                    advance(0)
                    yield each

            made = store.link(origin.store, each_link(), synced=wanted.are_synced)
            return [number for (number, _), is_made in zip(batch, made, strict=True) if not is_made]

        # In a folder, a batch of links shares its syncs. On an object store each is a copy that may
        # take long, so each is a task.
        count = (
            min(len(links) // store.write_threads + 1, _LINKS_IN_A_TASK) if store.is_folder else 1
        )
        batches = [links[at : at + count] for at in range(0, len(links), count)]
        return self._run("link", link, batches, store.write_threads)


def _hash_batch(batch: list[tuple[int, ChunkWrite]], advance: Advance) -> list[PartialHash]:
    return [PartialHash(array, 1, hash_of(chunk, advance)) for array, chunk in batch]


def _holds(store: Store, key: str, data: bytes) -> bool:
    with suppress(CorruptCheckpointError, StorageError):
        return store.get(key, len(data)) == data
    return False
