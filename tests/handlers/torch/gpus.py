"""A real GPU and a fake one, with the same few methods, so that one test can run on both."""

import os
import threading
import time
import traceback
import weakref
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import zshard.handlers.torch.deferred_reads  # noqa: F401  (its tables need the real Tensor)
from zshard.handlers.torch import allocation, devices, streams
from zshard.saving.saver import saver
from zshard.saving.snapshot import Snapshot

DEVICE_FILES = devices.__file__, streams.__file__
_copy = torch.Tensor.copy_


class RealGpu:
    cuda = torch.cuda

    @property
    def devices(self):
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]

    def put(self, tensor, device="cuda:0"):
        return tensor.to(device)

    def queue(self, tensor, work):
        """Queue work on the caller's stream, behind something slow."""
        with torch.cuda.device(tensor.device):
            torch.cuda._sleep(10**7)
            work(tensor)

    def read(self, tensor):
        """What the caller's stream sees."""
        return tensor.detach().cpu()


class Transfer(NamedTuple):
    """A copy between the host and a device."""

    address: int  # on the host
    nbytes: int
    is_pinned: bool


def _fake_device(tensor):
    return getattr(tensor.untyped_storage(), "fake_device", None)


def _stored_bits(tensor):
    """The same memory, without the lazy conjugation or negation."""
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(*place)


class _Stream:
    def __init__(self, gpu, device):
        self.gpu, self.device, self.work, self.landed = gpu, device, deque(), 0

    def add(self, work):
        with self.gpu.lock:
            self.work.append(work)

    def landing(self):
        """A function that runs the work which is queued now, and no more."""
        with self.gpu.lock:
            return partial(self._land, self.landed + len(self.work))

    def _land(self, count):
        with self.gpu.lock, torch.inference_mode():
            while self.landed < count:
                self.landed += 1
                self.work.popleft()()

    def wait_stream(self, other):
        if self.gpu.honours_wait():
            self.add(other.landing())

    def record_event(self):
        def synchronize(land):
            self.gpu.open_context()
            self.gpu.log.append("wait")
            if self.gpu.honours_wait():
                land()

        self.gpu.require_own_process()
        return SimpleNamespace(synchronize=partial(synchronize, self.landing()))


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.streams, self.has_error = torch.device("cuda", 0), {}, False


