"""A Dask array as an array to read from, computed a block at a time by whoever reads it."""

from __future__ import annotations

import sys
import threading
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from zict import LRU

from zshard.engine.array import Array
from zshard.engine.buffers import HostBuffer, refuse_masked
from zshard.engine.records import Compute
from zshard.engine.scratch import NDArray
from zshard.errors import MismatchError, UnsupportedValueError
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.spec.dtypes import DType
from zshard.storage.store import Store

if TYPE_CHECKING:
    import dask.array

_KEPT_BYTES = 256 << 20
# A block is read in several windows, so it is kept until its last. One too large is kept alone.
_blocks: LRU[tuple[str, Shape], NDArray] = LRU(
    _KEPT_BYTES, {}, weight=lambda _, block: min(block.nbytes, _KEPT_BYTES)
)
_lock = threading.Lock()


def on_grid(array: dask.array.Array, grid: Grid) -> dask.array.Array:
    """With a block for each chunk, and so none that is empty."""
    gridded: dask.array.Array = array.rechunk(grid.chunks)
    return gridded


def is_on_cluster(collections: object) -> bool:
    if "distributed" not in sys.modules:
        return False
    from distributed import futures_of

    return bool(futures_of(collections))


def checked_block(name: str, block: object, shape: Shape, dtype: DType) -> NDArray:
    """Dask takes a block's shape and dtype on trust."""
    refuse_masked(name, block)
    data = np.asarray(block)
    if data.shape != shape or data.dtype.newbyteorder("=") != dtype.numpy.newbyteorder("="):
        raise MismatchError(
            f"a block of the Dask array {name!r} is {data.dtype} {data.shape}, but the "
            f"array declares {dtype.name} {shape}; correct its dtype= or chunks="
        )
    return data


class DaskSource(Array):
    def __init__(
        self, name: str, store: Store, array: dask.array.Array, dtype: DType, grid: Grid
    ) -> None:
        if is_on_cluster(array):
            raise UnsupportedValueError(
                f"{name!r} was persisted on a cluster, where a reader cannot wait for it; give "
                "the array as it was before persist()"
            )
        super().__init__(name, store, dtype, grid, "numpy")
        self._array = on_grid(array, grid)
        self.token = self._array.name

    def resolve(self, position: Shape, box: Box) -> Compute:
        return Compute(partial(self._copy, position, box), (), box.size, self.dtype.itemsize)

    def _copy(self, position: Shape, box: Box, out: NDArray) -> None:
        key, shape = (self.token, position), self.grid.box(position).size
        with _lock:
            block = _blocks.get(key)
        if block is None:
            lazy = self._array.blocks[position] if position else self._array
            computed = lazy.compute(scheduler="synchronous")
            block = checked_block(self.name, computed, shape, self.dtype)
        with _lock:
            if box.stop == shape:
                _blocks.pop(key, None)
            else:
                _blocks[key] = block
        np.copyto(out, HostBuffer(block, self.dtype).fetch(box))
