"""The path that CUDA tensors take. Without a GPU, the same code runs on CPU tensors."""

import pytest
import torch

import zshard
from tests.models import Model
from tests.support import assert_same, flip_bit
from zshard.handlers.torch import devices, tensors
from zshard.saving.fingerprint import fingerprint

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(tensors, "needs_staging", lambda tensor: True)
    monkeypatch.setattr(devices, "_rings", {})
    return request.param


def make_state(device):
    generator = torch.Generator().manual_seed(0)
    large = torch.randn(5000, 4096, generator=generator).to(device)  # more than the whole ring
    return {
        "large": large,
        "strided": large.T[::3],
        "bf16": large[:9].bfloat16(),
        "mask": large[0] > 0,
        "scalar": large[1, 1],
    }


@pytest.mark.parametrize(
    "save", [zshard.save_sharded, lambda *a: zshard.save_sharded_async(*a).result()]
)
def test_round_trip_through_a_bounded_ring(path, device, save):
    save(path, state := make_state(device))
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    assert_same(zshard.load_sharded(path, target), state)
    fresh = zshard.load_sharded(path, device=device, dtype="float64")
    assert {tensor.device.type for tensor in fresh.values()} == {device}
    assert_same(fresh["large"], state["large"].double())
    (ring,) = devices._rings.values()
    assert ring._free.qsize() == devices.SLOTS


def test_a_failed_load_returns_its_buffers(path, device):
    zshard.save_sharded(path, {"w": torch.ones(99)})
    flip_bit(path / "w/c.0", 5)
    for _ in range(devices.SLOTS + 1):
        with pytest.raises(zshard.CorruptCheckpointError):
            zshard.load_sharded(path, device=device)


def test_meta_tensors_are_materialised_on_the_device(path, device):
    zshard.save_sharded(path, Model())
    with torch.device("meta"):
        model = Model()
    zshard.load_sharded(path, model, device=device)
    assert model.head.weight.device.type == device
    assert_same(model.state_dict(), Model().state_dict())


def test_the_checksum_on_a_device_sees_every_byte_and_its_place(device):
    def checksum(tensor):
        return fingerprint(tensors.hold("w", tensor))

    data = torch.arange(9_000_001, device=device).to(torch.uint8)
    changed = [data.clone() for _ in range(4)]
    changed[0][0] ^= 1
    changed[1][-1] ^= 128
    changed[2][[7, 15]] ^= 128
    changed[3][:16] = data[:16].roll(8)
    assert len({checksum(tensor) for tensor in (data, *changed)}) == 5
    assert checksum(data[:12].view(3, 4).T) == checksum(data[:12].view(3, 4).T.contiguous())


@cuda
def test_copies_are_ordered_after_the_callers_stream(path):
    w = torch.zeros(1 << 24, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        zshard.save_sharded(path, {"w": w.fill_(1)})
        torch.cuda._sleep(10**9)
        zshard.load_sharded(path, {"w": w.fill_(2)})
    torch.cuda.synchronize()
    assert w.unique().tolist() == [1]


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_is_not_there(path, device):
    zshard.save_sharded(path, {"w": torch.ones(1)})
    with pytest.raises(zshard.UnsupportedValueError, match=device):
        zshard.load_sharded(path, device=device)
