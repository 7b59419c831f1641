"""New tensors to load into, and the devices that they go on."""

from __future__ import annotations

import torch

from zshard.errors import MismatchError, UnsupportedValueError
from zshard.geometry.box import Shape
from zshard.handlers.torch import compat, wrappers
from zshard.handlers.torch.tensors import dtype_of, is_dtensor
from zshard.handlers.torch.values import parse_device
from zshard.spec import dtypes
from zshard.spec.dtypes import DType


def torch_dtype(dtype: DType) -> torch.dtype:
    found = getattr(torch, dtype.name.partition(":")[0], None)
    if not isinstance(found, torch.dtype):
        raise UnsupportedValueError(
            f"this torch has no dtype {dtype.name}; load it with framework='numpy'"
        )
    return found


def usable_device(device: torch.device | str | int) -> torch.device:
    parsed = parse_device(device)
    try:
        if parsed.type == "meta":
            raise RuntimeError("it holds no data")
        return torch.empty(0, device=parsed).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UnsupportedValueError(f"cannot load onto device {device!r}: {error}") from None


def empty(shape: Shape, dtype: DType, device: torch.device | None) -> torch.Tensor:
    if quantized := dtypes.quantization(dtype.name):
        _, scale, zero_point = quantized
        return compat.empty_quantized(shape, torch_dtype(dtype), device or "cpu", scale, zero_point)
    return torch.empty(shape, dtype=torch_dtype(dtype), device=device or "cpu")


def empty_like(
    like: torch.Tensor, dtype: DType, device: torch.device | None = None
) -> torch.Tensor:
    """A plain tensor with the sharding and strides of `like`, by default on its device."""
    if is_dtensor(like):
        return compat.dtensor_like(like, empty_like(compat.local_tensor(like), dtype, device))
    device = device or like.device
    like = wrappers.unwrapped(like)
    if like.is_contiguous() or wrappers.is_wrapper(like):
        return empty(tuple(like.shape), dtype, device)
    return torch.empty_like(like, dtype=torch_dtype(dtype), device=device, requires_grad=False)


def unfilled(name: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `empty_like`, but with the dtype of `like`, and inside wrappers of the same classes."""
    if is_dtensor(like):
        return compat.dtensor_like(like, unfilled(name, compat.local_tensor(like), device))
    if not wrappers.is_wrapper(like):
        return empty_like(like, dtype_of(like), device)
    made = wrappers.rebuilt(like, lambda inner: unfilled(name, inner, device), device)
    if made.is_meta:
        raise UnsupportedValueError(
            f"{name!r} is a {type(like).__name__}, whose __tensor_unflatten__ leaves it on the "
            "meta device; make it on a real device before loading"
        )
    return made


def home_device(tensor: torch.Tensor, device: torch.device | None) -> torch.device:
    """Where a tensor is, or where it will be once it has left the meta device."""
    if not tensor.is_meta:
        return torch.device(tensor.device)
    return device or usable_device(tensor.device_mesh.device_type if is_dtensor(tensor) else "cpu")


def materialise(name: str, aliases: list[torch.Tensor], device: torch.device | None) -> None:
    """Give one block of memory to meta tensors that alias each other.

    Each stays the same Python object, so ties and an optimizer's references survive.
    """
    first = aliases[0]
    data = unfilled(name, first, home_device(first, device))
    for tensor in aliases:
        fresh = data.detach()
        if isinstance(tensor, torch.nn.Parameter):
            fresh = torch.nn.Parameter(fresh, tensor.requires_grad)
        if not is_dtensor(tensor):
            fresh.__class__ = type(tensor)
        become(name, tensor, fresh)


def become(name: str, tensor: torch.Tensor, fresh: torch.Tensor) -> None:
    """Give a meta tensor the contents of a new one. It keeps any other attributes."""
    fresh.__dict__.update({**tensor.__dict__, **fresh.__dict__})
    try:
        torch.utils.swap_tensors(tensor, fresh.requires_grad_(tensor.requires_grad))
    except RuntimeError as error:
        raise MismatchError(
            f"cannot move {name!r} off the meta device while something refers to it, such as "
            f"a view or the output of a forward; drop that first ({error})"
        ) from None
