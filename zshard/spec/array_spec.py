"""An array's spec: everything about how it is stored, apart from where."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from zshard.geometry.box import Shape
from zshard.geometry.grid import Grid
from zshard.spec import dtypes, limits
from zshard.spec.dtypes import DType
from zshard.spec.limits import is_within
from zshard.spec.values import Json, canonical

COMPRESSIONS = ("lz4", "zstd")
BLOSC_LEVEL = 3
# On every node below the root, so that part of a checkpoint is not mistaken for foreign Zarr.
MARK = {"written_by": "zshard"}
GROUP_METADATA = {"zarr_format": 3, "node_type": "group", "attributes": MARK}


@dataclass(frozen=True, eq=False)
class ArraySpec:
    """Many arrays of a model share one spec, so its derived values are cached."""

    dtype: DType
    grid: Grid
    regular: bool
    tile: Shape | None  # None: each chunk is one bare tile, with its footer beside it
    block: int
    compression: str | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.grid.shape) * self.dtype.itemsize

    def padded(self, held: Shape) -> Shape:
        """The stored shape of a chunk with data of shape `held`. A regular grid pads short ones."""
        steps = self.grid.steps
        return steps if self.regular and steps is not None else held

    @cached_property
    def violation(self) -> str | None:
        """The limit that this spec exceeds, if any."""
        if len(self.grid.shape) > limits.DIMS:
            return f"has more dims than the limit of {limits.DIMS}"
        if math.prod(max(n, 1) for n in self.grid.shape) * self.dtype.itemsize > limits.ARRAY_BYTES:
            return f"has more bytes than the limit of {limits.ARRAY_BYTES:,}"
        if self.grid.size > limits.CHUNKS_PER_ARRAY:
            return f"has more chunks than the limit of {limits.CHUNKS_PER_ARRAY:,}"
        if self.tile is not None:
            largest = math.prod(max(edges, default=1) for edges in self._distinct_edges())
            if largest // math.prod(self.tile) > limits.TILES_PER_CHUNK:
                return f"has more tiles in a chunk than the limit of {limits.TILES_PER_CHUNK:,}"
            tile_bytes = math.prod(self.tile) * self.dtype.itemsize
            if self.compression and not self.block == tile_bytes <= limits.COMPRESSED_TILE_BYTES:
                return (
                    f"has compressed tiles over the limit of {limits.COMPRESSED_TILE_BYTES:,} bytes"
                )
        return None

    def _distinct_edges(self) -> list[set[int]]:
        if self.regular:
            return [{step} for step in self.grid.steps or ()]
        return [set(self.grid.edges(dim)) for dim in range(len(self.grid.shape))]

    def _chunk_shapes(self) -> list[Json]:
        if self.regular:
            return list(self.grid.steps or ())
        return [
            [[edge, len(list(run))] for edge, run in itertools.groupby(self.grid.edges(dim))]
            for dim in range(len(self.grid.shape))
        ]

    def to_json(self) -> Json:
        return {
            "dtype": self.dtype.name,
            "shape": list(self.grid.shape),
            "chunks": self._chunk_shapes(),
            "tile": None if self.tile is None else list(self.tile),
            "block": self.block,
            "compression": self.compression,
        }

    @staticmethod
    def from_json(document: Json) -> ArraySpec:
        """Parse a spec. The caller must first check `count_uneven_edges` against its limit."""
        shape, chunks, tile = tuple(document["shape"]), document["chunks"], document["tile"]
        if len(chunks) != len(shape) or not all(_is_size(length, 0) for length in shape):
            raise ValueError("an array has an invalid shape")
        regular = all(_is_size(step, 1) for step in chunks)
        if regular and any(step > max(n, 1) for step, n in zip(chunks, shape, strict=True)):
            raise ValueError("an array has chunks larger than itself")
        grid = (
            Grid.regular(shape, chunks)
            if regular
            else Grid(shape, tuple(map(_starts, chunks, shape)))
        )
        if tile is not None and not (len(tile) == len(shape) and all(_is_size(n, 1) for n in tile)):
            raise ValueError("an array has an invalid tile")
        block, compression = document["block"], document["compression"]
        if not is_within(block, 1, limits.COMPRESSED_TILE_BYTES) or compression not in (
            (None,) if tile is None else (None, *COMPRESSIONS)
        ):
            raise ValueError("an array has an invalid block size or compression")
        tile = None if tile is None else tuple(tile)
        spec = ArraySpec(dtypes.named(document["dtype"]), grid, regular, tile, block, compression)
        if violation := spec.violation:
            raise ValueError(f"an array {violation}")
        for length, edges in zip(tile or (), spec._distinct_edges(), strict=False):
            if any(edge % length for edge in edges):
                raise ValueError("an array has a tile that does not divide its chunks")
        return spec

    @cached_property
    def zarr_metadata(self) -> bytes:
        """The array's zarr.json."""
        codecs: list[Json] = [_BYTES, *self._blosc(), _CRC32C]
        if self.tile is not None:
            sharding = {
                "chunk_shape": list(self.tile),
                "codecs": codecs,
                "index_codecs": [_BYTES, _CRC32C],
                "index_location": "end",
            }
            codecs = [_named("sharding_indexed", **sharding)]
        grid = (
            _named("regular", chunk_shape=self._chunk_shapes())
            if self.regular
            else _named("rectilinear", kind="inline", chunk_shapes=self._chunk_shapes())
        )
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.grid.shape),
            "data_type": self.dtype.zarr_type,
            "fill_value": self.dtype.zarr_fill,
            "chunk_grid": grid,
            "chunk_key_encoding": _named("default", separator="."),
            "codecs": codecs,
            "attributes": MARK,
        }
        return canonical(document).encode()

    def _blosc(self) -> list[Json]:
        if self.compression is None:
            return []
        options = {"clevel": BLOSC_LEVEL, "shuffle": "bitshuffle", "blocksize": 0}
        return [_named("blosc", cname=self.compression, typesize=self.dtype.itemsize, **options)]


def _named(name: str, **configuration: Json) -> Json:
    return {"name": name, "configuration": configuration}


_BYTES = _named("bytes", endian="little")
_CRC32C = {"name": "crc32c"}


def _is_size(value: object, least: int) -> bool:
    return is_within(value, least, limits.ARRAY_BYTES)


def count_uneven_edges(document: Json) -> int:
    runs = [run for dim in document["chunks"] if type(dim) is list for run in dim]
    return sum(abs(int(count)) for _, count in runs)


def _starts(runs: Json, length: int) -> Shape:
    if not all(_is_size(edge, 1) and _is_size(count, 1) for edge, count in runs):
        raise ValueError("an array has invalid chunk edges")
    *starts, end = itertools.accumulate((e for e, count in runs for _ in range(count)), initial=0)
    if end != length:
        raise ValueError("an array's chunks do not add up to its shape")
    return tuple(starts)
