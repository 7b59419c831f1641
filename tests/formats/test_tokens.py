"""Arrays of other formats are known to be equal when they are the same bytes of the same file."""

import os

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import zarr
from safetensors.torch import save_file

import zshard
from tests.ranks import run_ranks
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an")


def write_zarr(state, path):
    group = zarr.open_group(path, mode="a")
    for name, tensor in state.items():
        group.require_array(name, shape=tensor.shape, dtype="f4")[...] = tensor.numpy()


WRITERS = {
    "safetensors": save_file,
    "torch.save": torch.save,
    "NumPy in torch.save": lambda state, path: torch.save(
        {name: tensor.numpy() for name, tensor in state.items()}, path
    ),
    "DCP": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
    "Zarr": write_zarr,
}


def state_of(value):
    return {"a": torch.full((4,), value), "b": torch.full((4,), value + 1)}


def dask_names(path):
    return [array.to_dask().name for array in zshard.open(path).values()]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_token_follows_the_file_its_version_and_the_place(tmp_path, path, kind):
    for each, value in ((path, 1.0), (tmp_path / "other", 5.0)):
        WRITERS[kind](state_of(value), each)
    for file in tmp_path.rglob("*"):
        os.utime(file, (0, 0))
    first = dask_names(path)
    assert dask_names(path) == first
    WRITERS[kind](state_of(3.0), path)
    assert len({*first, *dask_names(path), *dask_names(tmp_path / "other")}) == 6


def test_views_of_one_storage_have_their_own_tokens(path):
    square = torch.rand(2, 2)
    torch.save({"all": square, "turned": square.T, "top": square[:1], "low": square[1:]}, path)
    assert len(set(dask_names(path))) == 4


def save_each(rank, folder):
    trees = {kind: zshard.open(folder / kind).tree for kind in WRITERS}
    zshard.save_sharded(folder / "copy", trees)


def test_ranks_that_save_one_opened_tree_store_one_copy(tmp_path):
    for kind, write in WRITERS.items():
        write(state_of(1.0), tmp_path / kind)
    run_ranks(2, save_each, tmp_path)  # in which a warning is an error
    copy = zshard.open(tmp_path / "copy")
    assert len(copy) == 2 * len(WRITERS)
    for kind in WRITERS:
        assert_same(copy[f"{kind}/b"][...], np.full(4, 2, "f4"))
