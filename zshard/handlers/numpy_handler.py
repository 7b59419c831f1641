"""NumPy arrays."""

import numpy as np

from zshard.engine.buffers import HostBuffer
from zshard.engine.results import new_array
from zshard.engine.scratch import NDArray
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Shape
from zshard.geometry.layout import Shard
from zshard.handlers import table
from zshard.handlers.base import TensorHandler
from zshard.handlers.optional import is_a
from zshard.handlers.shards import LocalShards, place
from zshard.spec import dtypes
from zshard.spec.dtypes import DType


def refuse_masked(name: str, array: object) -> None:
    if is_a(array, "numpy.ma", "MaskedArray"):
        raise UnsupportedValueError(
            f"cannot use {name!r}: a MaskedArray is not a plain tensor or array, and its mask "
            "would be lost; store its data and its mask as two arrays"
        )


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
