"""Dask arrays. A save computes them a block at a time, and a load replaces them."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

from zshard.engine.buffers import refuse_masked
from zshard.errors import UnsupportedValueError
from zshard.geometry.grid import Grid
from zshard.handlers import table
from zshard.handlers.base import TensorHandler
from zshard.handlers.shards import Lazy, LocalShards
from zshard.spec import dtypes

if TYPE_CHECKING:
    import dask.array


class DaskHandler(TensorHandler["dask.array.Array"]):
    def describe(self, name: str, tensor: dask.array.Array) -> LocalShards:
        from dask.array.utils import meta_from_array

        refuse_masked(name, meta_from_array(tensor))
        if any(map(math.isnan, tensor.shape)):
            raise UnsupportedValueError(
                "its chunk sizes are unknown; call compute_chunk_sizes() first"
            )
        shape, dtype = tuple(map(int, tensor.shape)), dtypes.of_numpy(tensor.dtype)
        grid = Grid.from_cuts(shape, map(itertools.accumulate, tensor.chunks))
        return LocalShards.of_lazy(Lazy(tensor, grid, tensor.name), dtype, "numpy")


table.register(DaskHandler(), table.TypeName("dask.array", "Array"))
