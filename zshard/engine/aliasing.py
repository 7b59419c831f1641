"""Targets that share memory, such as a fused weight and a slice of it, must all come out right."""

from __future__ import annotations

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

_Target = tuple[Request, NDArray]


def require_intact(requests: Sequence[Request]) -> None:
    """After a read into host memory, check that no target was overwritten through another."""
    for neighbours in _neighbours(requests):
        pairs = itertools.combinations((view for _, view in neighbours), 2)
        if len(neighbours) > _PAIRS_WORTH_SOLVING or any(share_memory(*pair) for pair in pairs):
            for request, view in neighbours:
                _require_stored(request, view)


def _neighbours(requests: Sequence[Request]) -> Iterator[list[_Target]]:
    """Groups of targets whose ranges of addresses run into each other."""
    targets = [
        (request, request.sink.view(Box(request.start, request.box.size)))
        for request in requests
        if isinstance(request.sink, HostBuffer)
    ]
    group: list[_Target] = []
    end = 0
    for (start, stop), number in sorted((byte_bounds(t[1]), n) for n, t in enumerate(targets)):
        if start >= end:
            yield from [group] if len(group) > 1 else ()
            group = []
        group.append(targets[number])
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
