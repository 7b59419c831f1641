"""Tensor subclasses that keep their data in other tensors, which `__tensor_flatten__` names.

A thin wrapper has the values of its one inner tensor, and is saved and loaded as that tensor. Any
other is a composite, such as codes with their scales.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from contextlib import suppress

import torch

from zshard.handlers.torch import compat, subclass_settings
from zshard.tree import structs, trees

ORDINARY = (torch.Tensor, torch.nn.Parameter)
_EDGE = 128  # a sample's edge, which must span several tiles of any kernel
_thin: dict[Hashable, bool] = {}  # what `_shows_inner_values` found for a class and its settings


def is_wrapper(tensor: torch.Tensor) -> bool:
    """False for torch's own wrappers, which are handled in other ways."""
    if type(tensor) in ORDINARY or not compat.wraps_tensors(tensor):
        return False
    return not (compat.is_dtensor(tensor) or compat.is_collective(tensor) or tensor.is_nested)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside a thin wrapper, or else the tensor itself."""
    if not is_wrapper(tensor):
        return tensor
    inner, context = compat.flatten(tensor)
    if len(inner) != 1:
        return tensor
    ((name, only),) = inner.items()
    only = unwrapped(only)
    if type(only) not in ORDINARY or (only.shape, only.dtype) != (tensor.shape, tensor.dtype):
        return tensor
    key = type(tensor), only.dtype, only.ndim, json.dumps(subclass_settings.as_plain(context))
    if key not in _thin:
        _thin[key] = _shows_inner_values(tensor, name, context)
    return only if _thin[key] else tensor


def _shows_inner_values(wrapper: torch.Tensor, name: str, context: object) -> bool:
    """Whether a wrapper's values are those of its inner tensor, which it might scale or shuffle.

    It is tried on a sample of a fixed shape, so that ranks with different shards agree.
    """
    shape = [_EDGE if dim >= wrapper.ndim - 2 else 2 for dim in range(wrapper.ndim)]
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        with torch.no_grad():
            values = values.mul(9).to(wrapper.dtype)
            sample = compat.unflatten(wrapper, {name: values.clone()}, context, values)
            return bool((values_of(sample) == values).all())
    except Exception:  # a class that cannot show this is stored as a composite, which is safe
        return False


def values_of(wrapper: torch.Tensor) -> torch.Tensor:
    """The plain tensor that a wrapper stands for. No one operator gives it for every class."""
    shape = wrapper.shape
    ways: list[Callable[[], torch.Tensor]] = [
        lambda: wrapper.mul(1),
        wrapper.dequantize,
        lambda: torch.empty(shape, dtype=wrapper.dtype, device=wrapper.device).copy_(wrapper),
        lambda: wrapper.to(torch.float32),
    ]
    for way in ways:
        with suppress(Exception):
            if type(shown := way()) is torch.Tensor and shown.shape == shape:
                return shown
    raise TypeError("mul, dequantize, copy_ and to give no plain tensor")


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """A composite's tensors by name. Those of a composite inside it have dotted names."""
    found: dict[str, torch.Tensor] = {}
    for name, inner in compat.flatten(tensor)[0].items():
        if is_wrapper(inner := unwrapped(inner)):
            found |= {f"{name}.{below}": each for below, each in inner_tensors(inner).items()}
        else:
            found[name] = inner
    return found


def settings(tensor: torch.Tensor) -> subclass_settings.Settings:
    """What a composite needs, besides its inner tensors, to be made again."""
    inner, context = compat.flatten(tensor)
    plain = subclass_settings.as_plain(context)
    nested = {
        name: {"class": type(each).__name__, "settings": settings(each)}
        for name, each in inner.items()
        if is_wrapper(unwrapped(each))
    }
    return {"own": plain, "inner": nested} if nested else plain


def rebuilt(
    wrapper: torch.Tensor, make: Callable[[torch.Tensor], torch.Tensor], device: torch.device
) -> torch.Tensor:
    """A wrapper like this one around what `make` gives for each inner tensor, on that device."""

    def moved(_: trees.Path, value: object) -> object:
        if structs.is_struct(value):
            return structs.with_fields(value, trees.map_leaves(moved, structs.fields_of(value)))
        return device if isinstance(value, torch.device) else value

    inner, context = compat.flatten(wrapper)
    made = {name: make(each) for name, each in inner.items()}
    return compat.unflatten(wrapper, made, trees.map_leaves(moved, context), wrapper)


def forget_caches(tensor: torch.Tensor) -> None:
    """Drop what a wrapper has worked out from values that a load has replaced."""
    if is_wrapper(tensor):
        compat.drop_caches(tensor)
        for inner in compat.flatten(tensor)[0].values():
            forget_caches(inner)
