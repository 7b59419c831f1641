"""Telling whether a rank's chunks are those of the base: by their hashes, or by their bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from zshard.engine.array import Array
from zshard.engine.buffers import as_bytes
from zshard.engine.planner import ArraySource
from zshard.engine.scheduler import Advance
from zshard.engine.scratch import WINDOW
from zshard.formats.native.writer import ChunkWrite
from zshard.geometry.box import Box
from zshard.saving.messages import PartialHash
from zshard.spec.manifest import Catalog


def _windows(chunk: ChunkWrite) -> Iterator[Box]:
    return chunk.box.split(WINDOW // chunk.entry.spec.dtype.itemsize)


def hash_of(chunk: ChunkWrite, advance: Advance) -> int:
    # Seeded with the position, or two chunks that swapped places would leave the sum as it was.
    digest = xxhash.xxh3_128(seed=chunk.entry.number(chunk.position) - chunk.entry.first)
    for window in _windows(chunk):
        digest.update(as_bytes(chunk.source.fetch(window)))
        advance(0)
    return digest.intdigest()


def added(parts: Iterable[PartialHash]) -> list[PartialHash]:
    """The sum of the parts for each array. Order does not matter, so each rank can sum its own."""
    chunks, totals = Counter[int](), Counter[int]()
    for part in parts:
        chunks[part.array] += part.chunks
        totals[part.array] += part.total
    return [PartialHash(array, chunks[array], totals[array] % 2**128) for array in chunks]


def array_hashes(catalog: Catalog, parts: Iterable[PartialHash]) -> list[str | None]:
    """Each array's hash, or None for an array with a chunk that was not hashed."""
    hashes: list[str | None] = [None] * len(catalog.entries)
    for array, chunks, total in added(parts):
        if chunks == catalog.entries[array].spec.grid.size:
            hashes[array] = f"{total:032x}"
    return hashes


def has_same_bytes(chunk: ChunkWrite, stored: Array, advance: Advance) -> bool:
    source = ArraySource(stored, stored.dtype, "base")
    for window in _windows(chunk):
        if not np.array_equal(source.fetch(window), chunk.source.fetch(window)):
            return False
        advance(0)
    return True
