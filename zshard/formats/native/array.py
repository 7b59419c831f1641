"""Reading the chunks of a zshard array. Every byte used is checked against its footer."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack, closing
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from zshard.engine import tiles
from zshard.engine.array import Array, Cost, Read, blaming
from zshard.engine.scratch import WINDOW, NDArray
from zshard.engine.segments import Steps, steps
from zshard.geometry.box import Box, Shape, flat_index
from zshard.spec import chunk, keys
from zshard.spec.chunk import Damage, Identity, Tail, Tiling
from zshard.spec.manifest import ArrayEntry
from zshard.spec.table import ENTRY_BYTES, PackEntry
from zshard.storage.store import Blob, Section, Store, read_bytes

_TABLE_PAGE = 256 * ENTRY_BYTES


class Origin(NamedTuple):
    """One committed save: what it takes to find any of its chunks."""

    store: Store
    save_id: str
    packed: bool
    own_table: bytes | None = None  # for a rank's own chunks, from its document


@lru_cache(maxsize=1024)
def _table_page(origin: Origin, page: int) -> bytes:
    with closing(origin.store.open(keys.table_key(origin.save_id))) as table:
        try:
            return read_bytes(table, page * _TABLE_PAGE, _TABLE_PAGE)
        except EOFError:
            return table.tail(max(table.size() - page * _TABLE_PAGE, 1))[:_TABLE_PAGE]


forget_tables = _table_page.cache_clear


class StoredArray(Array):
    has_checksums = True

    def __init__(self, name: str, origin: Origin, entry: ArrayEntry) -> None:
        super().__init__(name, origin.store, entry.spec.dtype, entry.spec.grid, entry.framework)
        self.origin = origin
        self.entry = entry
        self._fetch = tiles.fetch_compressed if entry.spec.compression else tiles.fetch_plain
        self._has_footer_beside = entry.spec.tile is None and not origin.packed
        self._last_tail: dict[Shape, Tail] = {}

    @property
    def tile(self) -> Shape | None:
        return self.entry.spec.tile

    @cached_property
    def token(self) -> str:
        return f"{self.origin.save_id}/{self.entry.folder}"

    @property
    def read_signature(self) -> Hashable:
        return self.entry.spec

    def _number(self, position: Shape) -> int:
        return self.entry.first + flat_index(position, self.grid.counts)

    def open_chunk(self, position: Shape, held: ExitStack) -> tuple[Blob, blaming]:
        """The chunk's bytes, wherever the layout puts them, and a context to read them in."""
        packed = self._entry(position) if self.origin.packed else None
        if packed is None:
            key = keys.chunk_key(self.entry.folder, position)
        else:
            key = keys.pack_key(self.origin.save_id, packed.pack)
        with (blame := blaming(self.name, self.store, key)):
            held.push(closing(blob := self.store.open(key)))
        return blob if packed is None else Section(blob, packed.offset, packed.size), blame

    def _entry(self, position: Shape) -> PackEntry:
        table, at = self.origin.own_table, self._number(position) * ENTRY_BYTES
        with blaming(self.name, self.store, keys.table_key(self.origin.save_id)):
            if table is None:
                page, at = divmod(at, _TABLE_PAGE)
                table = _table_page(self.origin, page)
            try:
                return PackEntry.decode(table[at : at + ENTRY_BYTES])
            except Damage:
                forget_tables()  # so that restoring the file is enough
                raise

    def read_tail(self, blob: Blob, position: Shape, tiling: Tiling, at: int | None = None) -> Tail:
        """The chunk's index and footer. `at` is where they probably start."""
        identity = Identity(self.origin.save_id, self.entry.scope, self._number(position))
        if self._has_footer_beside:
            key = keys.chunk_key(self.entry.folder, position) + keys.FOOTER_SUFFIX
            with blaming(self.name, self.store, key), closing(self.store.open(key)) as footer:
                return chunk.decode_tail(tiling, identity, footer.tail(tiling.tail_bytes))
        if at is not None:
            try:
                blob.read([(at, data := memoryview(bytearray(tiling.tail_bytes)))])
                return chunk.decode_tail(tiling, identity, data)
            except (EOFError, Damage):
                pass  # the format lets a writer leave gaps
        return chunk.decode_tail(tiling, identity, blob.tail(tiling.tail_bytes))

    def recent_tail(
        self, blob: Blob, position: Shape, tiling: Tiling, at: int | None = None
    ) -> Tail:
        """A large chunk is read in many parts, which share one fetch."""
        if (tail := self._last_tail.get(position)) is None:
            tail = self.read_tail(blob, position, tiling, at)
            if tiling.tiles * tiling.tile_bytes > WINDOW:
                self._last_tail = {position: tail}
        return tail

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_last_tail": {}}  # it holds memoryviews

    def open(self, position: Shape, box: Box, held: ExitStack) -> Read:
        planned = steps(chunk.tiling_of(self.entry.spec, position), box, self.store.step_bytes)
        blob, blame = self.open_chunk(position, held)
        if not self.entry.spec.compression:
            without_tail = self._has_footer_beside or position in self._last_tail
            blob.expect(planned.ranges if without_tail else planned.with_tail)
        return partial(self._read, position, planned, blob, blame)

    def _read(
        self, position: Shape, planned: Steps, blob: Blob, blame: blaming, out: NDArray
    ) -> None:
        with blame:
            at = None if self.entry.spec.compression else planned.tail_at
            tail = self.recent_tail(blob, position, planned.tiling, at)
            for step in planned.steps:
                buffer = self._fetch(blob, planned.tiling, tail, step)
                for segment in step.segments:
                    start = segment.at + segment.skip
                    data = np.ndarray(segment.shape, out.dtype, buffer, start, segment.strides)
                    # Splitting the last dim in two never needs a copy.
                    out[segment.destination].reshape(segment.shape)[...] = data

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        """Exact for uncompressed chunks. Compressed ones count at their full size."""
        tiling = chunk.tiling_of(self.entry.spec, position)
        planned = (steps(tiling, box, self.store.step_bytes) for box in boxes)
        lengths = [length for each in planned for _, length in each.ranges]
        return Cost(sum(lengths) + tiling.tail_bytes, len(lengths) + 1)

    def verify(self, position: Shape) -> None:
        """Also check what only other Zarr readers use: padding, and tiles' sizes and checksums."""
        tiling = chunk.tiling_of(self.entry.spec, position)
        stored = Box.whole(tiling.stored)
        parts = stored.scale(tiling.tile).split_on_tiles(tiling.tile, WINDOW // tiling.itemsize)
        with ExitStack() as held:
            blob, blame = self.open_chunk(position, held)
            held.enter_context(blame)
            tail = self.read_tail(blob, position, tiling)
            for box in parts:
                for step in steps(tiling, box, self.store.step_bytes).steps:
                    self._fetch(blob, tiling, tail, step)
            numbers = [flat_index(tile, tiling.counts) for tile in stored.points()]
            sealed = tiling.tile_bytes + chunk.CHECKSUM.size
            if not self.entry.spec.compression and any(tail.sizes[n] != sealed for n in numbers):
                raise Damage("its index gives a tile the wrong size")
            end = max(tail.offsets[tile] + tail.sizes[tile] for tile in numbers)
            if blob.size() < (size := end + (0 if self._has_footer_beside else tiling.tail_bytes)):
                raise Damage("it is cut short")
            if not tiling.indexed and blob.size() > size:
                raise Damage("it has bytes after its end")
