"""Encoding chunks, and writing them as objects of their own or end to end in a pack."""

from __future__ import annotations

import secrets
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from zshard.engine.buffers import Source
from zshard.engine.graph import Advance
from zshard.engine.scratch import PAGE, WINDOW, NDArray, scratch, scratch_array
from zshard.format import chunk, keys
from zshard.format.chunk import ABSENT, CHECKSUM, Identity, Tail, Tiling, crc32c
from zshard.format.form import Form
from zshard.format.manifest import Record
from zshard.format.table import Entry
from zshard.geometry.box import Box, Shape, flat_index
from zshard.storage.store import Store, Write

_FLUSH_BYTES = 1 << 20  # write data while it is still in the CPU's cache


class ChunkWrite(NamedTuple):
    """A chunk to write. Its source is addressed in the array's coordinates."""

    record: Record
    position: Shape
    source: Source

    @property
    def nbytes(self) -> int:
        form = self.record.form
        return form.grid.box(self.position).volume * form.dtype.itemsize

    @property
    def number(self) -> int:
        return self.record.first + flat_index(self.position, self.record.form.grid.counts)


class Packed(NamedTuple):
    """The chunks in one pack: their scopes and numbers, and their table entries end to end."""

    pack: int
    scopes: list[int]
    numbers: list[int]
    entries: bytes


class Destination(NamedTuple):
    store: Store
    save_id: str
    packed: bool
    may_repeat: bool  # a cluster may run a task twice, even at once

    def write(self, chunks: list[ChunkWrite], advance: Advance) -> Packed | None:
        with self.store.batch(may_repeat=self.may_repeat and not self.packed) as write:
            if self.packed:
                return self._write_pack(write, chunks, advance)
            for item in chunks:
                self._write_object(write, item, advance)
        return None

    def _write_object(self, write: Write, item: ChunkWrite, advance: Advance) -> None:
        key = keys.chunk_key(item.record.folder, item.position)
        footers: list[bytes] = []

        def produce() -> Iterator[memoryview]:
            encoder = _Encoder(self.save_id, advance)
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

    def _write_pack(self, write: Write, chunks: list[ChunkWrite], advance: Advance) -> Packed:
        # A random name, so that a repeated task never writes over the pack that gets used.
        pack = secrets.randbits(64)
        entries: list[bytes] = []

        def produce() -> Iterator[memoryview]:
            entries.clear()
            encoder = _Encoder(self.save_id, advance)
            for item in chunks:
                start = encoder.position
                encoder.append((yield from encoder.tiles(item)))
                entries.append(Entry(pack, start, encoder.position - start).encode())
            yield encoder.flush()

        write(keys.pack_key(self.save_id, pack), produce, sum(item.nbytes for item in chunks))
        scopes = [item.record.scope for item in chunks]
        return Packed(pack, scopes, [item.number for item in chunks], b"".join(entries))


class _Encoder:
    """Gathers an object's bytes in a reused buffer.

    Checksums are taken from that copy, so they match what is written even if the tensor changes.
    """

    def __init__(self, save_id: str, advance: Advance) -> None:
        self._save_id, self._advance = save_id, advance
        self._buffer = scratch("write", WINDOW + _FLUSH_BYTES + 2 * PAGE)
        self._start = self._end = 0
        self.position = 0

    def _reserve(self, size: int) -> NDArray:
        if self._end + size > len(self._buffer):
            pending = self._buffer[: self._end]
            self._buffer = scratch("write", self._end + size)
            self._buffer[: self._end] = pending
        self._end += size
        self.position += size
        return self._buffer[self._end - size : self._end]

    def append(self, data: bytes) -> None:
        self._reserve(len(data)).data[:] = data

    def flush(self) -> memoryview:
        pending = self._buffer[self._start : self._end]
        self._start = self._end = self.position % PAGE  # see `aligned_bytes`
        return pending.data

    def _flush_if_full(self) -> Iterator[memoryview]:
        if self._end - self._start >= _FLUSH_BYTES:
            yield self.flush()

    def tiles(self, item: ChunkWrite) -> Generator[memoryview, None, bytes]:
        """Yield a chunk's tiles as the buffer fills, and return its tail."""
        form = item.record.form
        tiling = chunk.tiling_of(form, item.position)
        places, sums = [ABSENT] * (2 * tiling.tiles), [0] * (tiling.tiles * tiling.blocks)
        origin = self.position
        for position, pieces in _tiles(item, tiling, self._advance):
            number, start = flat_index(position, tiling.counts), self.position
            if form.compression:
                running = [self._compressed_tile(pieces, form, tiling)]
            else:
                running = yield from self._plain_tile(pieces, form.block)
            self.append(CHECKSUM.pack(running[-1]))
            sums[number * tiling.blocks : (number + 1) * tiling.blocks] = running
            places[2 * number : 2 * number + 2] = start - origin, self.position - start
            yield from self._flush_if_full()
        identity = Identity(self._save_id, item.record.scope, item.number)
        return chunk.encode_tail(tiling, identity, Tail(places, sums))

    def _plain_tile(
        self, pieces: Iterator[NDArray], block: int
    ) -> Generator[memoryview, None, list[int]]:
        running: list[int] = []
        checksum = done = 0
        for piece in pieces:
            yield from self._flush_if_full()
            space = self._reserve(piece.nbytes)
            np.ndarray(piece.shape, piece.dtype, space)[...] = piece
            view, at = space.data, 0
            for stop in range(block - done % block, len(view) + 1, block):
                checksum = crc32c(view[at:stop], checksum)
                running.append(checksum)
                at = stop
            checksum = crc32c(view[at:], checksum)
            done += len(view)
        return [*running, checksum] if done % block else running

    def _compressed_tile(self, pieces: Iterator[NDArray], form: Form, tiling: Tiling) -> int:
        assert form.compression is not None
        space, at = scratch("tile", tiling.tile_bytes), 0
        for piece in pieces:
            np.ndarray(piece.shape, piece.dtype, space, at)[...] = piece
            at += piece.nbytes
        data = chunk.compress(space[:at].view(form.dtype.carrier), form.compression)
        self.append(data)
        return crc32c(data)


def _tiles(
    item: ChunkWrite, tiling: Tiling, advance: Advance
) -> Iterator[tuple[Shape, Iterator[NDArray]]]:
    """Each tile that is not wholly padding, in order, as consecutive pieces of its data."""
    form = item.record.form
    in_array = form.grid.box(item.position)
    filled, most = Box.whole(in_array.size), WINDOW // tiling.itemsize
    one = (1,) * len(tiling.tile)

    def fetch(box: Box) -> NDArray:
        held = box.intersect(filled)
        if held == box:
            data = item.source.fetch(box.shift(in_array.offset))
        else:
            data = scratch_array("padded", box.size, form.dtype.carrier)
            data[...] = np.zeros((), form.dtype.carrier)
            if held.volume:
                data[Box.whole(held.size).slices] = item.source.fetch(held.shift(in_array.offset))
        advance(held.volume * tiling.itemsize)
        return data

    for group in filled.tiles(tiling.tile).split(WINDOW // tiling.tile_bytes):
        band = group.scale(tiling.tile)
        if band.volume > most:
            yield group.offset, map(fetch, band.split(most))
            continue
        # One fetch for a whole band of tiles, which a row-major source delivers in one read.
        data = fetch(band)
        for position in group.points():
            tile = Box(position, one).scale(tiling.tile).relative_to(band.offset)
            yield position, iter([data[tile.slices]])
