"""The bytes of a chunk: tiles, then zshard's footer, then Zarr's index."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from fastcrc import crc32
from numpy.typing import NDArray

from zshard.geometry.box import Box, Shape
from zshard.spec.array_spec import BLOSC_LEVEL, ArraySpec

# fastcrc releases the GIL on large buffers, and continues from an earlier checksum.
crc32c = crc32.iscsi

CHECKSUM = struct.Struct("<I")
NO_TILE = 2**64 - 1
_SEALED = 0x48674BC7  # the CRC32C of any bytes that end with their own CRC32C
_PLACE = struct.Struct("<QQ")
_IDENTITY = struct.Struct("<16sIQI")


class Damage(Exception):
    """Stored bytes are not what was written. The reader adds which tensor and file."""


class Identity(NamedTuple):
    """Which chunk of which save this is. Scope 0 is the manifest; r + 1 is rank r's document."""

    save_id: str
    scope: int
    number: int

    def pack(self, block: int) -> bytes:
        return _IDENTITY.pack(bytes.fromhex(self.save_id), self.scope, self.number, block)


class Tiling(NamedTuple):
    """How one chunk divides into tiles and blocks."""

    tile: Shape
    counts: Shape
    stored: Shape  # the counts without the tiles that lie wholly outside the array
    tiles: int
    itemsize: int
    tile_bytes: int
    block: int
    blocks: int  # in each tile
    indexed: bool
    footer_bytes: int
    tail_bytes: int  # the footer and the index


@lru_cache(maxsize=1024)
def tiling_of(spec: ArraySpec, position: Shape) -> Tiling:
    return _tiling(spec, spec.grid.box(position).size)


@lru_cache(maxsize=1024)  # by size too, since an array's many chunks have few distinct sizes
def _tiling(spec: ArraySpec, held: Shape) -> Tiling:
    padded, itemsize, indexed = spec.padded(held), spec.dtype.itemsize, spec.tile is not None
    tile = padded if spec.tile is None else spec.tile
    counts, stored = (Box.whole(shape).tiles(tile).size for shape in (padded, held))
    tiles, size = math.prod(counts), math.prod(tile) * itemsize
    blocks = -(-size // spec.block)
    footer = 4 * tiles * blocks + _IDENTITY.size + CHECKSUM.size
    tail = footer + (16 * tiles + CHECKSUM.size if indexed else 0)
    return Tiling(
        tile, counts, stored, tiles, itemsize, size, spec.block, blocks, indexed, footer, tail
    )


class Tail(NamedTuple):
    """Where each tile of a chunk lies, and their running checksums, block by block."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    sums: Sequence[int]


def seal(data: bytes) -> bytes:
    return data + CHECKSUM.pack(crc32c(data))


def unseal(sealed: bytes | memoryview, what: str) -> memoryview:
    view = memoryview(sealed)
    if len(view) < 4 or crc32c(view) != _SEALED:
        raise Damage(f"{what} fails its checksum")
    return view[:-4]


def encode_tail(tiling: Tiling, identity: Identity, tail: Tail) -> bytes:
    footer = seal(struct.pack(f"<{len(tail.sums)}I", *tail.sums) + identity.pack(tiling.block))
    index = b"".join(map(_PLACE.pack, tail.offsets, tail.sizes))
    return footer + seal(index) if tiling.indexed else footer


def decode_tail(tiling: Tiling, identity: Identity, data: bytes | memoryview) -> Tail:
    if len(data) != tiling.tail_bytes:
        raise Damage("it is cut short")
    view, split = memoryview(data), tiling.footer_bytes
    places: Sequence[int] = (0, tiling.tile_bytes + CHECKSUM.size)
    if tiling.indexed:
        places = unseal(view[split:], "its index").cast("Q")
    footer = unseal(view[:split], "its footer")
    if footer[-_IDENTITY.size :] != identity.pack(tiling.block):
        if footer[-_IDENTITY.size :][:16].hex() != identity.save_id:
            raise Damage("it belongs to another save")
        raise Damage("it belongs to another array or position")
    return Tail(places[::2], places[1::2], footer[: -_IDENTITY.size].cast("I"))


def compress(tile: NDArray[np.generic], compression: str) -> bytes:
    from numcodecs import blosc

    return bytes(blosc.compress(tile, compression.encode(), BLOSC_LEVEL, blosc.BITSHUFFLE, 0))


def decompress(data: memoryview, out: memoryview) -> None:
    from numcodecs import blosc

    # Blosc trusts the sizes in its header.
    if len(data) < 16 or struct.unpack_from("<I4xI", data, 4) != (len(out), len(data)):
        raise Damage("a compressed tile has the wrong size")
    try:
        blosc.decompress(data, out)
    except RuntimeError:
        raise Damage("a tile does not decompress") from None
