"""A stored array as a Dask array, each of whose blocks reads its own overlaps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from dask.tokenize import tokenize

from zshard.browse.indexing import read_index
from zshard.engine.array import Array
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Shape
from zshard.geometry.sharding import is_count
from zshard.spec.dtypes import DType

if TYPE_CHECKING:
    import dask.array

_Edges: TypeAlias = int | str | Sequence[int] | None
Chunks: TypeAlias = _Edges | Sequence[_Edges] | Mapping[int, _Edges]

_BLOCK_BYTES = 128 << 20
_SIZES = "sizes must be whole numbers from 1, or -1 for a whole dim"


class _Sliceable:
    """What dask.array.from_array needs. Dask fuses slices into it, so they read less."""

    def __init__(self, array: Array, dtype: DType) -> None:
        self._array, self._dtype = array, dtype
        self.shape, self.ndim = array.shape, len(array.shape)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self._dtype.numpy

    def __getitem__(self, index: object) -> object:
        return read_index(self._array, index, self._dtype, in_task=True)


def as_dask(array: Array, dtype: DType, chunks: Chunks) -> dask.array.Array:
    import dask.array

    blocks = _default_blocks(array, dtype) if chunks is None else _blocks(array, dtype, chunks)
    # With the place, since a copy has the same token, and either may be the damaged one.
    name = f"zshard-{tokenize(array.token, array.store.url, dtype.name, blocks)}"
    meta = np.empty((0,) * len(blocks), dtype.numpy)
    lazy: dask.array.Array = dask.array.from_array(
        _Sliceable(array, dtype), blocks, name=name, meta=meta
    )
    return lazy


def _default_blocks(array: Array, dtype: DType) -> tuple[Shape, ...]:
    """The stored chunks, with large ones cut along their first dims."""
    chunks = list(array.grid.chunks)
    for dim, sizes in enumerate(chunks):
        row_bytes = math.prod(max(others) for others in chunks[dim + 1 :]) * dtype.itemsize
        if max(sizes) * row_bytes <= _BLOCK_BYTES:
            break
        step = max(_BLOCK_BYTES // row_bytes, 1)
        chunks[dim] = tuple(min(step, size - at) for size in sizes for at in range(0, size, step))
    return tuple(chunks)


def _blocks(array: Array, dtype: DType, chunks: Chunks) -> tuple[Shape, ...]:
    from dask.array.core import normalize_chunks

    try:
        if isinstance(chunks, Mapping) and not chunks.keys() <= set(range(len(array.shape))):
            raise ValueError("its keys must be dims, counted from 0")
        blocks: tuple[Shape, ...] = normalize_chunks(
            chunks, array.shape, dtype=dtype.numpy, previous_chunks=array.grid.chunks
        )
        # Dask lets some negative and fractional sizes through.
        if tuple(map(sum, blocks)) != array.shape or not all(
            is_count(edge) for edges in blocks for edge in edges
        ):
            raise ValueError(_SIZES)
    except (ValueError, TypeError, ArithmeticError, NotImplementedError) as error:
        reason = _SIZES if isinstance(error, ArithmeticError) else error
        raise UnsupportedValueError(
            f"chunks={chunks!r} does not divide {array.name!r}, of shape {array.shape}: {reason}"
        ) from None
    return blocks
