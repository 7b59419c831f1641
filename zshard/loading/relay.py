"""Reading a rank's share of each batch, passing batches around their cohorts, and unpacking them.

A batch goes round as in Bruck's all-gather. In step k each rank sends what it has to the rank 2**k
places on. So a rank of a cohort of n talks to about 2 log n others, and receives each byte once.

A rank that fails cannot just leave, since others would wait for it. It starts its next batch in
each cohort with a flag, which reaches all of that cohort by the last step. They stop there
together, with no message in flight, and the process group is fit for further use.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from zshard.engine import planner
from zshard.engine.buffers import HostBuffer
from zshard.engine.casting import cast
from zshard.engine.pages import own_pages
from zshard.engine.planner import Request
from zshard.engine.pool import Pool
from zshard.engine.scheduler import Advance, ignore
from zshard.engine.scratch import WINDOW, NDArray
from zshard.errors import RankTimeoutError, StorageError
from zshard.geometry.box import Box
from zshard.loading import schedule
from zshard.loading.schedule import Batch, Parcel
from zshard.spec.chunk import crc32c

if TYPE_CHECKING:
    from zshard.handlers.torch.links import Link

_HEADER = struct.Struct("<II")  # flags, and a checksum of the message and its place


class _Flags(enum.IntFlag):
    NONE = 0
    STOP = 1  # a rank had failed before this batch
    # A message was lost or damaged, so the flags may not reach every rank. The ranks cannot agree
    # where to stop, so all go on to the last batch, but read and unpack nothing.
    BROKEN = 2


class Relay:
    """The constructor allocates all the buffers. `check` raises if the load should stop."""

    def __init__(
        self, batches: Sequence[Batch], link: Link, advance: Advance, check: Callable[[], None]
    ) -> None:
        self._batches, self._link, self._advance, self._check = batches, link, advance, check
        size = max((batch.size_within(len(batch.ranks)) for batch in batches), default=1)
        self._buffer = link.allocate(size, _HEADER.size)
        self._read_buffers = [own_pages(max(size, schedule.BATCH_BYTES)) for _ in range(2)]
        self._flags = _Flags.NONE
        self._error: BaseException | None = None

    def run(self) -> bool:
        """Raises this rank's own failure. Returns False if it only knows that another has one."""
        self._link.connect()
        stopped: set[int] = set()
        with Pool(1, ignore) as pool:
            own_parts = self._read_ahead(pool)
            for batch in self._batches:
                if batch.cohort in stopped:
                    continue
                with self._noting_failure():
                    if not self._flags:
                        self._check()
                        own = next(own_parts)
                        self._buffer[: len(own)] = own
                flags = self._pass_around(batch)
                self._flags |= flags
                if flags == _Flags.STOP:
                    stopped.add(batch.cohort)
                with self._noting_failure():
                    if not self._flags:
                        self._unpack(batch)
        if self._error is not None:
            raise self._error
        return not self._flags

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._error = self._error or error
            self._flags |= _Flags.BROKEN if isinstance(error, RankTimeoutError) else _Flags.STOP

    def _read_ahead(self, pool: Pool) -> Iterator[NDArray]:
        """This rank's bytes for each batch. One buffer is read while the other is passed on."""
        earlier: Future[list[NDArray]] | None = None
        for number, batches in enumerate(self._bufferfuls()):
            later = pool.submit(self._read, batches, self._read_buffers[number % 2])
            yield from earlier.result() if earlier else ()
            earlier = later
        yield from earlier.result() if earlier else ()

    def _bufferfuls(self) -> list[list[Batch]]:
        groups: list[list[Batch]] = []
        room = -1
        for batch in self._batches:
            if (size := batch.size_within(1)) > room:
                groups.append([])
                room = len(self._read_buffers[0])
            groups[-1].append(batch)
            room -= size
        return groups

    def _read(self, batches: list[Batch], buffer: NDArray) -> list[NDArray]:
        requests, parts = [], []
        for batch in batches:
            own = [parcel for parcel in batch.parcels if parcel.distance == 0]
            for (array, box, *_), data in _laid_out(own, buffer):
                sink = HostBuffer(data, array.dtype)
                requests.append(Request(array, box, sink, (0,) * data.ndim, array.dtype))
            part, buffer = np.split(buffer, [batch.size_within(1)])
            parts.append(part)
        planner.read(requests, lambda _: self._check())
        return parts

    def _pass_around(self, batch: Batch) -> _Flags:
        """Fill the buffer with the other ranks' parcels. Returns all the flags that came."""
        flags, count, distance = self._flags, len(batch.ranks), 1
        while distance < count:
            outgoing = self._buffer[: batch.size_within(min(distance, count - distance))]
            incoming = self._buffer[batch.size_within(distance) : batch.size_within(2 * distance)]
            try:
                flags |= self._swap(batch, distance, flags, outgoing, incoming)
            except Exception as error:
                self._error = self._error or error
                flags |= _Flags.BROKEN
            distance *= 2
        return flags

    def _swap(
        self, batch: Batch, distance: int, flags: int, outgoing: NDArray, incoming: NDArray
    ) -> _Flags:
        def header(flags: int, data: NDArray) -> bytes:
            place = crc32c(struct.pack("<4q", batch.cohort, batch.number, distance, flags))
            return _HEADER.pack(flags, crc32c(data.data, place))

        target, source = (
            batch.ranks[(batch.place + by) % len(batch.ranks)] for by in (distance, -distance)
        )
        ours = np.frombuffer(bytearray(header(flags, outgoing)), np.uint8)
        theirs = np.zeros_like(ours)
        self._link.swap(target, (ours, outgoing), source, (theirs, incoming))
        flags, _ = _HEADER.unpack(theirs.data)
        if theirs.tobytes() != header(flags, incoming):
            raise StorageError(
                f"what came from rank {self._link.members[source]} is not what it sent, so the "
                "process group does not carry data intact; load with collective=False"
            )
        return _Flags(flags)

    def _unpack(self, batch: Batch) -> None:
        for parcel, data in _laid_out(batch.parcels, self._buffer):
            for request in parcel.requests:
                _fill(schedule.narrowed(request, parcel.box), data)
                self._advance(data.nbytes)


def _laid_out(parcels: list[Parcel], buffer: NDArray) -> Iterator[tuple[Parcel, NDArray]]:
    at = 0
    for parcel in parcels:
        yield parcel, np.ndarray(parcel.box.size, parcel.array.dtype.carrier, buffer, at)
        at += parcel.size


def _fill(request: Request, data: NDArray) -> None:
    array, _, sink, start, dtype = request
    for box in Box.whole(data.shape).split(WINDOW // dtype.itemsize):
        if dtype == array.dtype:
            write = partial(np.copyto, src=data[box.slices])
        else:
            write = partial(cast, array.name, array.dtype, dtype, data[box.slices])
        sink.fill(box.shift(start), write)
