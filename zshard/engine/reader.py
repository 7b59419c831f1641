"""Reading the chunks of a zshard array. Every byte used is checked against its footer."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from zshard.engine.array import Array, Cost, blaming
from zshard.engine.scratch import WINDOW, NDArray, scratch
from zshard.engine.segments import Segment, windows
from zshard.format import chunk, keys
from zshard.format.chunk import CHECKSUM, Damage, Identity, Tail, Tiling, crc32c
from zshard.format.manifest import Record
from zshard.format.table import ENTRY_BYTES, Entry
from zshard.geometry.box import Box, Shape, flat_index
from zshard.storage.store import Blob, Section, Store, read_bytes

_TABLE_PAGE = 256 * ENTRY_BYTES
_COMPRESSION_OVERHEAD = 1024  # far more than Blosc's header and a checksum


class Save(NamedTuple):
    """One committed save: what it takes to find any of its chunks."""

    store: Store
    save_id: str
    packed: bool
    own_table: bytes | None = None  # for a rank's own chunks, from its document


@lru_cache(maxsize=1024)
def _table_page(save: Save, page: int) -> bytes:
    with closing(save.store.open(keys.table_key(save.save_id))) as table:
        try:
            return read_bytes(table, page * _TABLE_PAGE, _TABLE_PAGE)
        except EOFError:
            return table.tail(max(table.size() - page * _TABLE_PAGE, 1))[:_TABLE_PAGE]


class StoredArray(Array):
    has_checksums = True

    def __init__(self, name: str, save: Save, record: Record) -> None:
        super().__init__(name, save.store, record.form.dtype, record.form.grid, record.framework)
        self.save = save
        self.record = record

    @property
    def tile(self) -> Shape | None:
        return self.record.form.tile

    @cached_property
    def token(self) -> str:
        return f"{self.save.save_id}/{self.record.folder}"

    @property
    def cost_key(self) -> Hashable:
        return self.record.form

    def _number(self, position: Shape) -> int:
        return self.record.first + flat_index(position, self.grid.counts)

    @contextmanager
    def open_chunk(self, position: Shape) -> Iterator[Blob]:
        """The chunk's bytes, wherever the layout puts them."""
        if not self.save.packed:
            key = keys.chunk_key(self.record.folder, position)
            with blaming(self.name, self.store, key), closing(self.store.open(key)) as blob:
                yield blob
            return
        table, at = self.save.own_table, self._number(position) * ENTRY_BYTES
        with blaming(self.name, self.store, keys.table_key(self.save.save_id)):
            if table is None:
                page, at = divmod(at, _TABLE_PAGE)
                table = _table_page(self.save, page)
            entry = Entry.decode(table[at : at + ENTRY_BYTES])
        key = keys.pack_key(self.save.save_id, entry.pack)
        with blaming(self.name, self.store, key), closing(self.store.open(key)) as blob:
            yield Section(blob, entry.offset, entry.size)

    def read_tail(self, blob: Blob, position: Shape, tiling: Tiling) -> Tail:
        identity = Identity(self.save.save_id, self.record.scope, self._number(position))
        if tiling.indexed or self.save.packed:
            return chunk.decode_tail(tiling, identity, blob.tail(tiling.tail_bytes))
        key = keys.chunk_key(self.record.folder, position) + keys.FOOTER_SUFFIX
        with blaming(self.name, self.store, key), closing(self.store.open(key)) as footer:
            return chunk.decode_tail(tiling, identity, footer.tail(tiling.tail_bytes))

    def read(self, position: Shape, box: Box, out: NDArray) -> None:
        tiling = chunk.tiling_of(self.record.form, position)
        with self.open_chunk(position) as blob:
            tail = self.read_tail(blob, position, tiling)
            for window in windows(tiling, box):
                buffer = self._fetch(blob, tiling, tail, window)
                for segment in window:
                    start = segment.at + segment.skip
                    data = np.ndarray(segment.shape, out.dtype, buffer, start, segment.strides)
                    # Splitting the last dim in two never needs a copy.
                    out[segment.destination].reshape(segment.shape)[...] = data

    def _fetch(self, blob: Blob, tiling: Tiling, tail: Tail, window: list[Segment]) -> memoryview:
        size = window[-1].at + window[-1].spacing * len(window[-1].tiles)
        buffer = scratch("read", size).data
        fetch = _fetch_compressed if self.record.form.compression else _fetch_plain
        fetch(blob, tiling, tail, window, buffer)
        return buffer

    def cost(self, position: Shape, box: Box) -> Cost:
        """Exact for uncompressed chunks. Compressed ones count at their full size."""
        tiling = chunk.tiling_of(self.record.form, position)
        nbytes, requests = _cost(tiling, box)
        return Cost(nbytes + tiling.tail_bytes, requests + 1)

    def verify(self, position: Shape) -> None:
        """Also check what only other Zarr readers use: padding, and each tile's own checksum."""
        tiling = chunk.tiling_of(self.record.form, position)
        stored = Box.whole(self.grid.box(position).size).tiles(tiling.tile)
        with self.open_chunk(position) as blob:
            tail = self.read_tail(blob, position, tiling)
            for box in stored.scale(tiling.tile).split_on_tiles(
                tiling.tile, WINDOW // tiling.itemsize
            ):
                for window in windows(tiling, box):
                    self._fetch(blob, tiling, tail, window)
            tiles = (flat_index(tile, tiling.counts) for tile in stored.points())
            end = max(tail.places[2 * tile] + tail.places[2 * tile + 1] for tile in tiles)
            beside = not tiling.indexed and not self.save.packed
            if blob.size() < (size := end + (0 if beside else tiling.tail_bytes)):
                raise Damage("it is cut short")
            if not tiling.indexed and blob.size() > size:
                raise Damage("it has bytes after its end")


