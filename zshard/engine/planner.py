"""The planner: these boxes of these arrays, into those sinks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from zshard.engine.array import Array, Cost
from zshard.engine.buffers import HostBuffer, Sink
from zshard.engine.casting import cast
from zshard.engine.executor.reads import Transfer, run_reads
from zshard.engine.records import Compute
from zshard.engine.scheduler import ITEM_BYTES, Advance, Work, batched, ignore, run
from zshard.engine.scratch import NDArray, own_scratch, scratch_array
from zshard.geometry.box import Box, Shape
from zshard.spec.dtypes import DType

_TASKS_FOR_A_THREAD = 4


class Request(NamedTuple):
    """A box of an array, to go into a sink at `start`, as `dtype`."""

    array: Array
    box: Box
    sink: Sink
    start: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.array.dtype.itemsize


class _Placement(NamedTuple):
    """At most a window of one chunk, and its box in the sink."""

    position: Shape
    source: Box
    target: Box
    nbytes: int


_Planned = tuple[Request, _Placement]


def _plan(requests: Iterable[Request]) -> Iterator[_Planned]:
    known: dict[Hashable, list[_Placement]] = {}  # a model has few distinct shapes
    for request in requests:
        array, box, _, start, dtype = request
        itemsize = array.dtype.itemsize
        if (windows := known.get(key := (array.read_signature, box, start, dtype))) is None:
            windows = known[key] = [
                _Placement(position, source, target.shift(start), source.volume * itemsize)
                for position, source, target in array.windows(box, max(itemsize, dtype.itemsize))
            ]
        for window in windows:
            yield request, window


def _transfer(request: Request, window: _Placement) -> Transfer:
    array, dtype = request.array, request.dtype
    record = array.resolve(window.position, window.source)
    if dtype != array.dtype:
        convert = partial(cast, array.name, array.dtype, dtype)
        record = Compute(convert, (record,), record.shape, dtype.itemsize)
    return Transfer(record, request.sink, window.target, window.nbytes)


def _execute(batch: Iterable[_Planned], advance: Advance) -> None:
    # Resolved here, in the task, since finding a chunk may take a read of its own.
    run_reads((_transfer(request, window) for request, window in batch), advance)


def read(requests: Sequence[Request], advance: Advance = ignore) -> None:
    """Fill every sink, on a pool of threads."""
    if stores := {request.array.store for request in requests}:
        threads = max(store.read_threads for store in stores)
        most = min(store.task_bytes for store in stores)
        if all(store.is_folder for store in stores):
            # A task reads ahead only within itself, so there are just enough to share the work.
            share = sum(request.nbytes + ITEM_BYTES for request in requests) // threads
            most = max(most, share if threads == 1 else share // _TASKS_FOR_A_THREAD)
        work = [
            Work(partial(_execute, batch), sum(window.nbytes for _, window in batch))
            for batch in batched(_plan(requests), lambda planned: planned[1].nbytes, most)
        ]
        run("read", work, threads=threads, advance=advance)


def read_here(requests: Sequence[Request]) -> None:
    """Fill every sink on this thread, as a task of another graph must."""
    with own_scratch():
        _execute(_plan(requests), ignore)


def read_into(out: NDArray, array: Array, box: Box, dtype: DType) -> NDArray:
    """Fill `out` with a box of an array on this thread, and return it."""
    read_here([Request(array, box, HostBuffer(out, dtype), (0,) * out.ndim, dtype)])
    return out


def cost_of(array: Array, boxes: Iterable[Box] | None = None) -> Cost:
    """Of reading some boxes, or else the whole array."""
    by_chunk: dict[Shape, list[Box]] = defaultdict(list)
    for box in [Box.whole(array.shape)] if boxes is None else boxes:
        for window in array.windows(box):
            by_chunk[window.position].append(window.source)
    return Cost.total(array.cost(position, inside) for position, inside in by_chunk.items())


@dataclass(frozen=True)
class ArraySource:
    """A stored array as the source of a write, cast on the way if need be."""

    array: Array
    dtype: DType
    buffer: str = "source"  # two sources that are in use at once need two buffers

    @property
    def nbytes(self) -> int:
        return math.prod(self.array.shape) * self.dtype.itemsize

    def fetch(self, box: Box) -> NDArray:
        out = scratch_array(self.buffer, box.size, self.dtype.carrier)
        return read_into(out, self.array, box, self.dtype)
