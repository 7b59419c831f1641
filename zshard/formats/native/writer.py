"""The records that write chunks: as objects of their own, or end to end in a pack."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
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
    def nbytes(self) -> int:
        spec = self.entry.spec
        return _box_of(spec, self.position).volume * spec.dtype.itemsize


class Packed(NamedTuple):
    """The chunks of one scope in one pack: their numbers, and their table entries end to end."""

    pack: int
    scope: int
    numbers: list[int]
    entries: bytes


class Destination(NamedTuple):
    store: Store
    save_id: str
    packed: bool
    may_repeat: bool  # a cluster may run a task twice, even at once

    def write(self, chunks: list[ChunkWrite], advance: Advance) -> list[Packed]:
        if self.packed:
            return self._write_pack(chunks, advance)
        objects = [each for chunk in chunks for each in self._objects(chunk)]
        run_writes(self.store, objects, advance, may_repeat=self.may_repeat)
        return []

    def _resolve(self, chunk: ChunkWrite) -> Write:
        spec = chunk.entry.spec
        footer = footer_of(chunk.entry, chunk.position, self.save_id, self.packed)
        box = _box_of(spec, chunk.position)
        pattern = write_pattern(footer.tiling, box.size, spec.compression)
        return Write(chunk.source, box.offset, pattern, footer)

    def _objects(self, chunk: ChunkWrite) -> Iterator[ObjectWrite]:
        record, folder, spec = self._resolve(chunk), chunk.entry.folder, chunk.entry.spec
        yield ObjectWrite(keys.chunk_key(folder, chunk.position), [record], chunk.nbytes)
        # One of an array's writers also describes it. Which one varies, to spread the work.
        number = record.footer.identity.number - chunk.entry.first
        if number == crc32c(folder.encode()) % spec.grid.size:
            metadata = spec.zarr_metadata
            yield ObjectWrite(f"{folder}/{keys.METADATA}", [metadata], len(metadata))

    def _write_pack(self, chunks: list[ChunkWrite], advance: Advance) -> list[Packed]:
        # A random name, so that a repeated task never writes over the pack that gets used.
        pack, records = secrets.randbits(64), list(map(self._resolve, chunks))
        key, nbytes = keys.pack_key(self.save_id, pack), sum(chunk.nbytes for chunk in chunks)
        (sizes,) = run_writes(self.store, [ObjectWrite(key, [*records], nbytes)], advance)
        by_scope: dict[int, dict[int, bytes]] = defaultdict(dict)
        offset = 0
        for record, size in zip(records, sizes, strict=True):
            identity = record.footer.identity
            by_scope[identity.scope][identity.number] = PackEntry(pack, offset, size).encode()
            offset += size
        return [
            Packed(pack, scope, list(entries), b"".join(entries.values()))
            for scope, entries in by_scope.items()
        ]
