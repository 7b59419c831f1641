"""Running write records: tile, checksum and write, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from zshard.engine.executor import compiled
from zshard.engine.executor.batches import write_files
from zshard.engine.executor.encoding import encode_tiling
from zshard.engine.executor.tiles import IN_CACHE_BYTES, blocks_of, lay_out, slabs_of
from zshard.engine.pages import PAGE
from zshard.engine.records import ObjectWrite, Window, Write
from zshard.engine.scheduler import Advance
from zshard.engine.scratch import WINDOW, NDArray, scratch, scratch_array
from zshard.geometry.box import Box, Shape
from zshard.spec import chunk
from zshard.spec.chunk import CHECKSUM, NO_TILE, Tail, Tiling, crc32c
from zshard.spec.dtypes import carrier
from zshard.storage.store import Store


class _Written(NamedTuple):
    """One tile."""

    size: int  # in the store
    checksums: list[int]  # each runs from the tile's start to the end of a block


def run_writes(
    store: Store, objects: Sequence[ObjectWrite], advance: Advance, *, may_repeat: bool = False
) -> list[list[int]]:
    """Write objects durably, and return the stored size of each part of each."""
    if not may_repeat and (sizes := write_files(store, objects, advance)) is not None:
        return sizes
    sizes = []
    with store.batch(may_repeat=may_repeat) as write:
        for key, parts, nbytes in objects:
            encoder = _Encoder(advance)
            write(key, partial(encoder.encode, parts), nbytes)
            sizes.append(encoder.sizes)
            for footer_key, footer in encoder.separate_footers.items():
                write(footer_key, partial(list, [footer]), len(footer))
    return sizes


class _Encoder:
    """Gathers one object's bytes in a reused buffer.

    Checksums are taken from that copy, so they match what is written even if the tensor changes.
    """

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._buffer = scratch("write", WINDOW + IN_CACHE_BYTES + 2 * PAGE)
        self._start = self._end = self._position = 0
        self.sizes: list[int] = []
        self.separate_footers: dict[str, bytes] = {}

    def encode(self, parts: list[Write | bytes]) -> Iterator[memoryview]:
        """The object's bytes, each piece valid until the next. A store that retries calls again."""
        self._start = self._end = self._position = 0
        self.sizes = []
        for part in parts:
            start = self._position
            if isinstance(part, Write):
                yield from self._chunk(part)
            else:
                self._append(part)
            self.sizes.append(self._position - start)
        yield self._flush()

    def _reserve(self, size: int) -> NDArray:
        if self._end + size > len(self._buffer):
            pending = self._buffer[: self._end]
            self._buffer = scratch("write", self._end + size)
            self._buffer[: self._end] = pending
        self._end += size
        self._position += size
        return self._buffer[self._end - size : self._end]

    def _append(self, data: bytes) -> None:
        self._reserve(len(data)).data[:] = data

    def _flush(self) -> memoryview:
        pending = self._buffer[self._start : self._end]
        # Linux copies fastest when both sides are equally far into a page.
        self._start = self._end = self._position % PAGE
        return pending.data

    def _flush_if_full(self) -> Iterator[memoryview]:
        if self._end - self._start >= IN_CACHE_BYTES:
            yield self._flush()

    def _chunk(self, record: Write) -> Iterator[memoryview]:
        tiling, _, bands, compression = record.pattern
        offsets, sizes = [NO_TILE] * tiling.tiles, [NO_TILE] * tiling.tiles
        sums, offset = [0] * (tiling.tiles * tiling.blocks), 0
        fetch = partial(self._fetch_padded, record)
        for band in bands:
            windows = map(fetch, band.windows)
            if compression:
                written = self._compressed_band(windows, band.counts, tiling, compression)
            elif tiling.tile_bytes > WINDOW:
                written = [(yield from self._large_tile(windows, tiling))]
            else:
                written = yield from self._plain_band(next(windows), band.counts, tiling)
            for tile, (size, checksums) in zip(band.tiles, written, strict=True):
                offsets[tile], sizes[tile] = offset, size
                sums[tile * tiling.blocks : (tile + 1) * tiling.blocks] = checksums
                offset += size
            yield from self._flush_if_full()
        tail = chunk.encode_tail(tiling, record.footer.identity, Tail(offsets, sizes, sums))
        if record.footer.key is None:
            self._append(tail)
        else:
            self.separate_footers[record.footer.key] = tail

    def _fetch_padded(self, record: Write, window: Window) -> NDArray:
        """A window's elements, with zeros where it reaches past the array's end."""
        box = window.box.shift(record.origin)
        if box.size == window.shape:
            data = record.source.fetch(box)
        else:
            data = scratch_array("padded", window.shape, carrier(record.pattern.tiling.itemsize))
            data[...] = np.zeros((), data.dtype)
            if box.volume:
                data[Box.whole(box.size).slices] = record.source.fetch(box)
        self._advance(box.volume * data.itemsize)
        return data

    def _plain_band(
        self, data: NDArray, counts: Shape, tiling: Tiling
    ) -> Generator[memoryview, None, list[_Written]]:
        written = []
        for slab in slabs_of(counts, tiling):
            written += self._plain_tiles(data[slab.slices], slab.counts, tiling)
            yield from self._flush_if_full()
        return written

    def _plain_tiles(self, data: NDArray, counts: Shape, tiling: Tiling) -> list[_Written]:
        size = tiling.tile_bytes + CHECKSUM.size
        space = self._reserve(size * math.prod(counts))
        if compiled.is_built:
            sums = np.empty((math.prod(counts), tiling.blocks), "<u4")
            encoded = encode_tiling(tiling, counts)
            compiled.kernel.tile_band(encoded, data, space, sums.reshape(-1).view(np.uint8))
            return [_Written(size, running) for running in sums.tolist()]
        lay_out(data, counts, tiling, space, size)
        view, blocks, written = space.data, blocks_of(tiling), []
        for at in range(0, len(view), size):
            tile, checksum = view[at : at + tiling.tile_bytes], 0
            running = [checksum := crc32c(tile[block], checksum) for block in blocks]
            CHECKSUM.pack_into(view, at + len(tile), checksum)
            written.append(_Written(size, running))
        return written

    def _large_tile(
        self, windows: Iterator[NDArray], tiling: Tiling
    ) -> Generator[memoryview, None, _Written]:
        running: list[int] = []
        checksum = done = 0
        for window in windows:
            space = self._reserve(window.nbytes)
            np.ndarray(window.shape, window.dtype, space)[...] = window
            view, at = space.data, 0
            for stop in range(tiling.block - done % tiling.block, len(view) + 1, tiling.block):
                running.append(checksum := crc32c(view[at:stop], checksum))
                at = stop
            checksum = crc32c(view[at:], checksum)
            done += len(view)
            yield from self._flush_if_full()
        self._append(CHECKSUM.pack(checksum))
        if done % tiling.block:
            running.append(checksum)
        return _Written(done + CHECKSUM.size, running)

    def _compressed_band(
        self, windows: Iterator[NDArray], counts: Shape, tiling: Tiling, compression: str
    ) -> list[_Written]:
        size, at = tiling.tile_bytes, 0
        space = scratch("tiles", size * math.prod(counts))
        for window in windows:
            if size <= WINDOW:
                lay_out(window, counts, tiling, space, size)
            else:
                np.ndarray(window.shape, window.dtype, space, at)[...] = window
            at += window.nbytes
        written = []
        for start in range(0, at, size):
            tile = space[start : start + size].view(carrier(tiling.itemsize))
            self._append(sealed := chunk.seal(chunk.compress(tile, compression)))
            written.append(_Written(len(sealed), list(CHECKSUM.unpack(sealed[-CHECKSUM.size :]))))
        return written
