"""The staging path, on a fake device whose queued copies land only when they are waited for."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import zshard
from tests.support import assert_same
from zshard.handlers.torch import devices, tensors


def stored_bits(tensor):
    """The same memory, without the lazy conjugation or negation."""
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(*place)


class LateRing(devices.Ring):
    """As in CUDA, a copy moves bits, and then its target is put right by an operation of its own.

    That operation is queued too if the target is on the device. On the host it runs at once.
    """

    def __init__(self, device):
        super().__init__(device)
        self._queued, self._host, self._lock = [], set(), threading.Lock()

    @contextmanager
    def slot(self):
        with super().slot() as memory:
            self._host.add(memory.data_ptr())
            yield memory

    def copy(self, target, source):
        def put_right():
            if target.is_conj() != source.is_conj():
                stored_bits(target).conj_physical_()
            if target.is_neg() != source.is_neg():
                stored_bits(target).neg_()

        with self._lock:
            self._queued.append(lambda: stored_bits(target).copy_(stored_bits(source)))
            if target.untyped_storage().data_ptr() in self._host:
                put_right()
            else:
                self._queued.append(put_right)

    def mark(self):
        return SimpleNamespace(synchronize=self._land)

    def _land(self):
        with self._lock, torch.inference_mode():
            while self._queued:
                self._queued.pop(0)()


@pytest.fixture(autouse=True)
def late_device(monkeypatch):
    monkeypatch.setattr(tensors, "needs_staging", lambda tensor: True)
    monkeypatch.setattr(devices, "Ring", LateRing)
    monkeypatch.setattr(devices, "_rings", {})


VIEWS = {
    "plain": lambda z: z,
    "conjugated": lambda z: z.conj(),
    "conjugated and transposed": lambda z: z.mH,
    "negated": lambda z: z.conj().imag,
    "a scalar": lambda z: z[0, 1].conj(),
}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_a_lazy_tensor_is_resolved_on_its_device(path, view, background):
    z = torch.randn(5, 3, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    source, target = VIEWS[view](z), VIEWS[view](torch.zeros_like(z))
    if background:
        zshard.save_sharded_async(path, {"w": source}).result()
    else:
        zshard.save_sharded(path, {"w": source})
    expected = source.resolve_conj().resolve_neg()
    assert_same(zshard.load_sharded(path, framework="numpy")["w"], expected.numpy())
    zshard.load_sharded(path, {"w": target})
    assert torch.equal(target, expected)
