"""Reads as a Dask graph: a task for each overlap, and one for each shard that joins them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from dask.core import flatten
from dask.optimization import cull
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from dask.utils import ensure_dict

from zshard.engine.array import Array, MemoryArray
from zshard.engine.planner import read_into
from zshard.engine.scratch import NDArray
from zshard.geometry.box import Box, Shape

Graph = dict[Key, object]
# Reads a whole array into whatever a shard's task is to return.
Load = Callable[[Array], object]


def shard_key(token: str, index: Shape) -> Key:
    return (f"shard-{token}", *index)


def build(token: str, shards: Mapping[Shape, Array], load: Load) -> Graph:
    """The tasks that give each array under its `shard_key`."""
    graph: Graph = {}
    for index, array in shards.items():
        boxes = [overlap.target for overlap in array.overlaps(Box.whole(array.shape))]
        keys: list[Key] = [(f"overlap-{token}", *index, number) for number in range(len(boxes))]
        for key, box in zip(keys, boxes, strict=True):
            graph[key] = Task(key, read_overlap, array, box)
        key = shard_key(token, index)
        graph[key] = Task(key, join_overlaps, load, array, boxes, *map(TaskRef, keys))
    return graph


def read_overlap(array: Array, box: Box) -> NDArray:
    """The bits as unsigned integers, which any serialiser carries unchanged."""
    return read_into(np.empty(box.size, array.dtype.carrier), array, box, array.dtype)


def join_overlaps(load: Load, array: Array, boxes: list[Box], *overlaps: NDArray) -> object:
    joined = np.empty(array.shape, array.dtype.carrier)
    for box, data in zip(boxes, overlaps, strict=True):
        joined[box.slices] = data
    return load(MemoryArray(array.name, array.store, joined, array.dtype, array.framework))


def fuse(graph: Mapping[Key, object], keys: Sequence[object], **options: object) -> Graph:
    """Have each shard's task read its own overlaps, straight into its result."""
    fused: Graph = ensure_dict(graph, copy=True)

    def calls(task: object, function: object) -> bool:
        return isinstance(task, Task) and task.func is function

    for key, task in fused.items():
        if isinstance(task, Task) and calls(task, join_overlaps):
            load, array, *_ = task.args
            # Overlaps that were persisted are data by now, and need no second read.
            if all(calls(fused.get(needed), read_overlap) for needed in task.dependencies):
                fused[key] = Task(key, load, array)
    culled: Graph = cull(fused, list(flatten(keys)))[0]
    return culled
