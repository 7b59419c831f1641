"""The dims, shapes and sizes that users give to views, as NumPy and torch take them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias, TypeGuard

from zshard.errors import MismatchError, UnsupportedValueError
from zshard.geometry.box import Shape

Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def integer(value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UnsupportedValueError(f"expected a whole number, not {value!r:.100}") from None


def _is_sequence(value: object) -> TypeGuard[Iterable[SupportsIndex]]:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def integers(given: Sequence[Any]) -> Shape:
    """Numbers that are given one by one, or as one sequence."""
    return tuple(map(integer, given[0] if len(given) == 1 and _is_sequence(given[0]) else given))


def dim_of(name: str, ndim: int, dim: SupportsIndex) -> int:
    if not -ndim <= (dim := integer(dim)) < ndim:
        raise MismatchError(f"{name!r} has no dim {dim}; it has {ndim}, counted from 0")
    return dim % ndim


def full_shape(shape: Shape, size: int) -> Shape:
    """With the length that one -1 stands for, if there is such a length."""
    known = -math.prod(shape)
    if shape.count(-1) != 1 or known <= 0 or size % known:
        return shape
    return tuple(size // known if length == -1 else length for length in shape)


def split_sizes(name: str, length: int, sizes: Integers) -> Shape:
    """As in `torch.split`, one number is the size of every part but the last."""
    parts = integers([sizes])
    if not _is_sequence(sizes) and (step := parts[0]) > 0:
        parts = tuple(min(step, length - at) for at in range(0, max(length, 1), step))
    if min(parts, default=0) < 0 or sum(parts) != length:
        raise MismatchError(
            f"cannot split {length:,} elements of {name!r} into parts of {sizes!r:.100}; give the "
            "size of each part, or a list of sizes that add up"
        )
    return parts
