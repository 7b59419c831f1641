"""Saving the lazy tree of an opened checkpoint streams it from storage to storage."""

import numpy as np
import pytest

import zshard
from tests.ranks import run_ranks
from tests.support import (
    assert_same,
    in_shards,
    noise,
    on_linux,
    peak_memory_of,
    process_field,
    restart_peak_memory,
)

LARGE_BYTES = 384 << 20
MEMORY_BOUND = LARGE_BYTES // 4


@pytest.fixture(params=["sync", "async", "cluster"])
def save(request):
    if request.param == "async":
        return lambda *args, **options: zshard.save_sharded_async(*args, **options).result()
    client = request.getfixturevalue("client") if request.param == "cluster" else None
    return lambda *args, **options: zshard.save_sharded(*args, client=client, **options)


def save_source(path):
    """Returns what a load of it gives."""
    w, half = noise((37, 20)), noise((9,), "float16")
    sharded = in_shards(w, [5, 30], [10])
    rest = {"half": half, "scalar": noise(()), "empty": noise((0, 3)), "step": 7}
    zshard.save_sharded(path, {"w": sharded, "tied": sharded, **rest})
    return {"w": w, "tied": w, **rest}


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_bits_ties_and_grids_are_kept(tmp_path, path, save, layout):
    expected = save_source(tmp_path / "source")
    save(path, zshard.open(tmp_path / "source").tree, layout=layout)
    loaded = zshard.load_sharded(path)
    assert_same(loaded, expected)
    assert np.shares_memory(loaded["w"], loaded["tied"])
    assert zshard.open(path)["w"].to_dask().chunks == ((5, 25, 7), (10, 10))
    assert zshard.open(path).verify().ok


def test_a_checkpoint_can_be_saved_over_itself_with_changes(path, save):
    expected = save_source(path)
    added = {"step": 8, "bias": noise((4,)), "own": zshard.PerRank(zshard.open(path)["half"])}
    save(path, {**zshard.open(path).tree, **added}, overwrite=True, compression="lz4")
    assert_same(zshard.load_sharded(path), {**expected, **added, "own": expected["half"]})


def save_the_same_tree(rank, source, path):
    zshard.save_sharded(path, zshard.open(source).tree)


def test_ranks_that_opened_one_checkpoint_store_one_copy(tmp_path, path):
    expected = save_source(tmp_path / "source")
    run_ranks(2, save_the_same_tree, tmp_path / "source", path)
    assert_same(zshard.load_sharded(path), expected)
    checked = [zshard.open(each).verify().bytes_checked for each in (path, tmp_path / "source")]
    assert checked[0] == checked[1]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A checkpoint whose one tensor is one chunk."""
    path = tmp_path_factory.mktemp("large") / "checkpoint"
    row = np.arange(1 << 20, dtype="int32")
    zshard.save_sharded(path, {"w": np.broadcast_to(row, (LARGE_BYTES // row.nbytes, len(row)))})
    return path


@on_linux
def test_memory_is_bounded_however_large_the_tensor(large, path, save):
    tree = zshard.open(large).tree
    assert peak_memory_of(lambda: save(path, tree)) < MEMORY_BOUND
    assert zshard.diff(large, path).equal


@on_linux
def test_memory_is_bounded_on_the_workers_too(large, path, client):
    before = client.run(restart_peak_memory)
    zshard.save_sharded(path, zshard.open(large).tree, client=client)
    peaks = client.run(process_field, "status", "VmHWM")
    assert max(peaks[worker] - before[worker] for worker in before) << 10 < MEMORY_BOUND
    assert zshard.diff(large, path).equal
