"""Targets that share memory, such as a fused weight and a slice of it, must all come out right."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from zshard.engine.buffers import HostBuffer
from zshard.engine.planner import ArraySource, Request
from zshard.engine.scratch import WINDOW, NDArray
from zshard.engine.shared_memory import share_memory
from zshard.errors import MismatchError
from zshard.geometry.box import Box

_PAIRS_WORTH_SOLVING = 16  # among more neighbours than this, checking the data is simpler


def require_intact(requests: Sequence[Request]) -> None:
    """After a read into host memory, check that no target was overwritten through another."""
    in_host_memory = [request for request in requests if isinstance(request.sink, HostBuffer)]
    for neighbours in _neighbours(in_host_memory):
        views = list(map(_view, neighbours))
        pairs = itertools.combinations(views, 2)
        if len(views) > _PAIRS_WORTH_SOLVING or any(share_memory(*pair) for pair in pairs):
            for request, view in zip(neighbours, views, strict=True):
                _require_stored(request, view)


def _view(request: Request) -> NDArray:
    assert isinstance(request.sink, HostBuffer)
    return request.sink.view(Box(request.start, request.box.size))


def _bounds(view: NDArray) -> tuple[int, int]:
    if not (view.flags.c_contiguous and view.size and view.dtype.isnative):
        return byte_bounds(view)
    start = ctypes.addressof(ctypes.c_char.from_buffer(view.data))  # twice as fast as NumPy's way
    return start, start + view.nbytes


def _neighbours(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Groups of targets whose ranges of addresses run into each other."""
    bounds = [_bounds(_view(request)) for request in requests]
    group: list[Request] = []
    end = 0
    for number in sorted(range(len(bounds)), key=bounds.__getitem__):
        start, stop = bounds[number]
        if start >= end:
            if len(group) > 1:
                yield group
            group = []
        group.append(requests[number])
        end = max(end, stop)
    yield group


def _require_stored(request: Request, view: NDArray) -> None:
    source, found = ArraySource(request.array, request.dtype), HostBuffer(view, request.dtype)
    for box in Box.whole(view.shape).split(WINDOW // view.itemsize):
        if not np.array_equal(found.fetch(box), source.fetch(box.shift(request.box.offset))):
            raise MismatchError(
                f"the target of {request.array.name!r} shares memory with another, and they are "
                "stored with different values; give each its own, or choose one with select="
            )
