"""Bytes from one rank's host memory to another's, through a process group's backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from zshard.engine.pages import own_pages
from zshard.engine.scratch import NDArray
from zshard.errors import RankTimeoutError

_TAG = 0x7A5D0000  # keeps our messages apart from those that the program has in flight


@contextmanager
def _reaching(whom: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankTimeoutError(f"lost the connection to {whom}: {error}") from error


class Link:
    """For a backend that takes host memory, such as gloo. Ranks are those within the group."""

    def __init__(self, group: dist.ProcessGroup, seconds: float) -> None:
        self.members = dist.get_process_group_ranks(group)
        self._group, self._timeout = group, timedelta(seconds=seconds)

    def allocate(self, size: int, spare: int) -> NDArray:
        """The buffer to swap from and into. A swap may move up to `spare` bytes beyond its size."""
        return own_pages(size)

    def connect(self) -> None:
        """Every rank of the group calls this before any swaps."""

    def swap(
        self, target: int, outgoing: Sequence[NDArray], source: int, incoming: Sequence[NDArray]
    ) -> None:
        """Send to one rank while receiving from another. If one fails, the other goes on."""
        lost: list[RankTimeoutError] = []

        def attempt(rank: int, step: Callable[[], dist.Work | bool | None]) -> object:
            try:
                with _reaching(f"rank {rank}"):
                    return step()
            except RankTimeoutError as error:
                lost.append(error)
                return None

        started = []
        for start, rank, arrays in ((dist.irecv, source, incoming), (dist.isend, target, outgoing)):
            for tag, array in enumerate(arrays, _TAG):
                if len(array):
                    peer, tensor = self.members[rank], torch.from_numpy(array)
                    work = attempt(peer, partial(start, tensor, peer, self._group, tag))
                    started.append((peer, work))
        for peer, work in started:
            if isinstance(work, dist.Work):
                attempt(peer, partial(work.wait, self._timeout))
        if lost:
            raise lost[0]


class DeviceLink(Link):
    """For a backend that takes only device memory, such as NCCL.

    All copies are blocking ones on the thread's current stream, which waits for the transfers. So
    when a swap returns, no buffer is in use.
    """

    def __init__(self, group: dist.ProcessGroup, seconds: float, device: torch.device) -> None:
        super().__init__(group, seconds)
        self._device = device

    def allocate(self, size: int, spare: int) -> NDArray:
        is_host = self._device.type == "cpu"
        if not is_host:  # a new thread starts on device 0, which may be another rank's
            torch.get_device_module(self._device).set_device(self._device)
        self._outgoing, self._incoming = (
            torch.zeros(size + spare, dtype=torch.uint8, device=self._device) for _ in range(2)
        )
        host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=not is_host)
        return host.numpy()

    def connect(self) -> None:
        # NCCL makes a group's communicator at its first operation, in which all must take part.
        with _reaching("another rank"):
            dist.all_reduce(first := self._incoming[:1], group=self._group)
            first.item()

    def swap(
        self, target: int, outgoing: Sequence[NDArray], source: int, incoming: Sequence[NDArray]
    ) -> None:
        target, source = self.members[target], self.members[source]
        sent = self._outgoing[: sum(map(len, outgoing))]
        received = self._incoming[: sum(map(len, incoming))]
        with _reaching(" or ".join(f"rank {rank}" for rank in sorted({target, source}))):
            for part, array in zip(sent.split([*map(len, outgoing)]), outgoing, strict=True):
                part.copy_(torch.from_numpy(array))
            # In one batch, since NCCL would finish the send before it began to receive.
            both = [
                dist.P2POp(dist.isend, sent, target, self._group, _TAG),
                dist.P2POp(dist.irecv, received, source, self._group, _TAG),
            ]
            for work in dist.batch_isend_irecv(both):
                work.wait()
            for part, array in zip(received.split([*map(len, incoming)]), incoming, strict=True):
                torch.from_numpy(array).copy_(part)


def link_for(group: object, seconds: float) -> Link:
    """A group's link. Call it on the program's own thread, whose current device is the rank's."""
    group = group or dist.group.WORLD
    assert isinstance(group, dist.ProcessGroup)
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in devices:
        return Link(group, seconds)
    current = torch.device(devices[0], torch.get_device_module(devices[0]).current_device())
    return DeviceLink(group, seconds, group.bound_device_id or current)
