"""The files of DCP's Hugging Face writer load only when they hold whole tensors."""

import json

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
    state = {"w": distribute_tensor(WHOLE, init_device_mesh("cpu", (2,)), [Shard(0)])}
    for name, options in {
        "shards": {"save_distributed": True},
        "joined": {"save_distributed": True, "enable_consolidation": True},
    }.items():
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(f"{folder}/{name}", **options))


def assert_refused(path):
    with pytest.raises(zshard.UnsupportedValueError, match="one rank's") as caught:
        zshard.open(path)
    assert "path of one file" not in str(caught.value)


def test_no_ranks_file_passes_for_the_whole(tmp_path):
    run_ranks(2, write_shards, tmp_path)
    assert_same(zshard.load_sharded(tmp_path / "joined"), {"w": WHOLE})
    first, second = sorted((folder := tmp_path / "shards").glob("*.safetensors"))
    for each in (folder, first, second):
        assert_refused(each)
    second = second.rename(tmp_path / "b.safetensors")
    for each in (folder, second):
        assert_refused(each)
    first.rename(tmp_path / "a.safetensors")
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
