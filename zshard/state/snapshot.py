"""Copying a state to host memory, so that training may change it during a background save."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from zshard.engine.buffers import HostBuffer, Source
from zshard.engine.graph import Advance, Job, batched, run
from zshard.engine.held import Held, Placed
from zshard.engine.scratch import WINDOW, NDArray, aligned_bytes
from zshard.geometry.box import Box
from zshard.state.capture import held_in
from zshard.storage.posix import cores_per_rank

_ALIGNMENT = 64


class Snapshots:
    """Each takes the place of the last, in the same memory, since fresh pages are slow."""

    def __init__(self) -> None:
        self._memory: NDArray | None = None

    def take(self, tree: Any) -> None:
        """Copy every tensor of a captured tree to host memory, and point the tree at the copies."""
        tensors = [held for held in held_in(tree) if held.pieces]
        originals = {held.memory: held for held in reversed(tensors)}
        sizes = (_padded(held, piece) for held in originals.values() for piece in held.pieces)
        needed, at = sum(sizes), 0
        if self._memory is None or len(self._memory) < needed:
            self._memory = None  # freed first, so that there are never two
            self._memory = aligned_bytes(needed)
        copies: list[tuple[Source, Box, NDArray]] = []
        for held in originals.values():
            assert held.dtype is not None
            pieces = []
            for piece in held.pieces:
                out = np.ndarray(piece.box.size, held.dtype.carrier, self._memory, at)
                at += _padded(held, piece)
                windows = Box.whole(out.shape).split(WINDOW // out.itemsize)
                copies += [
                    (piece.buffer, box.shift(piece.start), out[box.slices]) for box in windows
                ]
                pieces.append(Placed(piece.box, HostBuffer(out, held.dtype), (0,) * out.ndim))
            held.pieces = pieces
        for held in tensors:
            held.pieces = originals[held.memory].pieces
        batches = batched(copies, lambda copy: copy[2].nbytes, 8 * WINDOW)
        jobs = [Job(partial(_copy, batch), 0) for batch in batches]
        run("snapshot", jobs, threads=min(cores_per_rank(), 8))


def _padded(held: Held, piece: Placed) -> int:
    assert held.dtype is not None
    return -(-piece.box.volume * held.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _copy(copies: list[tuple[Source, Box, NDArray]], advance: Advance) -> None:
    for source, box, out in copies:
        if out.dtype.kind == "u":
            np.positive(source.fetch(box), out=out)  # vector stores: a tenth faster than memcpy
        else:
            out[...] = source.fetch(box)
