"""Plain tensors, DTensors and ShardedTensors as boxes of bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from operator import add, mul
from typing import TYPE_CHECKING

import numpy as np
import torch

from zshard.engine.buffers import Buffer, HostBuffer
from zshard.engine.scratch import NDArray
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Shape
from zshard.geometry.layout import Shard
from zshard.handlers.shards import BufferPiece, LocalShards, place
from zshard.handlers.torch import compat, deepspeed, wrappers
from zshard.handlers.torch.compat import is_dtensor as is_dtensor
from zshard.handlers.torch.compat import is_sharded_tensor as is_sharded_tensor
from zshard.handlers.torch.devices import DeviceBuffer, finish_copies
from zshard.handlers.torch.wrappers import ORDINARY
from zshard.spec import dtypes
from zshard.spec.dtypes import DType

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

    from zshard.handlers.torch.placements import Placed


def is_distributed(value: object) -> bool:
    return is_dtensor(value) or is_sharded_tensor(value)


def is_composite(value: object) -> bool:
    """Whether it is a subclass whose values several tensors make, or a DTensor of one."""
    if type(value) in ORDINARY or not isinstance(value, torch.Tensor):
        return False
    local = compat.local_tensor(value) if is_dtensor(value) else value
    return wrappers.is_wrapper(wrappers.unwrapped(local))


_named = cache(dtypes.option)


def dtype_of(tensor: torch.Tensor) -> DType:
    if not tensor.is_quantized:
        return _named(tensor.dtype)
    kind = str(tensor.dtype).removeprefix("torch.")
    return dtypes.named(f"{kind}:{tensor.q_scale()!r}:{tensor.q_zero_point()}")


def needs_staging(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu or tensor.is_conj() or tensor.is_neg()


def _buffer(name: str, tensor: torch.Tensor, shape: Shape, dtype: DType) -> Buffer:
    """A buffer over a tensor's memory. It runs for every tensor, so it calls torch sparingly."""
    itemsize, strides = dtype.itemsize, None
    if 0 in shape:
        return HostBuffer(np.empty(shape, dtype.carrier), dtype)
    span, storage = math.prod(shape) * itemsize, tensor.untyped_storage()
    if not tensor.is_contiguous():
        strides = tuple(step * itemsize for step in tensor.stride())
        span = sum(map(mul, shape, strides)) - sum(strides) + itemsize
    if (needed := tensor.storage_offset() * itemsize + span) > storage.nbytes():
        raise UnsupportedValueError(
            f"{name!r} needs {needed:,} bytes, but its storage has been freed or cut to "
            f"{storage.nbytes():,}, as sharding and offloading do between uses; gather it or "
            "bring it back first, or leave it out with select="
        )
    if needs_staging(tensor):
        return DeviceBuffer(tensor, dtype)
    return HostBuffer(_as_array(storage, tensor.data_ptr(), shape, strides, itemsize), dtype)


class _Exposed:
    """The base of a NumPy array over a tensor's memory, which keeps that memory alive."""

    __slots__ = ("__array_interface__", "owner")
    __array_interface__: dict[str, object]
    owner: torch.UntypedStorage


@cache
def _typestr(itemsize: int) -> str:
    return dtypes.carrier(itemsize).str


