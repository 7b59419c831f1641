"""Layouts given by hand. Each shard is a tensor with a handler of its own."""

from zshard.geometry.sharded import Sharded
from zshard.handlers import table
from zshard.handlers.base import TensorHandler
from zshard.handlers.reads import finish_all
from zshard.handlers.shards import LocalShards


class ShardedHandler(TensorHandler[Sharded]):
    def describe(self, name: str, tensor: Sharded) -> LocalShards:
        shards = [(at, table.local_shards(name, data)) for at, data in tensor.shards.items()]
        return LocalShards.of_shards(name, tensor.shape, shards, id(tensor))

    def finish(self, tensors: list[Sharded]) -> None:
        finish_all(data for tensor in tensors for data in tensor.shards.values())

    def is_sharded(self, value: Sharded) -> bool:
        return True


table.register(ShardedHandler(), Sharded)
