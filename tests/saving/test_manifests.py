"""Every writer of a checkpoint makes the same manifest from the same state."""

import json

import pytest
import torch.distributed.checkpoint as dcp

import zshard
import zshard.dcp
from zshard.spec.limits import INLINE_VALUE_BYTES


def by_save(path, state):
    zshard.save_sharded(path, state)


def by_reshard(path, state):
    zshard.save_sharded(path.parent / "source", state)
    zshard.reshard(path.parent / "source", path)


def by_dcp(path, state):
    dcp.save(state, storage_writer=zshard.dcp.Writer(path))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("write", [by_save, by_reshard, by_dcp])
def test_a_value_leaves_the_manifest_just_past_the_limit(path, write):
    longest = "x" * (INLINE_VALUE_BYTES - len('""'))
    state = {"large": longest + "x", "small": longest}
    write(path, state)
    tree = json.loads((path / "zarr.json").read_text())["attributes"]["zshard"]["tree"]
    assert tree == {"dict": ["large", {"large": [0, 0]}, "small", longest]}
    assert zshard.load_sharded(path) == state
