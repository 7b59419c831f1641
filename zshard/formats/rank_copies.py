"""Whether the ranks that each wrote a copy of a value wrote the same one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import zip_longest

import numpy as np

from zshard.engine.array import Array
from zshard.engine.planner import read_into
from zshard.formats.contents import RankValues
from zshard.geometry.box import Box
from zshard.spec import values
from zshard.spec.values import Unreadable
from zshard.tree import trees
from zshard.tree.trees import Tree

_STEP_BYTES = 1 << 20


def shared_or_per_rank(marks: Mapping[int, Hashable], read: Callable[[int], Tree]) -> Tree:
    """The value that the ranks share, or else each one's own.

    Ranks with equal marks are known to have equal copies, so only one of those is read.
    """
    ranks = list(marks)
    first = read(ranks[0])
    others = {mark: rank for rank, mark in marks.items() if mark != marks[ranks[0]]}
    if all_equal_to(first, map(read, others.values())):
        return first
    return RankValues([range(rank, rank + 1) for rank in ranks], read)


def all_equal_to(first: Tree, others: Iterable[Tree]) -> bool:
    """Tensors are read only as far as the first difference."""
    return all(a == b for other in others for a, b in zip_longest(_parts(first), _parts(other)))


def _parts(tree: Tree) -> Iterator[object]:
    for path, leaf in trees.leaves(tree):
        if isinstance(leaf, Array):
            yield path, leaf.dtype, leaf.shape
            yield from _data(leaf) if leaf.nbytes else ()
        else:
            yield path, None if type(leaf) is Unreadable else values.canonical(values.encode(leaf))


def _data(array: Array) -> Iterator[bytes]:
    dtype = array.dtype
    for box in Box.whole(array.shape).split(max(_STEP_BYTES // dtype.itemsize, 1)):
        yield read_into(np.empty(box.size, dtype.carrier), array, box, dtype).tobytes()
