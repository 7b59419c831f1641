"""Writing chunks as objects of their own, or end to end in a pack."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from typing import NamedTuple

from zshard.engine.encoder import ChunkWrite, Encoder
from zshard.engine.graph import Advance
from zshard.format import keys
from zshard.format.chunk import crc32c
from zshard.format.table import Entry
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
        key = keys.chunk_key(item.record.folder, item.position)
        footers: list[bytes] = []

        def produce() -> Iterator[memoryview]:
            encoder = Encoder(self.save_id, advance)
            footers.append((yield from encoder.tiles(item)))
            if item.record.form.tile is not None:
                encoder.append(footers[-1])
            yield encoder.flush()

        write(key, produce, item.nbytes)
        if item.record.form.tile is None:
            write(key + keys.FOOTER_SUFFIX, lambda: footers[-1:], len(footers[-1]))
        # One of an array's writers also describes it. Which one varies, to spread the work.
        folder, form = item.record.folder, item.record.form
        if item.number - item.record.first == crc32c(folder.encode()) % form.grid.size:
            write(f"{folder}/{keys.METADATA}", lambda: [form.zarr_metadata], 0)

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
                entries.append(Entry(pack, start, encoder.position - start).encode())
            yield encoder.flush()

        write(keys.pack_key(self.save_id, pack), produce, sum(item.nbytes for item in chunks))
        by_scope: dict[int, dict[int, bytes]] = {}
        for item, entry in zip(chunks, entries, strict=True):
            by_scope.setdefault(item.record.scope, {})[item.number] = entry
        return [Packed(pack, s, list(own), b"".join(own.values())) for s, own in by_scope.items()]
