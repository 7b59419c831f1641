"""Plain tensors, DTensors and ShardedTensors as boxes of bytes, and new tensors to load into."""

from __future__ import annotations

import copy
import sys
from collections.abc import Hashable, Iterator
from functools import cache
from operator import add
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from zshard.engine.buffers import Buffer, HostBuffer
from zshard.engine.held import Held, Placed, place
from zshard.errors import MismatchError, UnsupportedValueError
from zshard.format import dtypes
from zshard.format.dtypes import DType
from zshard.format.values import TorchValue
from zshard.geometry.box import Shape
from zshard.geometry.layout import Shard
from zshard.pytorch.optional import is_a
from zshard.pytorch.staging import StagedBuffer, finish_copies
from zshard.storage.posix import prefer_huge_pages


def is_dtensor(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def is_sharded_tensor(value: object) -> bool:
    return is_a(value, "torch.distributed._shard.sharded_tensor.api", "ShardedTensor")


def is_distributed(value: object) -> bool:
    return is_dtensor(value) or is_sharded_tensor(value)


_named = cache(lambda dtype: dtypes.named(str(dtype).removeprefix("torch.")))


def _dtype(tensor: torch.Tensor) -> DType:
    if not tensor.is_quantized:
        return _named(tensor.dtype)
    kind = str(tensor.dtype).removeprefix("torch.")
    return dtypes.named(f"{kind}:{tensor.q_scale()!r}:{tensor.q_zero_point()}")


def torch_dtype(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name.partition(":")[0], None)
    if not isinstance(found, torch.dtype):
        raise UnsupportedValueError(
            f"this torch has no dtype {dtype.name}; load it with framework='numpy'"
        )
    return found


def from_torch_value(held: TorchValue) -> Any:
    if isinstance(held.value, tuple):
        return torch.Size(held.value)
    if held.kind == "device":
        return parse_device(held.value)
    if not isinstance(dtype := vars(torch).get(held.value), torch.dtype):
        raise UnsupportedValueError(f"this torch has no dtype {held.value!r}")
    return dtype


def parse_device(device: Any) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UnsupportedValueError(f"{device!r} is not a torch device: {error}") from None


def usable_device(device: Any) -> torch.device:
    parsed = parse_device(device)
    try:
        if parsed.type == "meta":
            raise RuntimeError("it holds no data")
        return torch.empty(0, device=parsed).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UnsupportedValueError(f"cannot load onto device {device!r}: {error}") from None


def needs_staging(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu or tensor.is_conj() or tensor.is_neg()


def _buffer(tensor: torch.Tensor, dtype: DType) -> Buffer:
    if needs_staging(tensor):
        return StagedBuffer(tensor, dtype)
    if not tensor.numel():
        return HostBuffer(np.empty(tensor.shape, dtype.carrier), dtype)
    return HostBuffer(np.asarray(_Exposed(tensor, dtype)), dtype)


class _Exposed:
    """A CPU tensor's memory, for NumPy. After `Tensor.numpy`, it could never be resized again."""

    def __init__(self, tensor: torch.Tensor, dtype: DType) -> None:
        self._owner = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": dtype.carrier.str,
            "shape": tuple(tensor.shape),
        }
        if not tensor.is_contiguous():
            strides = tuple(step * dtype.itemsize for step in tensor.stride())
            self.__array_interface__["strides"] = strides


def _plain(name: str, tensor: Any) -> torch.Tensor:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        if is_a(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
            return _plain(name, tensor.wait())
        if torch.nn.parameter.is_lazy(tensor):
            raise UnsupportedValueError(
                f"{name!r} belongs to a lazy module that has no shape yet; run it once first"
            )
        hollow = not tensor.is_meta and tensor.numel() and not tensor.data_ptr()
        if is_traceable_wrapper_subclass(tensor) or hollow:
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
    plain: torch.Tensor = tensor
    return plain


def _memory(tensor: torch.Tensor) -> Hashable:
    # An address tells aliases apart best, but empty and meta tensors have none.
    start = tensor.data_ptr() if tensor.numel() and not tensor.is_meta else None
    start = start or (tensor.untyped_storage()._cdata, tensor.storage_offset())  # type: ignore[assignment]
    lazily = tensor.is_conj(), tensor.is_neg()
    return tensor.device, start, tensor.shape, tensor.stride(), tensor.dtype, lazily


def local_shards(tensor: Any, origin: Shape) -> Iterator[tuple[Shape, torch.Tensor]]:
    """A ShardedTensor's local tensors by offset, through any nesting."""
    for shard in tensor.local_shards():
        offset = tuple(map(add, origin, shard.metadata.shard_offsets))
        if is_sharded_tensor(shard.tensor):
            yield from local_shards(shard.tensor, offset)
        else:
            yield offset, shard.tensor


def local_tensors(tensor: Any) -> list[torch.Tensor]:
    if is_dtensor(tensor):
        return [tensor._local_tensor]
    if is_sharded_tensor(tensor):
        return [local for _, local in local_shards(tensor, (0,) * len(tensor.size()))]
    return [tensor]


def hold(name: str, tensor: Any) -> Held:
    """Describe any tensor. One on the meta device has no pieces."""
    if is_dtensor(tensor):
        return _hold_dtensor(name, tensor)
    if is_sharded_tensor(tensor):
        shape = tuple(tensor.size())
        shards = [(at, hold(name, local)) for at, local in local_shards(tensor, (0,) * len(shape))]
        return Held.of_shards(name, shape, shards, id(tensor))
    plain = _plain(name, tensor)
    shape, dtype = tuple(plain.shape), _dtype(plain)
    pieces = [] if plain.is_meta else place(Shard.whole(shape), _buffer(plain, dtype))
    return Held(shape, dtype, "torch", pieces, _memory(plain), whole=True, meta=plain.is_meta)


def _hold_dtensor(name: str, tensor: Any) -> Held:
    from zshard.pytorch import placements

    mesh, layout, shard = placements.describe(name, tensor)
    local, shape = _plain(name, tensor._local_tensor), tuple(tensor._spec.shape)
    dtype = _dtype(local)
    pieces: list[Placed] = []
    if shard is not None and shard.pieces and not local.is_meta:
        pieces = place(shard, _buffer(local, dtype))
    memory = _memory(local), shape, layout, mesh
    return Held(shape, dtype, "torch", pieces, memory, on_mesh=(mesh, layout), meta=local.is_meta)


def finish_writing(targets: list[Any]) -> None:
    """Wait for copies to devices, and tell autograd of the writes, as in-place operations do."""
    finish_copies()
    changed = [each for target in targets for each in (target, *local_tensors(target))]
    versioned = (
        each for each in changed if not is_sharded_tensor(each) and not each.is_inference()
    )
    torch.autograd.graph.increment_version(versioned)


def empty(shape: Shape, dtype: DType, device: torch.device | None) -> torch.Tensor:
    if quantized := dtypes.quantization(dtype.name):
        _, scale, zero_point = quantized
        options: dict[str, Any] = {"dtype": torch_dtype(dtype), "device": device or "cpu"}
        return torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, **options)
    tensor = torch.empty(shape, dtype=torch_dtype(dtype), device=device or "cpu")
    if tensor.is_cpu:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def empty_like(like: Any, dtype: DType, device: torch.device | None = None) -> torch.Tensor:
    """A tensor with the sharding and strides of `like`, by default on its device."""
    if not is_dtensor(like):
        device = device or like.device
        if like.is_contiguous():
            return empty(tuple(like.shape), dtype, device)
        return torch.empty_like(like, dtype=torch_dtype(dtype), device=device, requires_grad=False)
    local = empty_like(like._local_tensor, dtype, device)
    meta = like._spec.tensor_meta._replace(dtype=local.dtype)
    spec = copy.copy(like._spec)
    spec.tensor_meta = meta
    sharded: torch.Tensor = sys.modules["torch.distributed.tensor"].DTensor(
        local, spec, requires_grad=False
    )
    return sharded


def home_device(tensor: Any, device: torch.device | None) -> torch.device:
    """Where a tensor is, or where it will be once it has left the meta device."""
    if not tensor.is_meta:
        return torch.device(tensor.device)
    return device or usable_device(tensor.device_mesh.device_type if is_dtensor(tensor) else "cpu")


def materialise(name: str, aliases: list[Any], device: torch.device | None) -> None:
    """Give memory to meta tensors that are one view, keeping each object, so ties survive."""
    first = aliases[0]
    data = empty_like(first, _dtype(first), home_device(first, device))
    for tensor in aliases:
        fresh = data.detach()
        if isinstance(tensor, torch.nn.Parameter):
            fresh = torch.nn.Parameter(fresh, tensor.requires_grad)
        if not is_dtensor(tensor):
            fresh.__class__ = type(tensor)
        fresh.__dict__.update({**tensor.__dict__, **fresh.__dict__})
        try:
            torch.utils.swap_tensors(tensor, fresh.requires_grad_(tensor.requires_grad))
        except RuntimeError as error:
            raise MismatchError(
                f"cannot move {name!r} off the meta device while something refers to it, such as "
                f"a view or the output of a forward; drop that first ({error})"
            ) from None
