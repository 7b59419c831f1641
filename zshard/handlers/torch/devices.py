"""Moving tensors between a device and host memory, with no second copy on the host."""

from __future__ import annotations

import os
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from zshard.engine.buffers import OVERLAPPING, Copy, Fill, Unpin
from zshard.engine.scratch import WINDOW, NDArray
from zshard.engine.shared_memory import overlaps_itself
from zshard.geometry.box import Box
from zshard.handlers.torch.streams import Event, Stream, stream_for
from zshard.spec.dtypes import DType

SLOTS = 8
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _as_carrier(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a dtype that every backend can copy."""
    carrier = _CARRIERS[tensor.element_size()]
    if tensor.is_quantized:
        place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=carrier, device=tensor.device).set_(*place)
    return tensor.detach().view(carrier)


class _Slot(NamedTuple):
    memory: NDArray | None = None  # allocated on first use
    last_copy: Event | None = None


class TorchDevice:
    """One device's stream, and the ring of host buffers that loads go through."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._free: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for _ in range(SLOTS):
            self._free.put(_Slot())

    @contextmanager
    def slot(self) -> Iterator[NDArray]:
        """A host buffer. It is not handed out again until the copies queued with it are done."""
        memory, last_copy = self._free.get()
        try:
            with self.stream.selected():
                if last_copy is not None:
                    last_copy.synchronize()
                if memory is None:
                    memory = self.stream.window()
                try:
                    yield memory
                finally:
                    last_copy = self.stream.record()
        finally:
            self._free.put(_Slot(memory, last_copy))

    def pin(self, memory: NDArray) -> Unpin | None:
        with self.stream.selected():
            return self.stream.pin(memory)

    @contextmanager
    def copying(self, copies: Sequence[Copy[DeviceBuffer]]) -> Iterator[None]:
        try:
            with self.stream.selected():
                for caller in {source.caller for source, _, _ in copies}:
                    self.stream.wait_stream(caller)
                for source, box, out in copies:
                    source.queue_copy(box, out)
            yield
        finally:  # wait after a failure too, or a copy could land in freed memory
            self.synchronize()

    def synchronize(self) -> None:
        with self.stream.selected():
            self.stream.record().synchronize()


# The key has the process id, since a forked child may neither use nor free its parent's streams and
# events.
_devices: dict[tuple[int, torch.device], TorchDevice] = {}


def _device_of(tensor: torch.Tensor) -> TorchDevice:
    key = os.getpid(), tensor.device
    return _devices.get(key) or _devices.setdefault(key, TorchDevice(stream_for(tensor.device)))


def finish_copies() -> None:
    for (process, _), device in list(_devices.items()):
        if process == os.getpid():
            device.synchronize()


class DeviceBuffer:
    """A tensor that NumPy cannot view: one on a device, or a lazily conjugated or negated one.

    Its copies follow the work on the stream that was current when it was made.

    Only resolved values pass between host and device. torch resolves a lazy bit in the copy's
    target as soon as the copy is queued, which on the host is before the data has arrived.
    """

    def __init__(self, tensor: torch.Tensor, dtype: DType) -> None:
        self._is_lazy = tensor.is_conj() or tensor.is_neg()
        self._tensor = tensor.detach() if self._is_lazy else _as_carrier(tensor)
        self._dtype = dtype
        self.device = _device_of(tensor)
        self.caller = self.device.stream.callers()
        self._follows_caller = False

    def fill(self, box: Box, write: Fill) -> None:
        stream = self.device.stream
        with self.device.slot() as memory:
            write(data := np.ndarray(box.size, self._dtype.carrier, memory))
            if data.size:
                self._follow_caller()
                stream.copy(self._view(box), self._resolved(self._as_tensor(data)))

    def fetch(self, box: Box) -> NDArray:
        stream = self.device.stream
        with stream.selected():
            data = np.ndarray(box.size, self._dtype.carrier, stream.window())
            self._follow_caller()
            self.queue_copy(box, data)
            stream.record().synchronize()
        return data

    def queue_copy(self, box: Box, out: NDArray) -> None:
        """Queue a copy of a box of any size into contiguous host memory."""
        if not out.size:
            return
        source, target, stream = self._view(box), self._as_tensor(out), self.device.stream
        if source.is_contiguous() and not self._is_lazy:
            stream.copy(target, source)
            return
        # torch first makes such a tensor contiguous on the device, so it goes a window at a time.
        for window in Box.whole(box.size).split(WINDOW // out.itemsize):
            stream.copy(target[window.slices], self._resolved(source[window.slices]))

    def _follow_caller(self) -> None:
        if not self._follows_caller:
            self.device.stream.wait_stream(self.caller)
            self._follows_caller = True

    def _view(self, box: Box) -> torch.Tensor:
        return self._tensor if box.size == self._tensor.shape else self._tensor[box.slices]

    def _as_tensor(self, data: NDArray) -> torch.Tensor:
        return torch.frombuffer(data, dtype=self._tensor.dtype).view(data.shape)

    def _resolved(self, source: torch.Tensor) -> torch.Tensor:
        """`source`, or for a lazy tensor a copy of its values on the device."""
        if not self._is_lazy:
            return source
        resolved = torch.empty(source.shape, dtype=source.dtype, device=self._tensor.device)
        self.device.stream.copy(resolved, source)
        return resolved

    def obstacle(self) -> str | None:
        tensor, itemsize = self._tensor, self._dtype.itemsize
        if tensor.is_contiguous():
            return None
        strides = tuple(step * itemsize for step in tensor.stride())
        return OVERLAPPING if overlaps_itself(tuple(tensor.shape), strides, itemsize) else None
