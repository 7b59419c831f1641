"""Tensors that cannot give their values, or cannot hold them."""

import itertools

import dask.array as da
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import zshard
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard.engine.shared_memory import overlaps_itself
from zshard.handlers.torch import tensors


@pytest.fixture(params=["in place", "staged"])
def staging(request, monkeypatch):
    if request.param == "staged":
        monkeypatch.setattr(tensors, "needs_staging", lambda tensor: True)


VIEWS = {
    "whole": lambda base: base,
    "offset": lambda base: base[5:],
    "strided": lambda base: base.view(3, 4).T[1:, ::2],
    "scalar": lambda base: base[11],
    "negated": lambda base: torch.view_as_complex(base.view(6, 2)).conj().imag,
}


def assert_refused(path, target):
    for save in (zshard.save_sharded, zshard.save_sharded_async):
        with pytest.raises(zshard.UnsupportedValueError, match="'w.*storage has been freed"):
            save(f"{path}-new", {"w": target})
    with pytest.raises(zshard.UnsupportedValueError, match="'w.*storage has been freed"):
        zshard.load_sharded(path, {"w": target})


@pytest.mark.usefixtures("staging")
@pytest.mark.parametrize("left", [0, 47])
@pytest.mark.parametrize("view", VIEWS)
def test_a_tensor_without_its_storage_is_refused(path, view, left):
    tensor = VIEWS[view](torch.arange(12.0))  # each reaches the last of the 48 bytes
    zshard.save_sharded(path, {"w": tensor, "step": 1})
    tensor.untyped_storage().resize_(left)
    assert_refused(path, tensor)
    assert zshard.load_sharded(path, {"w": tensor, "step": 0}, select="step")["step"] == 1


def test_a_freed_parameter_or_shard_is_refused(path):
    layer = torch.nn.Linear(2, 2)
    zshard.save_sharded(path / "layer", {"w": layer})
    zshard.save_sharded(path / "shard", {"w": layer.weight})
    layer.weight.untyped_storage().resize_(0)
    assert_refused(path / "layer", layer)
    assert_refused(path / "shard", zshard.Sharded((2, 2), {(0, 0): layer.weight}))


def free_a_local_tensor(rank, path):
    local = torch.arange(8.0)[4:]
    tensor = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)])
    zshard.save_sharded(path, {"w": tensor})
    local.untyped_storage().resize_(16)
    with pytest.raises(zshard.UnsupportedValueError, match="'w' needs 32 bytes"):
        zshard.save_sharded(f"{path}-new", {"w": tensor})
    with pytest.raises(zshard.UnsupportedValueError, match="'w' needs 32 bytes"):
        zshard.load_sharded(path, {"w": tensor})


def test_a_dtensor_whose_storage_is_too_small_is_refused(path):
    run_ranks(2, free_a_local_tensor, path)


OVERLAPPING = {
    "unfold": lambda: torch.arange(6.0).unfold(0, 3, 1),
    "as_strided": lambda: torch.arange(20.0).as_strided((4, 3), (2, 3)),
    "windows": lambda: sliding_window_view(np.arange(6.0), 3, writeable=True),
    "backwards": lambda: sliding_window_view(np.arange(6.0), 3, writeable=True)[::-1],
    "half an element": lambda: as_strided(np.zeros(6), (4,), (4,)),
    "conjugated": lambda: torch.arange(6.0).cfloat().conj().unfold(0, 3, 1),
}


@pytest.mark.usefixtures("staging")
@pytest.mark.parametrize("kind", OVERLAPPING)
def test_a_target_that_overlaps_itself_is_refused(path, kind):
    zshard.save_sharded(path, {"w": (view := OVERLAPPING[kind]())})
    assert_same(zshard.load_sharded(path)["w"], view)
    for target in (view, zshard.Sharded(view.shape, {(0,) * view.ndim: view})):
        with pytest.raises(zshard.MismatchError, match="'w' is expanded or overlaps itself"):
            zshard.load_sharded(path, {"w": target})


@pytest.mark.usefixtures("staging")
def test_a_target_whose_dims_only_interleave_is_filled(path):
    zshard.save_sharded(path, {"w": (w := torch.arange(9.0).view(3, 3))})
    target = torch.zeros(11).as_strided((3, 3), (2, 3))
    assert_same(zshard.load_sharded(path, {"w": target})["w"], w)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-24, 24)), max_size=4), st.integers(1, 4))
def test_overlap_is_found_exactly(dims, itemsize):
    shape, strides = tuple(n for n, _ in dims), tuple(step for _, step in dims)
    starts = [sum(map(int.__mul__, at, strides)) for at in itertools.product(*map(range, shape))]
    used = {start + byte for start in starts for byte in range(itemsize)}
    assert overlaps_itself(shape, strides, itemsize) == (len(used) < len(starts) * itemsize)


def mask_threes(block):
    return np.ma.masked_equal(block, 3) if 3 in block else block


MASKED = {
    "declared": lambda: da.ma.masked_equal(da.arange(6, chunks=2), 3),
    "one block": lambda: da.arange(6, chunks=2).map_blocks(mask_threes, meta=np.arange(0)),
    "beside an empty block": lambda: da.from_array(np.arange(6), chunks=((2, 0, 4),)).map_blocks(
        mask_threes, meta=np.arange(0)
    ),
}


@pytest.mark.parametrize("kind", MASKED)
def test_a_masked_dask_array_is_refused(tmp_path, path, kind):
    with pytest.raises(zshard.UnsupportedValueError, match="'data/w'.*mask would be lost"):
        zshard.save_sharded(path, {"data": {"w": MASKED[kind]()}})
    assert not list(tmp_path.iterdir())
