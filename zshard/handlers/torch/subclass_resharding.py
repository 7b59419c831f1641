"""Which elements of a stored shard's inner tensor belong where in a differently cut shard's.

No protocol says how inner tensors follow the outer one. So it is inferred from two samples, the
stored shard and the target, and refused wherever the two leave it in doubt.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations
from operator import mul
from typing import NamedTuple

from zshard.geometry.box import Box, Shape, flat_index


class CannotReshard(Exception):
    """Its message continues a sentence that starts with the inner tensor's name."""


class Sample(NamedTuple):
    """A shard, and the shape of one of its inner tensors."""

    box: Box
    inner: Shape


class Move(NamedTuple):
    """A box of the stored inner tensor, and the box of the target's that takes it."""

    source: Box
    target: Box


def moves(
    stored: Sample, target: Sample, *, is_table: bool, block_size: int | list[int] | None
) -> list[Move]:
    """`block_size` is what both tensors declare: a count of elements in a row, or a shape."""
    has_blocks = type(block_size) is int
    whole = [Move(Box.whole(stored.inner), Box.whole(target.inner))]
    if stored.inner == target.inner and (
        stored.box == target.box or is_table or math.prod(target.inner) == 1
    ):
        return whole
    ndim = len(target.box.size)
    if stored.box == target.box or len(stored.inner) != len(target.inner):
        raise _other_blocks(stored, target)
    if len(target.inner) == ndim:
        move = _by_dim(stored, target, has_blocks)
        if _may_be_transposed(stored, target, block_size):
            raise CannotReshard("may be transposed, since two dims are divided alike")
        return [move]
    if len(target.inner) != 1:
        raise CannotReshard(f"has shape {target.inner}, whose dims are not those of the tensor")
    if stored.inner == target.inner and _is_by_uncut_dim(stored, target, has_blocks):
        return whole
    return list(_by_flat_blocks(stored, target, has_blocks))


def _other_blocks(stored: Sample, target: Sample) -> CannotReshard:
    return CannotReshard(
        f"has shape {stored.inner} for a stored shard of {stored.box.size}, but {target.inner} "
        f"for {target.box.size} here, so their blocks differ"
    )


def cut_dims(stored: Sample, target: Sample) -> list[int]:
    """The dims along which the two shards differ."""
    spans = zip(zip(*stored.box, strict=True), zip(*target.box, strict=True), strict=True)
    return [dim for dim, (theirs, ours) in enumerate(spans) if theirs != ours]


def _by_dim(stored: Sample, target: Sample, has_blocks: bool) -> Move:
    """Along each dim, an inner element stands for a fixed number of the outer ones."""
    common = stored.box.intersect(target.box)
    source, into = Box.whole(stored.inner), Box.whole(target.inner)
    cut = cut_dims(stored, target)
    for dim, (theirs, ours) in enumerate(zip(stored.inner, target.inner, strict=True)):
        their_length, our_length = stored.box.size[dim], target.box.size[dim]
        if dim not in cut or theirs == ours == 1:
            if theirs != ours:
                raise _other_blocks(stored, target)
            continue
        if theirs * our_length != ours * their_length:
            raise _other_blocks(stored, target)
        if their_length == our_length != ours and not has_blocks:
            raise CannotReshard("may be a table or may hold blocks, since its shape is unchanged")
        length = _scaled(common.size[dim], ours, our_length)
        their_start = _scaled(common.offset[dim] - stored.box.offset[dim], theirs, their_length)
        our_start = _scaled(common.offset[dim] - target.box.offset[dim], ours, our_length)
        source, into = source.along(dim, their_start, length), into.along(dim, our_start, length)
    return Move(source, into)


def _may_be_transposed(stored: Sample, target: Sample, block_size: int | list[int] | None) -> bool:
    """Whether both samples would also fit if two of the inner dims were swapped."""
    outer, inner = stored.box.size, stored.inner
    if inner == outer or (
        isinstance(block_size, list) and [*map(mul, inner, block_size)] == [*outer]
    ):
        return False
    return any(
        outer[a] * target.box.size[b] == outer[b] * target.box.size[a]
        and 1 not in (inner[a], inner[b])
        and outer[a] % inner[b] == outer[b] % inner[a] == 0
        and not (inner[a] == outer[a] != outer[b])  # packed codes keep their rows
        for a, b in combinations(cut_dims(stored, target), 2)
    )


def _is_by_uncut_dim(stored: Sample, target: Sample, has_blocks: bool) -> bool:
    """Whether a vector of unchanged length is the same in all shards, like a scale by column."""
    (length,), cut = target.inner, cut_dims(stored, target)
    if stored.box.volume % length and target.box.volume % length:  # it cannot hold blocks
        return not any(length in (stored.box.size[d], target.box.size[d]) for d in cut)
    if stored.box.volume == target.box.volume:
        return False
    return has_blocks or any(n == length for d, n in enumerate(target.box.size) if d not in cut)


def _by_flat_blocks(stored: Sample, target: Sample, has_blocks: bool) -> Iterator[Move]:
    """An inner element stands for a fixed run of the shard's elements, in row-major order."""
    (theirs,), (ours,) = stored.inner, target.inner
    if theirs * target.box.volume != ours * stored.box.volume:
        raise _other_blocks(stored, target)
    last = cut_dims(stored, target)[-1]
    if not has_blocks and (last or theirs == ours):
        raise CannotReshard("is flat, and its class has no block_size that shows how to divide it")
    common = stored.box.intersect(target.box)
    length = _scaled(math.prod(common.size[last:]), ours, target.box.volume)
    starts = Box(common.offset, (*common.size[:last], *(1 for _ in common.size[last:])))
    for point in starts.points():
        source, into = (
            Box((_scaled(_index_in(each.box, point), each.inner[0], each.box.volume),), (length,))
            for each in (stored, target)
        )
        yield Move(source, into)


def _index_in(box: Box, point: Shape) -> int:
    return flat_index(tuple(map(int.__sub__, point, box.offset)), box.size)


def _scaled(outer: int, inner_length: int, outer_length: int) -> int:
    inner, rest = divmod(outer * inner_length, outer_length)
    if rest:
        raise CannotReshard(
            f"has an element for each {outer_length / inner_length:g} of the tensor's, and this "
            "rank's shard cuts through such a block"
        )
    return inner
