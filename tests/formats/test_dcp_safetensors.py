"""The files of DCP's Hugging Face writer load only as whole tensors."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import zshard
from tests.ranks import run_ranks
from tests.support import assert_same

WHOLE = torch.arange(12.0).reshape(4, 3)


def write_shards(rank, folder):
    mesh = init_device_mesh("cpu", (3,))
    state = {name: distribute_tensor(WHOLE, mesh, [Shard(dim)]) for dim, name in enumerate("wv")}
    for name, options in {
        "shards": {"fqn_to_index_mapping": {"w": 1, "v": 2, "b": 2}},
        "joined": {"enable_consolidation": True},
    }.items():
        writer = dcp.HuggingFaceStorageWriter(f"{folder}/{name}", save_distributed=True, **options)
        dcp.save({**state, "b": torch.ones(2)}, storage_writer=writer)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    run_ranks(3, write_shards, folder := tmp_path_factory.mktemp("shards"))
    return folder


def assert_refused(path):
    with pytest.raises(zshard.UnsupportedValueError, match="one rank's") as caught:
        zshard.open(path)
    assert "path of one file" not in str(caught.value)


@pytest.mark.parametrize("name", ["shards", "joined", "joined/sharded"])
def test_the_ranks_files_are_read_whole(written, name):
    with pytest.warns(match="files of 3 ranks") if name == "shards" else nullcontext():
        opened = zshard.open(written / name)
    found = dict(sorted(zshard.load_sharded(opened).items()))
    assert_same(found, {"b": torch.ones(2), "v": WHOLE, "w": WHOLE})
    sharding = zshard.Sharding({"x": 2}, {"*": ["x"]})
    assert_same(zshard.load_sharded(opened, sharding=sharding, rank=1)["v"], WHOLE[2:])


@pytest.mark.parametrize(
    "lost",
    [
        *(f"shard-0000{rank}-model-0000{file}-*" for rank in (1, 2, 3) for file in (1, 2)),
        *("shard-00001-*", "shard-00002-*", "shard-0000[23]-*", "*-model-00002-*"),
        "*-model-00001-*",
    ],
)
def test_lost_files_do_not_make_a_tensor_smaller(written, path, lost):
    for file in shutil.copytree(written / "shards", path).glob(lost):
        file.unlink()
    with pytest.raises(zshard.ZshardError, match="lacks 'shard-|hole|only one rank's"):
        zshard.open(path)


def test_the_loss_of_the_last_rank_is_refused_if_an_index_shows_it_or_else_warned_of(written, path):
    for file in shutil.copytree(written, path).rglob("shard-00003-*"):
        file.unlink()
    with pytest.raises(zshard.CorruptCheckpointError, match="last ranks' files are lost"):
        zshard.open(path / "joined/sharded")
    with pytest.warns(zshard.ZshardWarning, match="files of 2 ranks.* cut short"):
        zshard.load_sharded(path / "shards")


def test_no_ranks_file_passes_for_the_whole(written, tmp_path):
    first, second, _ = sorted((written / "joined/sharded").glob("*.safetensors"))
    for each in (first, second, shutil.copy(second, tmp_path / "b.safetensors"), tmp_path):
        assert_refused(each)
    shutil.copy(first, tmp_path / "a.safetensors")
    assert_refused(tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_whole_tensors_load_unless_the_index_counts_more(path):
    state = {"w": WHOLE, "b": torch.ones(2, dtype=torch.bfloat16)}
    writer = dcp.HuggingFaceStorageWriter(str(path), fqn_to_index_mapping={"w": 1, "b": 2})
    dcp.save(state, storage_writer=writer, no_dist=True)
    file = path / "model-00001-of-00002.safetensors"
    assert_same(dict(sorted(zshard.load_sharded(path).items())), dict(sorted(state.items())))
    assert_same(zshard.load_sharded(file), {"w": WHOLE})

    # What is left when several ranks write this file, and the first of them is the last to finish.
    places = json.dumps({"w": {"saved_offsets": [0, 0]}})
    save_file({"w": WHOLE[:2]}, file, {"DCP_SHARDING_INFO": places})
    for each in (path, file):
        assert_refused(each)


@pytest.mark.parametrize("places", ["{", "[1]", '{"w": {}}'])
def test_malformed_offsets_are_damage(path, places):
    save_file({"w": WHOLE}, path, {"DCP_SHARDING_INFO": places})
    with pytest.raises(zshard.CorruptCheckpointError):
        zshard.open(path)
