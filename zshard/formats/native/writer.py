"""Writing chunks as objects of their own, or end to end in a pack."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import NamedTuple

from zshard.engine.encoder import ChunkWrite, Encoder
from zshard.engine.scheduler import Advance
from zshard.spec import keys
from zshard.spec.chunk import crc32c
from zshard.spec.table import PackEntry
from zshard.storage.store import Store, Write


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
        with self.store.batch(may_repeat=self.may_repeat and not self.packed) as write:
            if self.packed:
                return self._write_pack(write, chunks, advance)
            for item in chunks:
                self._write_object(write, item, advance)
        return []

    def _write_object(self, write: Write, item: ChunkWrite, advance: Advance) -> None:
        key = keys.chunk_key(item.entry.folder, item.position)
        footers: list[bytes] = []

        def produce() -> Iterator[memoryview]:
            encoder = Encoder(self.save_id, advance)
            footers.append((yield from encoder.tiles(item)))
            if item.entry.spec.tile is not None:
                encoder.append(footers[-1])
            yield encoder.flush()

        write(key, produce, item.nbytes)
        if item.entry.spec.tile is None:
            write(key + keys.FOOTER_SUFFIX, lambda: footers[-1:], len(footers[-1]))
        # One of an array's writers also describes it. Which one varies, to spread the work.
        folder, spec = item.entry.folder, item.entry.spec
        if item.number - item.entry.first == crc32c(folder.encode()) % spec.grid.size:
            write(f"{folder}/{keys.METADATA}", lambda: [spec.zarr_metadata], 0)

    def _write_pack(self, write: Write, chunks: list[ChunkWrite], advance: Advance) -> list[Packed]:
        # A random name, so that a repeated task never writes over the pack that gets used.
        pack = secrets.randbits(64)
        entries: list[bytes] = []

        def produce() -> Iterator[memoryview]:
            entries.clear()
            encoder = Encoder(self.save_id, advance)
            for item in chunks:
                start = encoder.position
                encoder.append((yield from encoder.tiles(item)))
                entries.append(PackEntry(pack, start, encoder.position - start).encode())
            yield encoder.flush()

        write(keys.pack_key(self.save_id, pack), produce, sum(item.nbytes for item in chunks))
        by_scope: dict[int, dict[int, bytes]] = {}
        for item, packed in zip(chunks, entries, strict=True):
            by_scope.setdefault(item.entry.scope, {})[item.number] = packed
        return [Packed(pack, s, list(own), b"".join(own.values())) for s, own in by_scope.items()]
