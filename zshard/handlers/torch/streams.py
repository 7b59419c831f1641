"""How copies to and from each kind of device are queued and waited for."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from types import ModuleType
from typing import Protocol

import torch

from zshard.engine.buffers import Unpin
from zshard.engine.pages import own_pages
from zshard.engine.pool import Pool
from zshard.engine.scheduler import ignore
from zshard.engine.scratch import WINDOW, NDArray

_PINNED_FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable
# Keeps registered pages from being freed while the driver may write to them.
_registered: dict[int, NDArray] = {}


class Event(Protocol):
    def synchronize(self) -> None: ...


class Stream(Protocol):
    """Where zshard queues its copies for one device. All but `callers` need `selected`."""

    def callers(self) -> object:
        """The stream on which this thread queues its own work."""

    def selected(self) -> AbstractContextManager[None]:
        """Make this the thread's current stream, and its device the current device."""

    def wait_stream(self, other: object) -> None:
        """Order later copies after the work that is now queued on another stream."""

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Queue a copy."""

    def record(self) -> Event:
        """An event that completes when the copies queued so far have."""

    def window(self) -> NDArray:
        """New host memory for one window, pinned if the device can use that."""

    def pin(self, memory: NDArray) -> Unpin | None:
        """As `Device.pin` in engine/buffers.py."""


def stream_for(device: torch.device) -> Stream:
    backend = getattr(torch, device.type, None)
    if device.type == "cpu" or backend is None or not hasattr(backend, "Stream"):
        return Blocking()
    return SideStream(device, backend)


class SideStream:
    """For CUDA, and the accelerators whose module in torch has the same interface."""

    def __init__(self, device: torch.device, backend: ModuleType) -> None:
        self._device, self._backend = device, backend
        self._stream = backend.Stream(device)

    def callers(self) -> object:
        return self._backend.current_stream(self._device)

    @contextmanager
    def selected(self) -> Iterator[None]:
        # A thread starts on device 0. Selecting only the stream would select that device again
        # on the way out, and so open a context on it in every rank.
        backend = self._backend
        with backend.device(self._device), backend.stream(self._stream), torch.inference_mode():
            yield

    def wait_stream(self, other: object) -> None:
        self._stream.wait_stream(other)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def record(self) -> Event:
        event: Event = self._stream.record_event()
        return event

    def window(self) -> NDArray:
        # torch's pinned allocator keeps blocks by size. With one size, they are all used again.
        return torch.empty(WINDOW, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def pin(self, memory: NDArray) -> Unpin | None:
        # torch's pinned allocator would round a snapshot up to a power of two, and never free it.
        if not hasattr(self._backend, "cudart"):
            return None
        address, register = memory.ctypes.data, self._backend.cudart().cudaHostRegister
        if code := self._call(register, address, memory.nbytes, _PINNED_FOR_EVERY_DEVICE):
            raise MemoryError(f"CUDA error {code}")
        _registered[address] = memory
        return partial(self._unpin, address)

    def _unpin(self, address: int) -> None:
        with self.selected():
            if not self._call(self._backend.cudart().cudaHostUnregister, address):
                del _registered[address]

    def _call(self, function: Callable[..., int], *args: int) -> int:
        if code := int(function(*args)):
            # Clear the error with a small kernel. CUDA keeps it, and torch would raise it at the
            # user's next one.
            with suppress(RuntimeError):
                torch.ones(1, device=self._device)
        return code


class Blocking:
    """For a device without streams, such as MPS, which crashes if two threads copy at once."""

    def __init__(self) -> None:
        self._turn = threading.Lock()

    def callers(self) -> object:
        return None

    def selected(self) -> AbstractContextManager[None]:
        return nullcontext()

    def wait_stream(self, other: object) -> None:
        """The device does all its work in order."""

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._copy_in_turn(target, source)
            return
        # The main thread never holds the lock, since a signal handler's save would wait for it.
        with Pool(1, ignore) as pool:
            pool.submit(self._copy_in_turn, target, source).result()

    def _copy_in_turn(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with self._turn, torch.inference_mode():
            target.copy_(source)

    def record(self) -> Event:
        return torch.cpu.Event()

    def window(self) -> NDArray:
        return own_pages(WINDOW)

    def pin(self, memory: NDArray) -> Unpin | None:
        return None
