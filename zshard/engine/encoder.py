"""Encoding chunks as a stream of bytes, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from zshard.engine.buffers import Source
from zshard.engine.graph import Advance
from zshard.engine.scratch import PAGE, WINDOW, NDArray, scratch, scratch_array
from zshard.format import chunk
from zshard.format.chunk import ABSENT, CHECKSUM, Identity, Tail, Tiling, crc32c
from zshard.format.form import Form
from zshard.format.manifest import Record
from zshard.geometry.box import Box, Shape, flat_index, row_major_strides

_FLUSH_BYTES = 1 << 20  # write data while it is still in the CPU's cache

_Written = tuple[int, list[int]]  # a tile's stored size, and its running checksums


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


class Encoder:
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
        offsets, sizes = [ABSENT] * tiling.tiles, [ABSENT] * tiling.tiles
        sums = [0] * (tiling.tiles * tiling.blocks)
        in_array, offset = form.grid.box(item.position), 0
        fetch = partial(_fetch_padded, item, in_array, self._advance)
        # A band of tiles at a time, which a row-major source delivers in one read.
        for band in Box.whole(in_array.size).tiles(tiling.tile).split(WINDOW // tiling.tile_bytes):
            pieces = map(fetch, band.scale(tiling.tile).split(WINDOW // tiling.itemsize))
            if form.compression:
                written = self._compressed_band(pieces, band.size, tiling, form)
            elif tiling.tile_bytes > WINDOW:
                written = [(yield from self._large_tile(pieces, tiling))]
            else:
                written = yield from self._plain_band(next(pieces), band.size, tiling)
            for position, (size, running) in zip(band.points(), written, strict=True):
                number = flat_index(position, tiling.counts)
                offsets[number], sizes[number] = offset, size
                sums[number * tiling.blocks : (number + 1) * tiling.blocks] = running
                offset += size
            yield from self._flush_if_full()
        identity = Identity(self._save_id, item.record.scope, item.number)
        return chunk.encode_tail(tiling, identity, Tail(offsets, sizes, sums))

    def _plain_band(
        self, data: NDArray, counts: Shape, tiling: Tiling
    ) -> Generator[memoryview, None, list[_Written]]:
        written = []
        for step, where in _steps(counts, tiling):
            written += self._plain_tiles(data[where], step, tiling)
            yield from self._flush_if_full()
        return written

    def _plain_tiles(self, data: NDArray, counts: Shape, tiling: Tiling) -> list[_Written]:
        size = tiling.tile_bytes + CHECKSUM.size
        space = self._reserve(size * math.prod(counts))
        _lay_out(data, counts, tiling, space, size)
        view, written = space.data, []
        for at in range(0, len(view), size):
            tile, checksum = view[at : at + tiling.tile_bytes], 0
            running = [
                checksum := crc32c(tile[start : start + tiling.block], checksum)
                for start in range(0, len(tile), tiling.block)
            ]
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
        self, pieces: Iterator[NDArray], counts: Shape, tiling: Tiling, form: Form
    ) -> list[_Written]:
        assert form.compression is not None
        size, at = tiling.tile_bytes, 0
        space = scratch("tiles", size * math.prod(counts))
        for piece in pieces:
            if size <= WINDOW:
                _lay_out(piece, counts, tiling, space, size)
            else:
                np.ndarray(piece.shape, piece.dtype, space, at)[...] = piece
            at += piece.nbytes
        written = []
        for start in range(0, at, size):
            tile = space[start : start + size].view(form.dtype.carrier)
            self.append(sealed := chunk.seal(chunk.compress(tile, form.compression)))
            written.append((len(sealed), list(CHECKSUM.unpack(sealed[-CHECKSUM.size :]))))
        return written


@lru_cache(maxsize=1024)
def _steps(counts: Shape, tiling: Tiling) -> list[tuple[Shape, tuple[Any, ...]]]:
    """A band in parts that stay in the CPU's cache: each one's count of tiles, and its slices."""
    most = max(_FLUSH_BYTES // tiling.tile_bytes, *counts[-1:], 1)
    return [(part.size, part.scale(tiling.tile).slices) for part in Box.whole(counts).split(most)]


@lru_cache(maxsize=1024)
def _tiles_in_turn(counts: Shape, tiling: Tiling, spacing: int) -> tuple[Shape, Shape]:
    """The shape and strides that show tiles, `spacing` bytes apart, in the order of their band."""
    between = row_major_strides(counts, spacing)
    within = row_major_strides(tiling.tile, tiling.itemsize)
    shape = tuple(length for pair in zip(counts, tiling.tile, strict=True) for length in pair)
    return shape, tuple(step for pair in zip(between, within, strict=True) for step in pair)


def _lay_out(data: NDArray, counts: Shape, tiling: Tiling, space: NDArray, spacing: int) -> None:
    """Copy a band so that its tiles lie one after another, `spacing` bytes apart."""
    if counts and counts[-1] > 1:
        # NumPy gathers a strip at a time, which from main memory is half as fast as this detour.
        cached = scratch_array("band", data.shape, data.dtype)
        cached[...] = data
        data = cached
    shape, strides = _tiles_in_turn(counts, tiling, spacing)
    np.ndarray(shape, data.dtype, space, 0, strides)[...] = data.reshape(shape)


def _fetch_padded(item: ChunkWrite, in_array: Box, advance: Advance, box: Box) -> NDArray:
    """A box of a chunk, with zeros where it reaches past the array's end."""
    wanted = box.shift(in_array.offset)
    held, carrier = wanted.intersect(in_array), item.record.form.dtype.carrier
    if held == wanted:
        data = item.source.fetch(wanted)
    else:
        data = scratch_array("padded", box.size, carrier)
        data[...] = np.zeros((), carrier)
        if held.volume:
            data[Box.whole(held.size).slices] = item.source.fetch(held)
    advance(held.volume * carrier.itemsize)
    return data