def _ranges(tiling: Tiling, places: Sequence[int], window: list[Segment]) -> list[list[int]]:
    """[offset in the chunk, offset in the buffer, length] of each read, neighbours merged."""
    ranges: list[list[int]] = []
    for segment in window:
        # A tile's own checksum follows it. Reading that too makes whole tiles adjacent.
        length = segment.spacing - (0 if segment.stop == tiling.tile_bytes else CHECKSUM.size)
        at = segment.at
        for tile in segment.tiles:
            start = places[2 * tile] + segment.start
            if ranges and start - ranges[-1][0] == at - ranges[-1][1] == ranges[-1][2]:
                ranges[-1][2] += length
            else:
                ranges.append([start, at, length])
            at += segment.spacing
    return ranges


def _fetch_plain(
    blob: Blob, tiling: Tiling, tail: Tail, window: list[Segment], buffer: memoryview
) -> None:
    ranges = _ranges(tiling, tail.places, window)
    blob.read([(start, buffer[at : at + length]) for start, at, length in ranges])
    sums, blocks = tail.sums, tiling.blocks
    for segment in window:
        # Checksums run on from block to block, so one call checks any run of blocks.
        before, last = segment.start // tiling.block - 1, (segment.stop - 1) // tiling.block
        at, length = segment.at, segment.stop - segment.start
        for tile in segment.tiles:
            seed = sums[tile * blocks + before] if segment.start else 0
            found = crc32c(buffer[at : at + length], seed)
            if found != sums[tile * blocks + last] or (
                last == blocks - 1 and found != CHECKSUM.unpack_from(buffer, at + length)[0]
            ):
                raise Damage(f"tile {tile} fails its checksum")
            at += segment.spacing


def _fetch_compressed(
    blob: Blob, tiling: Tiling, tail: Tail, window: list[Segment], buffer: memoryview
) -> None:
    tiles = [(t, s.at + i * s.spacing) for s in window for i, t in enumerate(s.tiles)]
    sizes = [tail.places[2 * tile + 1] for tile, _ in tiles]
    if max(sizes) > tiling.tile_bytes + _COMPRESSION_OVERHEAD:
        raise Damage("its index gives a tile an impossible size")
    packed = scratch("compressed", sum(sizes)).data
    ranges: list[list[int]] = []
    used = 0
    for (tile, _), size in zip(tiles, sizes, strict=True):
        if ranges and ranges[-1][0] + ranges[-1][2] == tail.places[2 * tile]:
            ranges[-1][2] += size
        else:
            ranges.append([tail.places[2 * tile], used, size])
        used += size
    blob.read([(start, packed[at : at + length]) for start, at, length in ranges])
    for (tile, at), size in zip(tiles, sizes, strict=True):
        data = chunk.unseal(packed[:size], f"tile {tile}")
        if CHECKSUM.unpack_from(packed, len(data))[0] != tail.sums[tile]:
            raise Damage(f"tile {tile} fails its checksum")
        chunk.decompress(data, buffer[at : at + tiling.tile_bytes])
        packed = packed[size:]


@lru_cache(maxsize=1024)
def _cost(tiling: Tiling, box: Box) -> Cost:
    in_order = range(0, tiling.tiles * (tiling.tile_bytes + 4), (tiling.tile_bytes + 4))
    places = np.repeat(np.asarray(in_order), 2).tolist()
    ranges = [read for window in windows(tiling, box) for read in _ranges(tiling, places, window)]
    return Cost(sum(length for _, _, length in ranges), len(ranges))
