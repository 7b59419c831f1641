"""A checkpoint of either layout, served to zarr-python as a read-only store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from zshard.engine.array import Array
from zshard.engine.executor.chunks import OpenChunk
from zshard.engine.executor.fetching import check_whole
from zshard.errors import UnsupportedValueError, listing
from zshard.formats.native.array import StoredArray
from zshard.geometry.box import Shape
from zshard.spec import chunk, keys, zarr_dtypes
from zshard.spec.hierarchy import GROUP
from zshard.storage.store import read_bytes
from zshard.tree.trees import Path


def to_group(arrays: dict[str, tuple[Path, Array]]) -> zarr.Group:
    stored = {path: array for path, array in arrays.values() if isinstance(array, StoredArray)}
    if len(stored) < len(arrays):
        raise UnsupportedValueError(
            "to_zarr() serves stored zshard checkpoints; write this one with reshard first"
        )
    uneven = [name for name, (path, _) in arrays.items() if not stored[path].entry.spec.regular]
    if uneven and not zarr.config.get("array.rectilinear_chunks", False):
        raise UnsupportedValueError(
            f"zarr {zarr.__version__} cannot read the rectilinear grids of {listing(uneven)}. That "
            "takes zarr 3.2 or later, with zarr.config.set({'array.rectilinear_chunks': True}). "
            "Or leave them out with select=, use to_dask(), or reshard to an even sharding"
        )
    zarr_dtypes.register()
    folders = keys.Folders()
    return zarr.open_group(
        _Store({folders.array(path): a for path, a in stored.items()}), mode="r", zarr_format=3
    )


class _Store(Store):
    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, arrays: dict[str, StoredArray]) -> None:
        super().__init__(read_only=True)
        self._arrays = arrays
        nodes = dict.fromkeys(keys.ancestors(arrays), GROUP)
        nodes |= {folder: array.entry.spec.zarr_metadata for folder, array in arrays.items()}
        self._metadata = {f"{folder}/{keys.METADATA}": data for folder, data in nodes.items()}
        self._metadata[keys.METADATA] = GROUP

    def __eq__(self, other: object) -> bool:
        return self is other

    def _chunk(self, key: str) -> tuple[StoredArray, Shape] | None:
        folder, _, name = key.rpartition("/")
        if (array := self._arrays.get(folder)) is None:
            return None
        position = keys.chunk_position(name, array.grid)
        return None if position is None else (array, position)

    def _read(self, key: str, wanted: ByteRequest | None) -> bytes | None:
        if key in self._metadata:
            return self._metadata[key][_slice(wanted)]
        if (found := self._chunk(key)) is None:
            return None
        array, position = found
        extent, footer = array.locate(position)
        with ExitStack() as stack:
            # A missing or foreign chunk raises here, where zarr would return the fill value.
            opened = OpenChunk(array.name, extent, stack)
            stack.enter_context(opened.blame)
            blob, tiling, tail = opened.blob, footer.tiling, opened.tail(footer)
            size = blob.size() if tiling.indexed else tiling.tile_bytes + chunk.CHECKSUM.size
            span = range(size)[_slice(wanted)]
            data = read_bytes(blob, span.start, len(span))
            for tile, (start, length) in enumerate(zip(tail.offsets, tail.sizes, strict=True)):
                if span.start <= start and start + length <= span.stop:
                    check_whole(tiling, tail, tile, memoryview(data)[start - span.start :][:length])
        return data

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread(self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return list(
            await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))
        )

    async def exists(self, key: str) -> bool:
        return key in self._metadata or self._chunk(key) is not None

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def list(self) -> AsyncIterator[str]:
        async for key in self.list_prefix(""):
            yield key

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        chunks = (
            keys.chunk_key(folder, position)
            for folder, array in self._arrays.items()
            if folder.startswith(prefix) or prefix.startswith(folder)
            for position in array.grid.positions()
        )
        for key in (*self._metadata, *chunks):
            if key.startswith(prefix):
                yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        start = prefix.rstrip("/") + "/" if prefix.strip("/") else ""
        below = (
            [key async for key in self.list_prefix(start)]
            if start[:-1] in self._arrays
            else self._metadata
        )
        for name in dict.fromkeys(
            k[len(start) :].partition("/")[0] for k in below if k.startswith(start)
        ):
            yield name


def _slice(wanted: ByteRequest | None) -> slice:
    if wanted is None:
        return slice(None)
    if isinstance(wanted, RangeByteRequest):
        return slice(wanted.start, wanted.end)
    return slice(wanted.offset if isinstance(wanted, OffsetByteRequest) else -wanted.suffix, None)
