"""Copying a state to host memory, so that training may change it during a background save."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice

import numpy as np

from zshard.engine.buffers import Buffer, Copy, Device, HostBuffer, Unpin
from zshard.engine.pages import PAGE, keep_from_children, own_pages
from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.engine.scratch import WINDOW, NDArray
from zshard.errors import warn
from zshard.geometry.box import Box
from zshard.handlers.shards import BufferPiece, LocalShards
from zshard.saving.capture import shards_in
from zshard.spec.dtypes import DType
from zshard.storage.posix import cores_per_rank

_ALIGNMENT = 64

# Each piece's box and dtype, and the device that it is on.
_Layout = list[tuple[Box, DType | None, Device | None]]


class Snapshot:
    """Each `take` reuses the memory of the last, since pages are slow to touch and to pin.

    Pieces from devices lie first in that memory, and only they are pinned.
    """

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._process = os.getpid()
        self._memory: NDArray = np.empty(0, np.uint8)
        self._unpin: Unpin | None = None
        self._pinned_bytes = 0  # also set if pinning fails, so that it is not tried again
        self._layout: _Layout = []
        self._places: list[tuple[BufferPiece, NDArray]] = []

    def take(self, tree: object) -> None:
        """Copy every tensor of a captured tree to host memory, and point the tree at the copies."""
        if self._process != os.getpid():
            self._forget()  # a forked child must leave its parent's pinned pages alone
        tied: dict[Hashable, list[LocalShards]] = defaultdict(list)
        for shards in shards_in(tree):
            tied[shards.memory].append(shards)
        pieces = [(piece, each[0].dtype) for each in tied.values() for piece in each[0].pieces]
        layout = [(piece.box, dtype, piece.buffer.device) for piece, dtype in pieces]
        if layout != self._layout:
            self._lay_out(layout)
        copies: dict[Device | None, list[Copy[Buffer]]] = defaultdict(list)
        for ((box, buffer, start), _), (_, out) in zip(pieces, self._places, strict=True):
            copies[buffer.device].append((buffer, Box(start, box.size), out))
        _copy(copies)
        copied = (piece for piece, _ in self._places)
        for aliases in tied.values():
            own = list(islice(copied, len(aliases[0].pieces)))
            for shards in aliases:
                shards.pieces = own

    def _lay_out(self, layout: _Layout) -> None:
        self._layout, self._places = [], []
        sizes = [_round_up(box.volume * _known(dtype).itemsize) for box, dtype, _ in layout]
        from_devices = sum(size for size, (*_, device) in zip(sizes, layout, strict=True) if device)
        if len(self._memory) < sum(sizes):
            self._release_pin()
            self._forget()  # free the old memory first, so that both are never held
            self._memory = own_pages(_with_room(sum(sizes)))
        # Pages are pinned only if a fork will not share them. Otherwise the next write would copy a
        # page, and the driver would go on using the old one.
        if keep_from_children(self._memory) and self._pinned_bytes < from_devices:
            self._pin(_with_room(from_devices), {device for *_, device in layout if device})
        ends, places = {True: 0, False: from_devices}, []
        for (box, dtype, device), size in zip(layout, sizes, strict=True):
            dtype, is_first = _known(dtype), device is not None
            out = np.ndarray(box.size, dtype.carrier, self._memory, ends[is_first])
            places.append((BufferPiece(box, HostBuffer(out, dtype), (0,) * out.ndim), out))
            ends[is_first] += size
        self._layout, self._places = layout, places

    def _pin(self, size: int, devices: Iterable[Device]) -> None:
        self._release_pin()
        memory = self._memory[:size]
        try:
            for device in devices:
                if unpin := device.pin(memory):  # one device's pin serves the others too
                    self._unpin, self._pinned_bytes = unpin, len(memory)
                    return
        except MemoryError as error:
            self._pinned_bytes = len(memory)
            warn(
                f"could not pin {len(memory):,} bytes of host memory ({error}), so async saves "
                "will block for longer"
            )

    def _release_pin(self) -> None:
        unpin, self._unpin, self._pinned_bytes = self._unpin, None, 0
        if unpin is not None:
            unpin()


def _known(dtype: DType | None) -> DType:
    assert dtype is not None, "only a tensor with no pieces lacks a dtype"
    return dtype


def _round_up(size: int, unit: int = _ALIGNMENT) -> int:
    return size + -size % unit


def _with_room(size: int) -> int:
    """A size with room to spare, so that a slowly growing state is seldom pinned again."""
    return _round_up(size + size // 32, PAGE)


def _copy(copies: dict[Device | None, list[Copy[Buffer]]]) -> None:
    """The devices all copy at once, and the host copies its own tensors meanwhile."""
    with ExitStack() as stack:
        for device, own in copies.items():
            if device is not None:
                stack.enter_context(device.copying(own))
        batches = batched(_in_windows(copies[None]), lambda copy: copy[2].nbytes, 8 * WINDOW)
        jobs = [Work(partial(_copy_on_host, batch), 0) for batch in batches]
        run("snapshot", jobs, threads=min(cores_per_rank(), 8))


def _in_windows(copies: list[Copy[Buffer]]) -> Iterator[Copy[Buffer]]:
    for source, box, out in copies:
        if out.nbytes <= WINDOW:
            yield source, box, out
        else:
            for window in Box.whole(box.size).split(WINDOW // out.itemsize):
                yield source, window.shift(box.offset), out[window.slices]


def _copy_on_host(copies: list[Copy[Buffer]], advance: Advance) -> None:
    for source, box, out in copies:
        if out.dtype.kind == "u":
            np.positive(source.fetch(box), out)  # vector stores: a tenth faster than memcpy
        else:
            out[...] = source.fetch(box)
