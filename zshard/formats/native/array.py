"""An array in a zshard checkpoint: where its chunks are, and the records that read them."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack, closing
from functools import cached_property, lru_cache
from typing import NamedTuple

from zshard.engine.array import Array, Cost
from zshard.engine.executor.chunks import OpenChunk, blaming
from zshard.engine.executor.reads import check_against
from zshard.engine.read_patterns import tiled_pattern
from zshard.engine.records import Extent, Footer, Read
from zshard.engine.scheduler import Advance, ignore
from zshard.engine.scratch import WINDOW
from zshard.geometry.box import Box, Shape, flat_index
from zshard.spec import chunk, keys
from zshard.spec.chunk import Damage
from zshard.spec.manifest import ArrayEntry
from zshard.spec.table import ENTRY_BYTES, PackEntry
from zshard.storage.store import Store, read_bytes

_TABLE_PAGE = 256 * ENTRY_BYTES
_ALL = slice(None)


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
        except EOFError:  # the last page is short
            return table.tail(max(table.size() - page * _TABLE_PAGE, 1))[:_TABLE_PAGE]


forget_tables = _table_page.cache_clear


def footer_of(entry: ArrayEntry, position: Shape, save_id: str, packed: bool) -> Footer:
    """The same for the chunk's writer and its readers."""
    spec, identity = entry.spec, entry.identity(position, save_id)
    if spec.tile is not None or packed:
        return Footer(chunk.tiling_of(spec, position), identity)
    # Zarr allows no spare bytes in a chunk that has no tiles.
    key = keys.chunk_key(entry.folder, position) + keys.FOOTER_SUFFIX
    return Footer(chunk.tiling_of(spec, position), identity, key)


class StoredArray(Array):
    has_checksums = True

    def __init__(self, name: str, origin: Origin, entry: ArrayEntry) -> None:
        super().__init__(name, origin.store, entry.spec.dtype, entry.spec.grid, entry.framework)
        self.origin = origin
        self.entry = entry

    @property
    def tile(self) -> Shape | None:
        return self.entry.spec.tile

    @cached_property
    def token(self) -> str:
        return f"{self.origin.save_id}/{self.entry.folder}"

    @property
    def read_signature(self) -> Hashable:
        return self.entry.spec

    def locate(self, position: Shape) -> tuple[Extent, Footer]:
        footer = footer_of(self.entry, position, self.origin.save_id, self.origin.packed)
        if not self.origin.packed:
            return Extent(self.store, keys.chunk_key(self.entry.folder, position)), footer
        pack, offset, size = self.pack_entry(position)
        return Extent(self.store, keys.pack_key(self.origin.save_id, pack), offset, size), footer

    def pack_entry(self, position: Shape) -> PackEntry:
        table, at = self.origin.own_table, self.entry.number(position) * ENTRY_BYTES
        with blaming(self.name, self.store, keys.table_key(self.origin.save_id)):
            if table is None:
                page, at = divmod(at, _TABLE_PAGE)
                table = _table_page(self.origin, page)
            try:
                return PackEntry.decode(table[at : at + ENTRY_BYTES])
            except Damage:
                forget_tables()  # so that restoring the file is enough
                raise

    def resolve(self, position: Shape, box: Box) -> Read:
        extent, footer = self.locate(position)
        pattern = tiled_pattern(footer.tiling, box, self.store.step_bytes)
        return Read(self.name, extent, pattern, footer, self.entry.spec.compression is not None)

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        """Exact for uncompressed chunks. Compressed ones count at their full size."""
        tiling = chunk.tiling_of(self.entry.spec, position)
        data = Cost.of(tiled_pattern(tiling, box, self.store.step_bytes) for box in boxes)
        return Cost(data.nbytes + tiling.tail_bytes, data.requests + 1)

    def verify(self, position: Shape, advance: Advance = ignore, windows: slice = _ALL) -> None:
        """Also check what only other Zarr readers use: padding, and tiles' sizes and checksums.

        The footer and the size are always checked, and of the tiles, those in these `windows`.
        """
        extent, footer = self.locate(position)
        tiling, stored = footer.tiling, Box.whole(footer.tiling.stored)
        boxes = stored.scale(tiling.tile).split_on_tiles(tiling.tile, WINDOW // tiling.itemsize)
        with ExitStack() as stack:
            opened = OpenChunk(self.name, extent, stack)
            stack.enter_context(opened.blame)
            tail = opened.read_tail(footer)
            for box in list(boxes)[windows]:
                check_against(self.resolve(position, box), opened, tail)
                advance(0)
            tiles = [flat_index(tile, tiling.counts) for tile in stored.points()]
            sealed = tiling.tile_bytes + chunk.CHECKSUM.size
            if not self.entry.spec.compression and any(tail.sizes[n] != sealed for n in tiles):
                raise Damage("its index gives a tile the wrong size")
            end = max(tail.offsets[tile] + tail.sizes[tile] for tile in tiles)
            size, found = end + (0 if footer.key else tiling.tail_bytes), opened.blob.size()
            if found < size:
                raise Damage("it is cut short")
            if not tiling.indexed and found > size:
                raise Damage("it has bytes after its end")