def _as_array(
    owner: torch.UntypedStorage, address: int, shape: Shape, strides: Shape | None, itemsize: int
) -> NDArray:
    """Show a CPU tensor's memory to NumPy. `Tensor.numpy` would forbid any later resize."""
    exposed = _Exposed()
    exposed.owner = owner
    exposed.__array_interface__ = {
        "version": 3,
        "data": (address, False),
        "typestr": _typestr(itemsize),
        "shape": shape,
        "strides": strides,
    }
    array = np.asarray(exposed)
    del exposed.__array_interface__  # so that the garbage collector has less to walk
    return array


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if deepspeed.is_imported():
        deepspeed.refuse_if_partitioned(name, tensor)
    if type(tensor) not in ORDINARY:
        if (result := compat.collective_result(tensor)) is not None:
            return _plain(name, result)
        if (inner := wrappers.unwrapped(tensor)) is not tensor:
            return _plain(name, inner)
        if torch.nn.parameter.is_lazy(tensor):
            raise UnsupportedValueError(
                f"{name!r} belongs to a lazy module that has no shape yet; run it once first"
            )
        lacks_memory = not tensor.is_meta and tensor.numel() and not tensor.data_ptr()
        if compat.wraps_tensors(tensor) or lacks_memory:
            raise UnsupportedValueError(
                f"{name!r} is a {type(tensor).__name__}, which wraps other tensors; "
                "save and load those instead, or name them in a __tensor_flatten__ method"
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


def _memory(tensor: torch.Tensor, shape: Shape) -> tuple[Hashable, ...]:
    """A key that is equal for tensors that are the same view of the same memory.

    It is one flat tuple, so that the garbage collector has less to walk.
    """
    # An address tells aliases apart best, but empty and meta tensors have none.
    start: Hashable = None if 0 in shape or tensor.is_meta else tensor.data_ptr()
    start = start or (compat.storage_id(tensor), tensor.storage_offset())
    is_conj, is_neg = tensor.is_conj(), tensor.is_neg()
    return (tensor.device, start, tensor.dtype, is_conj, is_neg, *shape, *tensor.stride())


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


def describe(name: str, tensor: torch.Tensor) -> LocalShards:
    """Describe any tensor. One on the meta device has no pieces."""
    is_subclass = type(tensor) not in ORDINARY
    if is_subclass and is_dtensor(tensor):
        return _describe_dtensor(name, tensor)
    if is_subclass and is_sharded_tensor(tensor):
        shape = tuple(tensor.size())
        shards = [
            (at, describe(name, local)) for at, local in local_shards(tensor, (0,) * len(shape))
        ]
        return LocalShards.of_shards(name, shape, shards, id(tensor))
    plain = _plain(name, tensor)
    shape, dtype, meta = tuple(plain.shape), dtype_of(plain), plain.is_meta
    pieces = [] if meta else place(Shard.whole(shape), _buffer(name, plain, shape, dtype))
    return LocalShards(shape, dtype, "torch", pieces, _memory(plain, shape), whole=True, meta=meta)


@cache
def placer() -> Callable[[str, DTensor, Shape], Placed]:
    from zshard.handlers.torch import placements  # it imports DTensor, which is slow

    return placements.describe


def _describe_dtensor(name: str, tensor: DTensor) -> LocalShards:
    local = _plain(name, compat.local_tensor(tensor))
    local_shape, dtype, meta = tuple(local.shape), dtype_of(local), local.is_meta
    shape, on_mesh, shard = placer()(name, tensor, local_shape)
    pieces: list[BufferPiece] = []
    if shard is not None and shard.pieces and not meta:
        pieces = place(shard, _buffer(name, local, local_shape, dtype))
    memory = (*_memory(local, local_shape), shape, on_mesh)
    return LocalShards(shape, dtype, "torch", pieces, memory, on_mesh=on_mesh, meta=meta)


def finish_writing(targets: Iterable[torch.Tensor]) -> None:
    """Wait for copies to devices, and tell autograd of the writes, as in-place operations do."""
    finish_copies()
    changed = []
    for target in targets:
        if type(target) in ORDINARY:
            changed.append(target)
        elif is_dtensor(target):
            changed += target, compat.local_tensor(target)
        else:
            changed += local_tensors(target)  # a ShardedTensor has no version of its own
    for wrapper in list(filter(wrappers.is_wrapper, changed)):
        wrappers.forget_caches(wrapper)
        changed.append(wrappers.unwrapped(wrapper))
    torch.autograd.graph.increment_version([each for each in changed if not each.is_inference()])