class FakeGpu:
    """Stands in for torch's CUDA, XPU and MPS, with tensors that are really in host memory.

    Queued work runs as late as the stream rules allow: only when something waits for it.
    """

    devices = "cuda:0", "cuda:1", "xpu:0", "mps:0"

    def __init__(self, patch, ignored_wait=None):
        self.lock = threading.RLock()
        self.log = []  # each Transfer, and "wait" each time that the host waits
        self.waits = set()  # each as the lines of zshard that led to it
        self.contexts = set()  # the devices that have one
        self.registered = {}  # sizes by address
        self.registrations = 0
        self.can_register = True
        self.out_of_memory = False
        self.peak_bytes = 0  # that zshard holds on the devices
        self._ignored_wait, self._process = ignored_wait, os.getpid()
        self._thread, self._mps = _ThreadState(), threading.Lock()
        self._streams, self._defaults = [], {}
        self._allocated, self._pinned = weakref.WeakValueDictionary(), weakref.WeakSet()
        self._install(patch)

    def _install(self, patch):
        is_cpu, device = torch.Tensor.is_cpu.__get__, torch.Tensor.device.__get__
        on_tensors = {
            "is_cpu": property(lambda tensor: is_cpu(tensor) and not _fake_device(tensor)),
            "device": property(lambda tensor: _fake_device(tensor) or device(tensor)),
            "copy_": lambda *tensors, **options: self._copy(*tensors, **options),
        }
        for name, value in on_tensors.items():
            patch.setattr(torch.Tensor, name, value)
        xpu = SimpleNamespace(
            Stream=self._new_stream,
            current_stream=self._current_stream,
            stream=self._on_stream,
            device=self._on_device,
        )
        cudart = SimpleNamespace(
            cudaHostRegister=self._register, cudaHostUnregister=self._unregister
        )
        self.cuda = SimpleNamespace(**vars(xpu), cudart=lambda: cudart)
        # Only zshard sees these, since torch keeps tables of its own functions.
        faked = {"empty": self._empty, "ones": self._ones, "cuda": self.cuda, "xpu": xpu}
        for module in (allocation, devices, streams):
            patch.setattr(module, "torch", SimpleNamespace(**vars(torch) | faked))
        patch.setattr(devices, "_devices", {})
        patch.setattr(streams, "_registered", {})
        patch.setattr(saver, "_snapshot", Snapshot())

    def put(self, tensor, device="cuda:0"):
        tensor = tensor.clone()
        tensor.untyped_storage().fake_device = torch.device(device)
        return tensor

    def queue(self, tensor, work):
        self._current_stream(tensor.device).add(partial(work, tensor))

    def read(self, tensor):
        self._current_stream(tensor.device).landing()()
        return tensor.detach().clone()

    @property
    def transfers(self):
        return [entry for entry in self.log if entry != "wait"]

    @property
    def is_idle(self):
        return not any(stream.work for stream in self._streams)

    def honours_wait(self):
        stack = traceback.walk_stack(None)
        lines = ((frame.f_code.co_filename, line) for frame, line in stack)
        self.waits.add(wait := tuple(line for line in lines if line[0] in DEVICE_FILES))
        return wait != self._ignored_wait

    def require_own_process(self):
        assert os.getpid() == self._process, "a forked child has used its parent's device"

    def open_context(self):
        self.require_own_process()
        self.contexts.add(self._thread.device)

    def _new_stream(self, device):
        self._streams.append(stream := _Stream(self, torch.device(device)))
        return stream

    def _current_stream(self, device):
        default = self._defaults.setdefault(device, _Stream(self, device))
        return self._thread.streams.get(device, default)

    def _set_stream(self, stream):
        self._thread.device, self._thread.streams[stream.device] = stream.device, stream
        self.open_context()

    @contextmanager
    def _on_stream(self, stream):
        before = [self._current_stream(device) for device in (stream.device, self._thread.device)]
        self._set_stream(stream)
        try:
            yield
        finally:
            for each in before:
                self._set_stream(each)

    @contextmanager
    def _on_device(self, device):
        before, self._thread.device = self._thread.device, device
        self.open_context()
        try:
            yield
        finally:
            self._thread.device = before  # torch opens no context on the way back

    def _empty(self, *size, device=None, pin_memory=False, **options):
        if device is None or torch.device(device).type in ("cpu", "meta"):
            tensor = torch.empty(*size, device=device, **options)
            if pin_memory:
                self.open_context()
                self._pinned.add(tensor.fill_(0xAB).untyped_storage())
            return tensor
        tensor = torch.empty(*size, **options)
        tensor.untyped_storage().fake_device = torch.device(device)
        self._allocate(tensor.nbytes)
        self._allocated[id(tensor)] = tensor
        return tensor

    def _allocate(self, nbytes):
        if self.out_of_memory:
            raise torch.OutOfMemoryError
        held = sum(tensor.nbytes for tensor in list(self._allocated.values()))
        self.peak_bytes = max(self.peak_bytes, held + nbytes)

    def _ones(self, *size, device=None, **options):
        if device is not None:
            self._launch_kernel()
        return torch.ones(*size, **options)

    def _launch_kernel(self):
        had_error, self._thread.has_error = self._thread.has_error, False
        if had_error:
            raise RuntimeError("CUDA error: out of memory")

    def _register(self, address, nbytes, flags):
        self.open_context()
        self.registrations += 1
        assert (address % 4096, nbytes % 4096, flags) == (0, 0, 1)
        assert address not in self.registered
        if not self.can_register:
            self._thread.has_error = True
            return 2
        self.registered[address] = nbytes
        return 0

    def _unregister(self, address):
        self.open_context()
        assert self.is_idle
        del self.registered[address]
        return 0

    def _is_pinned(self, tensor):
        blocks = {each.data_ptr(): each.nbytes() for each in list(self._pinned)} | self.registered
        start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        return any(at <= start and stop <= at + size for at, size in blocks.items())

    def _copy(self, target, source, non_blocking=False):
        """As in CUDA, a copy moves bits, and then its target is put right by a further operation.

        That is queued too if the target is on the device. On the host it runs at once.
        """
        if (device := _fake_device(target) or _fake_device(source)) is None:
            return _copy(target, source)
        if device.type == "mps":
            return self._copy_alone(target, source, non_blocking)
        self.require_own_process()
        stream, is_upload = self._current_stream(device), _fake_device(target) is not None
        host, other = (source, target) if is_upload else (target, source)
        with self.lock:
            if not other.is_contiguous():
                self._allocate(other.nbytes)
                self._launch_kernel()
            if _fake_device(host) is None:
                assert host.is_contiguous(), "torch would copy this once more on the host"
                self.log.append(Transfer(host.data_ptr(), host.nbytes, self._is_pinned(host)))
            stream.add(partial(_copy, bits := _stored_bits(target), _stored_bits(source)))
            for differs, put_right in (
                (target.is_conj() != source.is_conj(), bits.conj_physical_),
                (target.is_neg() != source.is_neg(), bits.neg_),
            ):
                if differs:
                    stream.add(put_right) if is_upload else put_right()
        if not non_blocking:
            stream.record_event().synchronize()
        return target

    def _copy_alone(self, target, source, non_blocking):
        assert not non_blocking, "nothing could wait for this copy"
        assert self._mps.acquire(blocking=False), "two threads are copying at once"
        try:
            time.sleep(0.001)  # lets another thread in
            self._current_stream(torch.device("mps:0")).landing()()
            return _copy(target, source)
        finally:
            self._mps.release()


@contextmanager
def gpu_of(kind, **options):
    with pytest.MonkeyPatch.context() as patch:
        yield FakeGpu(patch, **options) if kind == "fake" else RealGpu()


KINDS = ["fake", pytest.param("real", marks=pytest.mark.gpu)]
