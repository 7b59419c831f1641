"""Tensors with no data that stand for arrays. Rearranging them with torch makes views."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zshard.engine import views
from zshard.engine.array import Array
from zshard.engine.views.resizing import Zeros
from zshard.geometry.box import row_major_strides, unflatten
from zshard.handlers.torch.allocation import torch_dtype
from zshard.handlers.torch.tensors import dtype_of

_JOINS = {
    **dict.fromkeys(["cat", "concat", "concatenate"], views.concatenated),
    "stack": views.stacked,
}
# On a contiguous tensor these share its memory, so their result's strides say what they did.
_ALIASING = frozenset(
    {
        *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"),
        *("transpose", "permute", "movedim", "swapaxes", "t", "T", "mT"),
        *("chunk", "split", "tensor_split", "unbind", "narrow", "select", "__getitem__", "detach"),
    }
)
_COPYING = frozenset({"clone", "to", "float"})
_QUERIES = frozenset({"shape", "size", "ndim", "dim", "numel", "dtype", "__len__"})
_KNOWN = _ALIASING | _COPYING | _QUERIES | {"new_zeros"}


class NoViewError(Exception):
    """Its argument is the name of a torch function that no view can express."""


class ViewTensor(torch.Tensor):
    array: Array

    @staticmethod
    def of(array: Array) -> ViewTensor:
        tensor = _meta(array).as_subclass(ViewTensor)
        tensor.array = array
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # A property arrives as its getter.
        name = getattr(func, "__self__" if func.__name__ == "__get__" else "", func).__name__
        if name in _JOINS:
            return _joined(name, *args, **(kwargs or {}))
        if not (name in _KNOWN and args and isinstance(args[0], ViewTensor)):
            raise NoViewError(name)
        array = args[0].array
        result = func(whole := _meta(array), *args[1:], **(kwargs or {}))
        if name in _QUERIES:
            return result
        if name == "new_zeros":
            array = Zeros(array, tuple(result.shape))
        if name not in _ALIASING:
            return ViewTensor.of(views.converted(array, dtype_of(result)))
        if isinstance(result, torch.Tensor):
            return _aliased(name, array, whole, result)
        return tuple(_aliased(name, array, whole, part) for part in result)


def _meta(array: Array) -> torch.Tensor:
    return torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="meta")


def _joined(name: str, tensors: Sequence[object], dim: int = 0) -> ViewTensor:
    arrays = [each.array for each in tensors if isinstance(each, ViewTensor)]
    if len(arrays) < len(tensors):
        raise NoViewError(name)
    dtype = arrays[0].dtype
    for other in {each.dtype for each in arrays} - {dtype}:
        promoted = torch.promote_types(torch_dtype(dtype), torch_dtype(other))
        dtype = dtype_of(torch.empty(0, dtype=promoted))
    dim = range(len(arrays[0].shape) + (name == "stack"))[dim]
    return ViewTensor.of(_JOINS[name]([views.converted(each, dtype) for each in arrays], dim))


def _aliased(name: str, array: Array, whole: torch.Tensor, part: torch.Tensor) -> ViewTensor:
    """The view of `array` that corresponds to `part`, which is a torch view of `whole`."""
    if part.untyped_storage() is not whole.untyped_storage() or part.dtype != whole.dtype:
        raise NoViewError(name)
    shape = tuple(part.shape)
    if not part.numel():
        array = Zeros(array, shape)
    elif part.numel() < whole.numel() or not part.is_contiguous():
        strides = row_major_strides(array.shape)
        dims = {stride: dim for dim, stride in enumerate(strides) if array.shape[dim] > 1}
        moved = [(dims.get(step), n) for step, n in zip(part.stride(), shape, strict=True) if n > 1]
        lengths = {dim: length for dim, length in moved if dim is not None}
        if len(lengths) < len(moved):  # a slice with a step
            raise NoViewError(name)
        for dim, start in enumerate(unflatten(int(part.storage_offset()), array.shape)):
            array = views.narrowed(array, dim, start, lengths.get(dim, 1))
        array = views.transposed(array, [*lengths, *(set(range(len(strides))) - set(lengths))])
    return ViewTensor.of(views.reshaped(array, shape))
