"""Moving tensors to and from a device, through a ring of pinned buffers and a side stream.

On the CPU, torch's streams and events do nothing, so the same code runs there.
"""

from __future__ import annotations

import queue
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch

from zshard.engine.buffers import OVERLAPPING, Fill
from zshard.engine.pool import is_own_thread
from zshard.engine.scratch import WINDOW, NDArray, scratch_array
from zshard.engine.shared_memory import overlaps_itself
from zshard.geometry.box import Box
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


class Stream(Protocol):
    def wait_stream(self, stream: Stream) -> None: ...


class Event(Protocol):
    def record(self, stream: Stream) -> None: ...

    def synchronize(self) -> None: ...


class _Slot(NamedTuple):
    memory: torch.Tensor | None = None  # allocated on first use
    last_copy: Event | None = None


class Ring:
    """The host buffers and the side stream of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        backend = torch.get_device_module(device)
        self._backend = backend if hasattr(backend, "Stream") else torch.cpu
        self._is_async = device.type != "cpu" and self._backend is backend
        self.stream: Stream = backend.Stream(device) if self._is_async else self._backend.Stream()
        self._free: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for _ in range(SLOTS):
            self._free.put(_Slot())

    def follow_caller(self) -> None:
        """Order our copies after the work that the calling thread has queued."""
        self.stream.wait_stream(self._backend.current_stream(self._device))

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        # A new thread starts on device 0, where every rank would otherwise open a context.
        if self._is_async and is_own_thread():
            self._backend.set_device(self._device)
        with self._backend.stream(self.stream), torch.inference_mode():
            yield

    @contextmanager
    def slot(self) -> Iterator[torch.Tensor]:
        """A host buffer. It is not handed out again until the copies queued with it are done."""
        memory, last_copy = self._free.get()
        try:
            with self.on_side_stream():
                if last_copy is not None:
                    last_copy.synchronize()
                if memory is None:
                    memory = torch.empty(
                        WINDOW, dtype=torch.uint8, device="cpu", pin_memory=self._is_async
                    )
                try:
                    yield memory
                finally:
                    last_copy = self.mark()
        finally:
            self._free.put(_Slot(memory, last_copy))

    def mark(self) -> Event:
        """An event that completes when the copies queued so far have."""
        event: Event = self._backend.Event()
        event.record(self.stream)
        return event

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=self._is_async)


_rings: dict[torch.device, Ring] = {}


def _ring(device: torch.device) -> Ring:
    return _rings.get(device) or _rings.setdefault(device, Ring(device))


def finish_copies() -> None:
    for ring in list(_rings.values()):
        ring.mark().synchronize()


class DeviceBuffer:
    """A tensor that NumPy cannot view: one on a device, or a lazily conjugated or negated one.

    Only resolved values pass between host and device. torch resolves a lazy bit in the copy's
    target as soon as the copy is queued, which on the host is before the data has arrived.
    """

    def __init__(self, tensor: torch.Tensor, dtype: DType) -> None:
        self._is_lazy = tensor.is_conj() or tensor.is_neg()
        self._tensor = tensor.detach() if self._is_lazy else _as_carrier(tensor)
        self._dtype = dtype
        self._ring = _ring(tensor.device)
        self._ring.follow_caller()

    def _views(self, memory: torch.Tensor, box: Box) -> tuple[torch.Tensor, NDArray]:
        used = memory[: box.volume * self._dtype.itemsize]
        as_numpy = used.numpy().view(self._dtype.carrier).reshape(box.size)
        return used.view(self._tensor.dtype).view(box.size), as_numpy

    def _resolved(self, source: torch.Tensor) -> torch.Tensor:
        """`source`, or for a lazy tensor a copy of its values on the device."""
        if not self._is_lazy:
            return source
        resolved = torch.empty(source.shape, dtype=source.dtype, device=self._tensor.device)
        self._ring.copy(resolved, source)
        return resolved

    def fill(self, box: Box, write: Fill) -> None:
        with self._ring.slot() as memory:
            host, data = self._views(memory, box)
            write(data)
            self._ring.copy(self._tensor[box.slices], self._resolved(host))

    def fetch(self, box: Box) -> NDArray:
        out = scratch_array("device", box.size, self._dtype.carrier)
        with self._ring.slot() as memory:
            host, data = self._views(memory, box)
            self._ring.copy(host, self._resolved(self._tensor[box.slices]))
            self._ring.mark().synchronize()
            out[...] = data
        return out

    def fingerprint(self, box: Box) -> str:
        """A position-dependent 64-bit hash, computed on the device so that no data leaves it."""
        with self._ring.on_side_stream():
            total = torch.zeros((), dtype=torch.int64, device=self._tensor.device)
            for piece in box.split(WINDOW // self._dtype.itemsize):
                data = self._tensor[piece.slices].resolve_conj().resolve_neg().reshape(-1)
                words = torch.zeros(-(-data.nbytes // 8), dtype=torch.int64, device=data.device)
                words.view(data.dtype)[: len(data)] = data
                mixed = _mix(_mix(torch.arange(len(words), device=data.device)) ^ words)
                total = _mix(total) + mixed.sum()
            return f"device:{int(total):x}"

    def obstacle(self) -> str | None:
        tensor, itemsize = self._tensor, self._dtype.itemsize
        if tensor.is_contiguous():
            return None
        strides = tuple(step * itemsize for step in tensor.stride())
        return OVERLAPPING if overlaps_itself(tuple(tensor.shape), strides, itemsize) else None


def _mix(words: torch.Tensor) -> torch.Tensor:
    """A bijection on 64-bit words in which every input bit affects every output bit."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        words = (words ^ ((words >> 32) & 0xFFFFFFFF)) * multiplier
    return words ^ ((words >> 32) & 0xFFFFFFFF)
