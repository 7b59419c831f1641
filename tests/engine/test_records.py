"""Reads are plain data, which the executor runs without the array that they came from."""

import pickle

import numpy as np
import pytest

import zshard
from tests.support import assert_same, in_shards, noise
from zshard.engine.buffers import HostBuffer
from zshard.engine.executor.reads import Transfer, run_reads
from zshard.engine.scheduler import ignore
from zshard.geometry.box import Box
from zshard.storage.store import Store

BOX = Box((5, 100), (200, 700))


@pytest.fixture(params=["plain", "packed", "lz4", "safetensors"])
def arrays(request, tmp_path):
    state = {name: in_shards(noise((512, 1024), seed=n), [256]) for n, name in enumerate("ab")}
    options = {"packed": {"layout": "packed"}, "lz4": {"compression": "lz4"}}
    zshard.save_sharded(path := tmp_path / "saved", state, **options.get(request.param, {}))
    if request.param == "safetensors":
        zshard.export(path, path := tmp_path / "exported")
    return [w._array for w in zshard.open(path).values()]


def atoms(value):
    if isinstance(value, tuple | list):
        return {kind for member in value for kind in atoms(member)}
    return {Store if isinstance(value, Store) else type(value)}


def test_a_record_holds_only_data_and_runs_after_being_pickled(arrays):
    record = arrays[0].resolve((0, 0), BOX)
    assert atoms(record) <= {int, bool, str, range, type(None), Store}
    sink = HostBuffer(out := np.empty(BOX.size, "float32"), arrays[0].dtype)
    run_reads([Transfer(pickle.loads(pickle.dumps(record)), sink, Box.whole(BOX.size), 0)], ignore)
    assert_same(out, noise((512, 1024))[BOX.slices])


def test_tensors_of_one_shape_share_their_pattern(arrays):
    first, second = (array.resolve((0, 0), BOX) for array in arrays)
    assert first.pattern is second.pattern
    assert first.extent != second.extent
