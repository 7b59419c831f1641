"""The planner: these boxes of these arrays, into those sinks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from zshard.engine.array import Array, Cost, Read
from zshard.engine.buffers import HostBuffer, Sink
from zshard.engine.casting import cast
from zshard.engine.scheduler import Advance, Work, batched, ignore, run
from zshard.engine.scratch import WINDOW, NDArray, own_scratch, scratch_array
from zshard.geometry.box import Box, Shape
from zshard.spec.dtypes import DType

# This many parts are opened before the first is read, so that the storage works ahead of us.
_OPEN_AT_ONCE = 16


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


class _Piece(NamedTuple):
    position: Shape
    in_chunk: Box
    in_sink: Box
    nbytes: int


_Planned = tuple[Request, _Piece]


def _plan(requests: Iterable[Request]) -> Iterator[_Planned]:
    known: dict[Hashable, list[_Piece]] = {}  # a model has few distinct shapes
    for request in requests:
        array, box, _, start, _ = request
        if (pieces := known.get(key := (array.read_signature, box, start))) is None:
            pieces = known[key] = [
                _Piece(position, within, out.shift(start), within.volume * array.dtype.itemsize)
                for position, within, out in array.parts(box)
            ]
        for piece in pieces:
            yield request, piece


def cost_of(array: Array) -> Cost:
    boxes: dict[Shape, list[Box]] = defaultdict(list)
    for part in array.parts(Box.whole(array.shape)):
        boxes[part.position].append(part.in_chunk)
    costs = [array.cost(*chunk) for chunk in boxes.items()]
    return Cost(sum(cost.nbytes for cost in costs), sum(cost.requests for cost in costs))


def read(requests: Sequence[Request], advance: Advance = ignore) -> None:
    """Fill every sink, on a pool of threads."""
    if stores := {request.array.store for request in requests}:
        most = min(store.task_bytes for store in stores)
        jobs = [
            Work(partial(_execute, batch), sum(piece.nbytes for _, piece in batch))
            for batch in batched(_plan(requests), lambda planned: planned[1].nbytes, most)
        ]
        run("read", jobs, threads=max(store.read_threads for store in stores), advance=advance)


def read_here(requests: Sequence[Request]) -> None:
    """Fill every sink on this thread, as a task of another graph must."""
    with own_scratch():
        _execute(list(_plan(requests)), ignore)


@dataclass(frozen=True)
class ArraySource:
    """A stored array as a source, cast on the way if need be."""

    array: Array
    dtype: DType
    buffer: str = "source"  # two sources in use at once need two

    @property
    def nbytes(self) -> int:
        return math.prod(self.array.shape) * self.dtype.itemsize

    def fetch(self, box: Box) -> NDArray:
        out = scratch_array(self.buffer, box.size, self.dtype.carrier)
        sink = HostBuffer(out, self.dtype)
        read_here([Request(self.array, box, sink, (0,) * out.ndim, self.dtype)])
        return out


def _execute(planned: list[_Planned], advance: Advance) -> None:
    for first in range(0, len(planned), _OPEN_AT_ONCE):
        group = planned[first : first + _OPEN_AT_ONCE]
        with ExitStack() as held:
            reads = [request.array.open(p.position, p.in_chunk, held) for request, p in group]
            for (request, piece), read in zip(group, reads, strict=True):
                if request.dtype == request.array.dtype:
                    request.sink.fill(piece.in_sink, read)
                else:
                    _fill_with_cast(request, piece.in_sink, read)
                advance(piece.nbytes)


def _fill_with_cast(request: Request, where: Box, read: Read) -> None:
    array, dtype = request.array, request.dtype
    read(stored := scratch_array("cast", where.size, array.dtype.carrier))
    for piece in Box.whole(where.size).split(WINDOW // dtype.itemsize):
        convert = partial(cast, array.name, stored[piece.slices], array.dtype, target=dtype)
        request.sink.fill(piece.shift(where.offset), convert)
