"""Plain tensors, DTensors and ShardedTensors as boxes of bytes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from operator import add, mul
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import torch

from zshard.engine.buffers import Buffer, HostBuffer
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Shape
from zshard.geometry.layout import Shard
from zshard.handlers.optional import is_a
from zshard.handlers.shards import BufferPiece, LocalShards, place
from zshard.handlers.torch import compat, deepspeed
from zshard.handlers.torch.compat import is_sharded_tensor as is_sharded_tensor
from zshard.handlers.torch.devices import DeviceBuffer, finish_copies
from zshard.spec import dtypes
from zshard.spec.dtypes import DType

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def is_distributed(value: object) -> bool:
    return is_dtensor(value) or is_sharded_tensor(value)


@cache
def _named(dtype: torch.dtype) -> DType:
    return dtypes.named(str(dtype).removeprefix("torch."))


def dtype_of(tensor: torch.Tensor) -> DType:
    if not tensor.is_quantized:
        return _named(tensor.dtype)
    kind = str(tensor.dtype).removeprefix("torch.")
    return dtypes.named(f"{kind}:{tensor.q_scale()!r}:{tensor.q_zero_point()}")


def needs_staging(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu or tensor.is_conj() or tensor.is_neg()


def _buffer(name: str, tensor: torch.Tensor, dtype: DType) -> Buffer:
    """Every tensor passes through here, so each fact is asked of torch only once."""
    count, strides = tensor.numel(), None
    if not count:
        return HostBuffer(np.empty(tensor.shape, dtype.carrier), dtype)
    span, storage = count * dtype.itemsize, tensor.untyped_storage()
    if not tensor.is_contiguous():
        strides = tuple(step * dtype.itemsize for step in tensor.stride())
        span = sum(map(mul, tensor.shape, strides)) - sum(strides) + dtype.itemsize
    if (needed := tensor.storage_offset() * dtype.itemsize + span) > storage.nbytes():
        raise UnsupportedValueError(
            f"{name!r} needs {needed:,} bytes, but its storage has been freed or cut to "
            f"{storage.nbytes():,}, as sharding and offloading do between uses; gather it or "
            "bring it back first, or leave it out with select="
        )
    if needs_staging(tensor):
        return DeviceBuffer(tensor, dtype)
    return HostBuffer(np.asarray(_Exposed(tensor, storage, strides, dtype)), dtype)


class _Exposed:
    """Shows a CPU tensor's memory to NumPy. `Tensor.numpy` would forbid any later resize."""

    def __init__(
        self, tensor: torch.Tensor, owner: torch.UntypedStorage, strides: Shape | None, dtype: DType
    ) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": dtype.carrier.str,
            "shape": tuple(tensor.shape),
            "strides": strides,
        }


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if deepspeed.is_imported():
        deepspeed.refuse_if_partitioned(name, tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        if (result := compat.collective_result(tensor)) is not None:
            return _plain(name, result)
        if torch.nn.parameter.is_lazy(tensor):
            raise UnsupportedValueError(
                f"{name!r} belongs to a lazy module that has no shape yet; run it once first"
            )
        lacks_memory = not tensor.is_meta and tensor.numel() and not tensor.data_ptr()
        if compat.wraps_tensors(tensor) or lacks_memory:
            raise UnsupportedValueError(
                f"{name!r} is a {type(tensor).__name__}, which wraps other tensors; "
                "save and load those instead"
            )
    quantized_finely = tensor.is_quantized and (
        tensor.qscheme() != torch.per_tensor_affine or "x" in str(tensor.dtype)
    )
    if tensor.layout != torch.strided or tensor.is_nested or quantized_finely:
        raise UnsupportedValueError(
            f"{name!r} is sparse, nested, or quantized by channel or below a byte; convert it "
            "with to_dense(), unbind() or dequantize(), or store its parts"
        )
    return tensor


def _memory(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """A key that is equal for tensors that are the same view of the same memory.

    It is one flat tuple, so that the garbage collector has less to walk.
    """
    # An address tells aliases apart best, but empty and meta tensors have none.
    start: Hashable = tensor.data_ptr() if tensor.numel() and not tensor.is_meta else None
    start = start or (compat.storage_id(tensor), tensor.storage_offset())
    lazily = tensor.is_conj(), tensor.is_neg()
    return tensor.device, start, tensor.dtype, *lazily, *tensor.shape, *tensor.stride()


def local_shards(
    tensor: compat.ShardedTensor, origin: Shape
) -> Iterator[tuple[Shape, torch.Tensor]]:
    """A ShardedTensor's local tensors by offset, through any nesting."""
    for shard in tensor.local_shards():
        offset = tuple(map(add, origin, shard.metadata.shard_offsets))
        if is_sharded_tensor(shard.tensor):
            yield from local_shards(shard.tensor, offset)
        else:
            yield offset, shard.tensor


def local_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    if is_dtensor(tensor):
        return [compat.local_tensor(tensor)]
    if is_sharded_tensor(tensor):
        return [local for _, local in local_shards(tensor, (0,) * len(tensor.size()))]
    return [tensor]


def hold(name: str, tensor: torch.Tensor) -> LocalShards:
    """Describe any tensor. One on the meta device has no pieces."""
    if is_dtensor(tensor):
        return _hold_dtensor(name, tensor)
    if is_sharded_tensor(tensor):
        shape = tuple(tensor.size())
        shards = [(at, hold(name, local)) for at, local in local_shards(tensor, (0,) * len(shape))]
        return LocalShards.of_shards(name, shape, shards, id(tensor))
    plain = _plain(name, tensor)
    shape, dtype = tuple(plain.shape), dtype_of(plain)
    pieces = [] if plain.is_meta else place(Shard.whole(shape), _buffer(name, plain, dtype))
    return LocalShards(
        shape, dtype, "torch", pieces, _memory(plain), whole=True, meta=plain.is_meta
    )


def _hold_dtensor(name: str, tensor: DTensor) -> LocalShards:
    from zshard.handlers.torch import placements  # it imports DTensor, which is slow

    on_mesh, shard = placements.describe(name, tensor)
    local = _plain(name, compat.local_tensor(tensor))
    shape, dtype = tuple(compat.dtensor_spec(tensor).shape), dtype_of(local)
    pieces: list[BufferPiece] = []
    if shard is not None and shard.pieces and not local.is_meta:
        pieces = place(shard, _buffer(name, local, dtype))
    memory = *_memory(local), shape, on_mesh
    return LocalShards(shape, dtype, "torch", pieces, memory, on_mesh=on_mesh, meta=local.is_meta)


def finish_writing(targets: Iterable[torch.Tensor]) -> None:
    """Wait for copies to devices, and tell autograd of the writes, as in-place operations do."""
    finish_copies()
    changed = [each for target in targets for each in (target, *local_tensors(target))]
    versioned = (
        each for each in changed if not is_sharded_tensor(each) and not each.is_inference()
    )
    torch.autograd.graph.increment_version(versioned)
