"""NumPy arrays."""

import numpy as np

from zshard.engine.buffers import HostBuffer, refuse_masked
from zshard.engine.results import new_array
from zshard.engine.scratch import NDArray
from zshard.geometry.box import Shape
from zshard.geometry.layout import Shard
from zshard.handlers import table
from zshard.handlers.base import TensorHandler
from zshard.handlers.shards import LocalShards, place
from zshard.spec import dtypes
from zshard.spec.dtypes import DType


class NumPyHandler(TensorHandler[NDArray]):
    allocates = "numpy"

    def describe(self, name: str, tensor: NDArray) -> LocalShards:
        refuse_masked(name, tensor)
        array, dtype = np.asarray(tensor), dtypes.of_numpy(tensor.dtype)
        address = array.__array_interface__["data"][0] if array.size else id(tensor)
        pieces = place(Shard.whole(array.shape), HostBuffer(array, dtype))
        memory = address, array.shape, array.strides, array.dtype
        return LocalShards(array.shape, dtype, "numpy", pieces, memory, whole=True)

    def allocate(self, shape: Shape, dtype: DType, device: object) -> NDArray:
        return new_array(shape, dtype)


table.register(NumPyHandler(), np.ndarray)
