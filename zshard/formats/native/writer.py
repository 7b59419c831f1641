"""The records that write chunks: as objects of their own, or end to end in a pack."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from zshard.engine.buffers import Source
from zshard.engine.executor.writes import run_writes
from zshard.engine.records import ObjectWrite, Write
from zshard.engine.scheduler import Advance
from zshard.engine.write_patterns import write_pattern
from zshard.formats.native.array import footer_of
from zshard.geometry.box import Box, Shape
from zshard.spec import keys
from zshard.spec.array_spec import ArraySpec
from zshard.spec.chunk import crc32c
from zshard.spec.manifest import ArrayEntry
from zshard.spec.table import PackEntry
from zshard.storage.store import Store


@lru_cache(maxsize=1024)
def _box_of(spec: ArraySpec, position: Shape) -> Box:
    return spec.grid.box(position)


class ChunkWrite(NamedTuple):
    """A chunk to write. Its source is addressed in the array's coordinates."""

    entry: ArrayEntry
    position: Shape
    source: Source

    @property
    def box(self) -> Box:
        return _box_of(self.entry.spec, self.position)

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.entry.spec.dtype.itemsize


class Packed(NamedTuple):
    """The chunks of one scope in one pack: their numbers, and their table entries end to end."""

    pack: int
    scope: int
    numbers: list[int]
    entries: bytes


def packed(chunks: Iterable[tuple[int, int, PackEntry]]) -> list[Packed]:
    """From each chunk's scope, number and place."""
    groups: dict[tuple[int, int], dict[int, bytes]] = defaultdict(dict)
    for scope, number, entry in chunks:
        groups[entry.pack, scope][number] = entry.encode()
    return [
        Packed(pack, scope, list(entries), b"".join(entries.values()))
        for (pack, scope), entries in groups.items()
    ]


def placed(chunks: list[ChunkWrite], pack: int, sizes: list[int]) -> list[Packed]:
    """For chunks of these stored sizes, which lie end to end in one pack."""
    offsets = accumulate(sizes, initial=0)
    return packed(
        (chunk.entry.scope, chunk.entry.number(chunk.position), PackEntry(pack, offset, size))
        for chunk, size, offset in zip(chunks, sizes, offsets, strict=False)
    )


class Destination(NamedTuple):
    store: Store
    save_id: str
    packed: bool
    may_repeat: bool  # a cluster may run a task twice, even at once
    is_described: bool = False  # the manifest's arrays and groups already have their zarr.json

    def write(self, chunks: list[ChunkWrite], advance: Advance) -> list[Packed]:
        if self.packed:
            # A random name, so that a repeated task never writes over the pack that gets used.
            return self.write_pack(chunks, secrets.randbits(64), advance)
        objects = [each for chunk in chunks for each in self.objects(chunk)]
        run_writes(self.store, objects, advance, may_repeat=self.may_repeat)
        return []

    def _resolve(self, chunk: ChunkWrite) -> Write:
        spec = chunk.entry.spec
        footer = footer_of(chunk.entry, chunk.position, self.save_id, self.packed)
        box = chunk.box
        pattern = write_pattern(footer.tiling, box.size, spec.compression)
        return Write(chunk.source, box.offset, pattern, footer)

    def objects(self, chunk: ChunkWrite) -> Iterator[ObjectWrite]:
        """In the plain layout, the chunk's own, and then perhaps its array's zarr.json."""
        record, folder, spec = self._resolve(chunk), chunk.entry.folder, chunk.entry.spec
        yield ObjectWrite(keys.chunk_key(folder, chunk.position), [record], chunk.nbytes)
        if self.is_described and not chunk.entry.scope:
            return
        # One of an array's writers also describes it. Which one varies, to spread the work.
        number = record.footer.identity.number - chunk.entry.first
        if number == crc32c(folder.encode()) % spec.grid.size:
            metadata = spec.zarr_metadata
            yield ObjectWrite(f"{folder}/{keys.METADATA}", [metadata], len(metadata))

    def write_pack(
        self, chunks: list[ChunkWrite], pack: int, advance: Advance, *, may_repeat: bool = False
    ) -> list[Packed]:
        key, nbytes = keys.pack_key(self.save_id, pack), sum(chunk.nbytes for chunk in chunks)
        record = ObjectWrite(key, [*map(self._resolve, chunks)], nbytes)
        (sizes,) = run_writes(self.store, [record], advance, may_repeat=may_repeat)
        return placed(chunks, pack, sizes)
