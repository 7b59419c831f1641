"""Fetching one step of a read into a reused buffer, and checking it against the footer."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate
from struct import Struct

from zshard.engine.pages import PAGE
from zshard.engine.read_patterns import merged, tile_fetches
from zshard.engine.records import Fetch, Segment, Step
from zshard.engine.scratch import scratch
from zshard.spec import chunk
from zshard.spec.chunk import CHECKSUM, Damage, Tail, Tiling, crc32c
from zshard.storage.store import Blob

_COMPRESSION_OVERHEAD = 1024  # far more than Blosc's header and a checksum


def fetch_bare(blob: Blob, fetches: list[Fetch], size: int) -> memoryview:
    # Linux copies fastest when both sides are equally far into a page.
    buffer = scratch("read", size + PAGE).data[fetches[0].offset % PAGE :]
    blob.read([(offset, buffer[at : at + length]) for offset, at, length in fetches])
    return buffer


def fetch_plain(blob: Blob, tiling: Tiling, tail: Tail, step: Step) -> memoryview:
    """The bytes are not checked yet."""
    fetches = step.fetches
    if [tail.offsets[tile] for tile in step.tiles] != step.offsets:
        fetches = tile_fetches(tiling, tail.offsets, step.segments)
    return fetch_bare(blob, fetches, step.size)


def check_plain(tiling: Tiling, tail: Tail, step: Step, buffer: memoryview) -> None:
    for segment in step.segments:
        if not _are_whole_and_sound(tiling, tail, segment, buffer):
            _check_each(tiling, tail, segment, buffer)


def _are_whole_and_sound(tiling: Tiling, tail: Tail, segment: Segment, buffer: memoryview) -> bool:
    """Check several whole tiles in one call, since threads queue for the GIL after each call."""
    tiles, blocks = segment.tiles, tiling.blocks
    if len(tiles) == 1 or segment.stop - segment.start < tiling.tile_bytes:
        return False
    seals, expected = _seals(tiling.tile_bytes, len(tiles))
    data = buffer[segment.at : segment.at + seals.size]
    in_footer = tail.sums[(tiles.start + 1) * blocks - 1 : tiles.stop * blocks : blocks]
    return seals.unpack(data) == tuple(in_footer) and crc32c(data) == expected


@lru_cache(maxsize=256)
def _seals(tile_bytes: int, count: int) -> tuple[Struct, int]:
    """A struct that picks out the tiles' own checksums, and the checksum of the whole run.

    A CRC taken over bytes and then their own CRC is a constant. So every run of `count` sound
    tiles has the same checksum, whatever they hold.
    """
    sealed, checksum = chunk.seal(bytes(tile_bytes)), 0
    for _ in range(count):
        checksum = crc32c(sealed, checksum)
    return Struct("<" + f"{tile_bytes}xI" * count), checksum


def _check_each(tiling: Tiling, tail: Tail, segment: Segment, buffer: memoryview) -> None:
    # Checksums run on from block to block, so one call checks any run of blocks.
    before, last = segment.start // tiling.block - 1, (segment.stop - 1) // tiling.block
    at, length, blocks = segment.at, segment.stop - segment.start, tiling.blocks
    for tile in segment.tiles:
        seed = tail.sums[tile * blocks + before] if before >= 0 else 0
        found = crc32c(buffer[at : at + length], seed)
        own = CHECKSUM.unpack_from(buffer, at + length)[0] if last == blocks - 1 else found
        if not found == own == tail.sums[tile * blocks + last]:
            raise Damage(f"tile {tile} fails its checksum")
        at += segment.spacing


def fetch_compressed(blob: Blob, tiling: Tiling, tail: Tail, step: Step) -> memoryview:
    tiles = [(t, s.at + i * s.spacing) for s in step.segments for i, t in enumerate(s.tiles)]
    sizes = [tail.sizes[tile] for tile, _ in tiles]
    if max(sizes) > tiling.tile_bytes + _COMPRESSION_OVERHEAD:
        raise Damage("its index gives a tile an impossible size")
    packed, buffer = scratch("compressed", sum(sizes)).data, scratch("read", step.size).data
    starts = [tail.offsets[tile] for tile, _ in tiles]
    ranges = merged(zip(starts, accumulate(sizes, initial=0), sizes, strict=False))
    blob.read([(start, packed[at : at + length]) for start, at, length in ranges])
    for (tile, at), size in zip(tiles, sizes, strict=True):
        data = check_whole(tiling, tail, tile, packed[:size])
        chunk.decompress(data, buffer[at : at + tiling.tile_bytes])
        packed = packed[size:]
    return buffer


def check_whole(tiling: Tiling, tail: Tail, tile: int, sealed: memoryview) -> memoryview:
    """A whole tile's stored bytes, without its own checksum."""
    data = chunk.unseal(sealed, f"tile {tile}")
    if CHECKSUM.unpack_from(sealed, len(data))[0] != tail.sums[(tile + 1) * tiling.blocks - 1]:
        raise Damage(f"tile {tile} fails its checksum")
    return data
