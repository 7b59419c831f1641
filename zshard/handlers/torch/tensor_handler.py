"""torch tensors: plain ones, DTensors and ShardedTensors."""

import torch

from zshard.engine.array import Array
from zshard.geometry.box import Shape
from zshard.handlers import table
from zshard.handlers.base import TensorHandler
from zshard.handlers.context import LoadContext
from zshard.handlers.finish import Constant, Finish, restoring
from zshard.handlers.shards import LocalShards
from zshard.handlers.torch import allocation, deepspeed
from zshard.handlers.torch.tensors import describe, finish_writing, is_composite, is_distributed
from zshard.spec.dtypes import DType, quantization
from zshard.tree.trees import Path, name_of


class TorchTensorHandler(TensorHandler[torch.Tensor]):
    allocates = "torch"

    def accepts(self, value: object) -> bool:
        return not is_composite(value)

    def describe(self, name: str, tensor: torch.Tensor) -> LocalShards:
        return describe(name, tensor)

    def allocate(self, shape: Shape, dtype: DType, device: torch.device | None) -> torch.Tensor:
        return allocation.empty(shape, dtype, device)

    def materialise(
        self, name: str, aliases: list[torch.Tensor], device: torch.device | None
    ) -> None:
        allocation.materialise(name, aliases, device)

    def finish(self, tensors: list[torch.Tensor]) -> None:
        finish_writing(tensors)

    def bind_array(
        self,
        target: torch.Tensor,
        shards: LocalShards,
        array: Array,
        path: Path,
        context: LoadContext,
    ) -> Finish:
        if deepspeed.is_imported():
            deepspeed.refuse_targets(context, [(name_of(path), target)])
        if shards.dtype and _same_quantized_type(shards.dtype, array.dtype):
            # Filling its memory would keep the target's scale. copy_ brings the stored one.
            return restoring(target, target.copy_, Constant(context.fresh(array, path)))
        return super().bind_array(target, shards, array, path, context)

    def is_learned(self, value: torch.Tensor) -> bool:
        return isinstance(value, torch.nn.Parameter)

    def is_sharded(self, value: torch.Tensor) -> bool:
        return is_distributed(value)


def _same_quantized_type(first: DType, second: DType) -> bool:
    """Whether both are one quantized type, whatever their scales and zero points."""
    if first.family != "opaque":
        return False
    ours, theirs = quantization(first.name), quantization(second.name)
    return ours is not None and theirs is not None and ours[0] == theirs[0]


table.register(TorchTensorHandler(), torch.Tensor)
