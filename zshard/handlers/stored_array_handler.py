"""The arrays of an opened checkpoint. A save streams them, and a load replaces them."""

from zshard.engine.array import ArrayHandle
from zshard.handlers import table
from zshard.handlers.base import TensorHandler
from zshard.handlers.shards import Lazy, LocalShards


class StoredArrayHandler(TensorHandler[ArrayHandle]):
    def describe(self, name: str, tensor: ArrayHandle) -> LocalShards:
        array = tensor._array
        lazy = Lazy(array, array.grid, array.token)
        return LocalShards.of_lazy(lazy, array.dtype, array.framework)


table.register(StoredArrayHandler(), ArrayHandle)
