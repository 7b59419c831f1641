"""The planner: these boxes of these arrays, into those sinks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from zshard.engine.array import Array, Cost, Part
from zshard.engine.buffers import Sink
from zshard.engine.casting import cast
from zshard.engine.graph import Advance, Job, batched, ignore, run
from zshard.engine.scratch import WINDOW, scratch_array
from zshard.format.dtypes import DType
from zshard.geometry.box import Box, Shape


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


def cost_of(array: Array) -> Cost:
    costs = [
        array.cost(part.position, part.in_chunk) for part in array.parts(Box.whole(array.shape))
    ]
    return Cost(sum(cost.nbytes for cost in costs), sum(cost.requests for cost in costs))


Read = tuple[Request, Part]


def _nbytes(read: Read) -> int:
    request, part = read
    return part.in_chunk.volume * request.array.dtype.itemsize


def _reads(requests: Iterable[Request]) -> Iterator[Read]:
    return ((request, part) for request in requests for part in request.array.parts(request.box))


def plan_reads(requests: Sequence[Request]) -> list[Job[None]]:
    most = min((request.array.store.task_bytes for request in requests), default=0)
    batches = batched(_reads(requests), _nbytes, most)
    return [Job(partial(_execute, batch), sum(map(_nbytes, batch))) for batch in batches]


def read(requests: Sequence[Request], advance: Advance = ignore, *, in_task: bool = False) -> None:
    """Fill every sink, on a pool of threads, or on this one when `in_task` of another graph."""
    threads = max((request.array.store.read_threads for request in requests), default=0)
    run("read", plan_reads(requests), threads=0 if in_task else threads, advance=advance)


def _execute(reads: list[Read], advance: Advance) -> None:
    for request, part in reads:
        array = request.array
        where = part.in_request.shift(request.start)
        if request.dtype == array.dtype:
            request.sink.fill(where, partial(array.read, part.position, part.in_chunk))
        else:
            _read_and_cast(request, part, where)
        advance(_nbytes((request, part)))


def _read_and_cast(request: Request, part: Part, where: Box) -> None:
    array, dtype = request.array, request.dtype
    stored = scratch_array("cast", where.size, array.dtype.carrier)
    array.read(part.position, part.in_chunk, stored)
    for piece in Box.whole(where.size).split(WINDOW // dtype.itemsize):
        convert = partial(cast, array.name, stored[piece.slices], array.dtype, target=dtype)
        request.sink.fill(piece.shift(where.offset), convert)
