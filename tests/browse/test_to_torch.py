"""LazyArray.to_torch."""

import sys

import numpy as np
import pytest
import torch

import zshard
from tests.handlers.torch.gpus import KINDS, gpu_of
from tests.support import assert_same, in_shards, noise
from zshard.engine.scratch import WINDOW
from zshard.spec import dtypes


def stored(path, value):
    zshard.save_sharded(path, {"w": value})
    return zshard.open(path)["w"]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", [name for name in dtypes.TORCH_NAMES if hasattr(torch, name)])
def test_every_dtype_keeps_its_bits(path, name):
    bits = noise((6, 16), "bool" if name == "bool" else "uint8")
    found = stored(path, torch.from_numpy(bits).view(getattr(torch, name))).to_torch()
    assert found.dtype == getattr(torch, name)
    assert_same(found.view(torch.uint8).numpy(), bits.view("uint8"))


@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_a_numpy_array_becomes_a_tensor_of_its_own(path, shape):
    w = stored(path, np.ones(shape, "bfloat16"))
    w.to_torch().zero_()
    assert_same(w.to_torch("cpu"), torch.ones(shape, dtype=torch.bfloat16))


def test_a_view_becomes_a_contiguous_tensor(path):
    data = np.arange(60, dtype="float32").reshape(6, 10)
    found = stored(path, in_shards(data, [2], [3])).T.narrow(0, 1, 5).astype("bfloat16").to_torch()
    assert_same(found, torch.from_numpy(data).T[1:6].bfloat16())
    assert found.is_contiguous()


@pytest.mark.parametrize("kind", KINDS)
def test_a_device_is_filled_through_pinned_windows(path, kind):
    data = noise((2100, 1024))
    w = stored(path, data)
    with gpu_of(kind) as gpu:
        found = w.to_torch("cuda:0")
        assert found.device == torch.device("cuda:0")
        assert_same(gpu.read(found), torch.from_numpy(data))
        if kind == "fake":
            assert len(gpu.transfers) > 1
            assert all(each.is_pinned and each.nbytes <= WINDOW for each in gpu.transfers)


@pytest.mark.parametrize("device", ["meta", "nowhere"])
def test_a_device_that_can_hold_nothing_is_refused(path, device):
    with pytest.raises(zshard.UnsupportedValueError, match=device):
        stored(path, np.ones(2)).to_torch(device)


def test_a_dtype_that_torch_lacks_is_refused(path):
    with pytest.raises(zshard.UnsupportedValueError, match="'w' is <U2, which torch lacks"):
        stored(path, np.array(["ab"])).to_torch()


def test_without_torch_the_error_names_the_extra(path, monkeypatch):
    w = stored(path, np.ones(2))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(zshard.UnsupportedValueError, match="to_torch needs torch.*'torch' extra"):
        w.to_torch()
