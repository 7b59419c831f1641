"""The Dask graph of a plan, and how its results get from a cluster to the client."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from dask.typing import Key

from zshard.engine import graph
from zshard.engine.array import Array, MemoryArray
from zshard.engine.results import is_on_worker
from zshard.engine.views import ShardedTree
from zshard.formats.contents import trees_for_ranks
from zshard.geometry.box import Shape
from zshard.handlers import table
from zshard.handlers.reads import read_now
from zshard.tree import trees
from zshard.tree.trees import Path, Tree


class PlanGraph(NamedTuple):
    token: str
    tasks: graph.Graph
    keys: list[Key]  # of the shards
    finish: Callable[[Sequence[LoadedShard]], dict[int, Tree]]


@dataclass(frozen=True)
class _Slot:
    """Stands in a rank's tree for the result of one of the graph's keys."""

    number: int


def graph_of(sharded: ShardedTree, ranks: Iterable[int], saved_by: int) -> PlanGraph:
    shards: dict[Shape, Array] = {}
    templates = {}
    for rank, tree in trees_for_ranks(sharded, ranks, saved_by).items():
        slots: dict[Array, _Slot] = {}  # tied names share one
        for _, leaf in trees.leaves(tree):
            if isinstance(leaf, Array) and leaf not in slots:
                slots[leaf] = _Slot(len(shards))
                shards[int(rank), len(slots) - 1] = leaf
        templates[rank] = trees.map_leaves(partial(_slot_for, slots), tree)
    # Keys are new for each plan, or a cluster could answer with data from before an overwrite.
    token = secrets.token_hex(16)
    keys = [graph.shard_key(token, index) for index in shards]
    return PlanGraph(
        token, graph.build(token, shards, LoadedShard), keys, partial(_finish, templates)
    )


def _slot_for(slots: dict[Array, _Slot], path: Path, leaf: object) -> object:
    return slots[leaf] if isinstance(leaf, Array) else leaf


class LoadedShard:
    """A tensor as `load_sharded` gives it, which travels between processes as its bits.

    distributed cannot serialise torch's bfloat16, nor pickle its float8 types. This way, too, a
    client with torch gets tensors from workers that have none.
    """

    def __init__(self, array: Array) -> None:
        self.value = read_now(array)
        # Not the array itself, which may hold a second copy of the data.
        self._as_array = partial(
            MemoryArray, array.name, array.store, dtype=array.dtype, framework=array.framework
        )
        self._name, self._nbytes, self._carrier = array.name, array.nbytes, array.dtype.carrier

    def __sizeof__(self) -> int:
        return self._nbytes

    def __reduce__(self) -> tuple[object, ...]:
        shards = table.local_shards(self._name, self.value)
        if not shards.pieces:
            return LoadedShard, (self._as_array(np.empty(shards.shape, self._carrier)),)
        (piece,) = shards.pieces
        return LoadedShard, (self._as_array(piece.buffer.fetch(piece.box)),)


def _finish(templates: dict[int, Tree], shards: Sequence[LoadedShard]) -> dict[int, Tree]:
    def fill(path: Path, leaf: object) -> object:
        # Plain values are copied, so that a change to one result reaches no other.
        return shards[leaf.number].value if isinstance(leaf, _Slot) else copy.deepcopy(leaf)

    results = {rank: read_now(trees.map_leaves(fill, tree)) for rank, tree in templates.items()}
    return _Results(results, partial(_finish, templates, shards)) if is_on_worker() else results


class _Results(dict[int, Tree]):
    """The ranks' trees on a worker. Whoever receives them builds them again from the shards."""

    def __init__(self, results: dict[int, Tree], rebuild: Callable[[], dict[int, Tree]]) -> None:
        super().__init__(results)
        self._rebuild = rebuild

    def __reduce__(self) -> tuple[object, ...]:
        return self._rebuild, ()
