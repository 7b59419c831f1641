"""The context that `__tensor_flatten__` returns, as JSON that a load compares with its target's."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from zshard.geometry.box import Shape
from zshard.spec.values import Json
from zshard.tree import structs

Settings: TypeAlias = Json

_DEPTH = 8
# These say where a tensor is, or which kernel uses it, and not what its values are.
_IGNORED = frozenset(
    {"device", "requires_grad", "storage_offset", "stride", "strides", "original_strides"}
    | {"mm_config", "kernel_preference"}
)
_REARRANGED = re.compile("swizzl|shuffl|transposed")


def as_plain(value: object, depth: int = 0) -> Settings:
    """A value as JSON. It need only tell settings apart, since it is never converted back."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, torch.device) or depth > _DEPTH:
        return None
    if isinstance(value, torch.Tensor):
        return None if value.is_meta else as_plain(value.tolist(), depth + 1)
    if isinstance(value, np.ndarray):  # its repr would round it, and leave out its middle
        return as_plain(value.tolist(), depth + 1)
    if isinstance(value, Mapping):
        return {str(k): as_plain(v, depth + 1) for k, v in value.items() if k not in _IGNORED}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return as_plain(value._asdict(), depth)
    if isinstance(value, list | tuple):
        return [as_plain(member, depth + 1) for member in value]
    if isinstance(value, set | frozenset):
        return sorted((as_plain(member, depth + 1) for member in value), key=str)
    if isinstance(name := getattr(value, "__qualname__", None), str):  # a class or a function
        return name
    fields = structs.fields_of(value) if structs.is_struct(value) else None
    if (fields := fields or getattr(value, "__dict__", None)) is not None:
        return as_plain({"class": type(value).__name__, **fields}, depth)
    return type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)


def says_rearranged(settings: Settings) -> bool:
    """Whether a flag says that inner elements are in a kernel's order, which no shape shows."""
    if not isinstance(settings, dict):
        return False
    return any(
        (value is True and bool(_REARRANGED.search(key))) or says_rearranged(value)
        for key, value in settings.items()
    )


class Side(NamedTuple):
    """A local tensor's shape and dtype. Settings that repeat these may differ between shards."""

    shape: Shape
    dtype: str


def differences(
    stored: Settings, own: Settings, sides: tuple[Side, Side], name: str = "settings"
) -> Iterator[str]:
    """A phrase for each setting that differs, other than by following the shape or the dtype."""
    theirs, ours = sides
    if stored == own or (stored, own) == (theirs.dtype, ours.dtype):
        return
    if isinstance(stored, dict) and isinstance(own, dict):
        for key in stored | own:  # a later version of a class may add a setting that is unset
            yield from differences(stored.get(key), own.get(key), sides, key)
    elif _follows_shape(name, stored, own, theirs.shape, ours.shape):
        return
    elif _are_lists_alike(stored, own) and not all(type(each) is int for each in stored):
        for index, pair in enumerate(zip(stored, own, strict=True)):
            yield from differences(pair[0], pair[1], sides, f"{name}[{index}]")
    else:
        yield f"{name} is stored as {stored!r:.100}, and is {own!r:.100} here"


def _are_lists_alike(stored: Settings, own: Settings) -> bool:
    return isinstance(stored, list) and isinstance(own, list) and len(stored) == len(own)


def _follows_shape(name: str, stored: Settings, own: Settings, theirs: Shape, ours: Shape) -> bool:
    if _are_lists_alike(stored, own) and len(own) == len(ours):  # a shape, or that of a block
        dims = zip(stored, own, theirs, ours, strict=True)
        return all(a == b or (a, b) == (m, n) for a, b, m, n in dims)
    if name.startswith(("n_", "num")) and type(stored) is type(own) is int:  # such as n_blocks
        return bool(stored * math.prod(ours) == own * math.prod(theirs))
    return False
