"""Encoding chunks as a stream of bytes, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from zshard.engine.bands import IN_CACHE_BYTES, Piece, bands, blocks_of, lay_out, steps_of
from zshard.engine.buffers import Source
from zshard.engine.pages import PAGE
from zshard.engine.scheduler import Advance
from zshard.engine.scratch import WINDOW, NDArray, scratch, scratch_array
from zshard.geometry.box import Box, Shape, flat_index
from zshard.spec import chunk
from zshard.spec.array_spec import ArraySpec
from zshard.spec.chunk import ABSENT, CHECKSUM, Identity, Tail, Tiling, crc32c
from zshard.spec.manifest import ArrayEntry

_Written = tuple[int, list[int]]  # a tile's stored size, and its running checksums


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

    @property
    def number(self) -> int:
        return self.entry.first + flat_index(self.position, self.entry.spec.grid.counts)


class Encoder:
    """Gathers an object's bytes in a reused buffer.

    Checksums are taken from that copy, so they match what is written even if the tensor changes.
    """

    def __init__(self, save_id: str, advance: Advance) -> None:
        self._save_id, self._advance = save_id, advance
        self._buffer = scratch("write", WINDOW + IN_CACHE_BYTES + 2 * PAGE)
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
        self._start = self._end = self.position % PAGE  # see `own_pages`
        return pending.data

    def _flush_if_full(self) -> Iterator[memoryview]:
        if self._end - self._start >= IN_CACHE_BYTES:
            yield self.flush()

    def tiles(self, item: ChunkWrite) -> Generator[memoryview, None, bytes]:
        """Yield a chunk's tiles as the buffer fills, and return its tail."""
        spec = item.entry.spec
        tiling = chunk.tiling_of(spec, item.position)
        offsets, sizes = [ABSENT] * tiling.tiles, [ABSENT] * tiling.tiles
        sums, offset = [0] * (tiling.tiles * tiling.blocks), 0
        fetch = partial(_fetch_padded, item, self._advance)
        for band in bands(spec, item.position):
            pieces = map(fetch, band.pieces)
            if spec.compression:
                written = self._compressed_band(pieces, band.counts, tiling, spec)
            elif tiling.tile_bytes > WINDOW:
                written = [(yield from self._large_tile(pieces, tiling))]
            else:
                written = yield from self._plain_band(next(pieces), band.counts, tiling)
            for number, (size, running) in zip(band.numbers, written, strict=True):
                offsets[number], sizes[number] = offset, size
                sums[number * tiling.blocks : (number + 1) * tiling.blocks] = running
                offset += size
            yield from self._flush_if_full()
        identity = Identity(self._save_id, item.entry.scope, item.number)
        return chunk.encode_tail(tiling, identity, Tail(offsets, sizes, sums))

    def _plain_band(
        self, data: NDArray, counts: Shape, tiling: Tiling
    ) -> Generator[memoryview, None, list[_Written]]:
        written = []
        for step, where in steps_of(counts, tiling):
            written += self._plain_tiles(data[where], step, tiling)
            yield from self._flush_if_full()
        return written

    def _plain_tiles(self, data: NDArray, counts: Shape, tiling: Tiling) -> list[_Written]:
        size = tiling.tile_bytes + CHECKSUM.size
        space = self._reserve(size * math.prod(counts))
        lay_out(data, counts, tiling, space, size)
        view, blocks, written = space.data, blocks_of(tiling), []
        for at in range(0, len(view), size):
            tile, checksum = view[at : at + tiling.tile_bytes], 0
            running = [checksum := crc32c(tile[block], checksum) for block in blocks]
            CHECKSUM.pack_into(view, at + len(tile), checksum)
            written.append((size, running))
        return written

    def _large_tile(
        self, pieces: Iterator[NDArray], tiling: Tiling
    ) -> Generator[memoryview, None, _Written]:
        running: list[int] = []
        checksum = done = 0
        for piece in pieces:
            space = self._reserve(piece.nbytes)
            np.ndarray(piece.shape, piece.dtype, space)[...] = piece
            view, at = space.data, 0
            for stop in range(tiling.block - done % tiling.block, len(view) + 1, tiling.block):
                running.append(checksum := crc32c(view[at:stop], checksum))
                at = stop
            checksum = crc32c(view[at:], checksum)
            done += len(view)
            yield from self._flush_if_full()
        self.append(CHECKSUM.pack(checksum))
        return done + CHECKSUM.size, [*running, checksum] if done % tiling.block else running

    def _compressed_band(
        self, pieces: Iterator[NDArray], counts: Shape, tiling: Tiling, spec: ArraySpec
    ) -> list[_Written]:
        assert spec.compression is not None
        size, at = tiling.tile_bytes, 0
        space = scratch("tiles", size * math.prod(counts))
        for piece in pieces:
            if size <= WINDOW:
                lay_out(piece, counts, tiling, space, size)
            else:
                np.ndarray(piece.shape, piece.dtype, space, at)[...] = piece
            at += piece.nbytes
        written = []
        for start in range(0, at, size):
            tile = space[start : start + size].view(spec.dtype.carrier)
            self.append(sealed := chunk.seal(chunk.compress(tile, spec.compression)))
            written.append((len(sealed), list(CHECKSUM.unpack(sealed[-CHECKSUM.size :]))))
        return written


def _fetch_padded(item: ChunkWrite, advance: Advance, piece: Piece) -> NDArray:
    """A box of a chunk, with zeros where it reaches past the array's end."""
    if piece.held.size == piece.size:
        data = item.source.fetch(piece.held)
    else:
        data = scratch_array("padded", piece.size, item.entry.spec.dtype.carrier)
        data[...] = np.zeros((), data.dtype)
        if piece.held.volume:
            data[Box.whole(piece.held.size).slices] = item.source.fetch(piece.held)
    advance(piece.held.volume * data.itemsize)
    return data
