"""Saves work on NFS, which remembers misses, and on mounts of buckets, which rename little."""

import os
import threading
import time

import numpy as np
import pytest
import torch.distributed as dist

import zshard
from tests import faults
from tests.ranks import run_ranks
from tests.support import Place, assert_same, files_in, in_shards, noise
from zshard.formats.native.ownership import CHECKPOINT
from zshard.storage import posix, waiting
from zshard.storage.cancellation import Cancellation, Cancelled
from zshard.storage.commit.protocol import Ticket
from zshard.storage.local import LocalStore

W = noise((8, 6))
STATE = {"w": in_shards(W, [4])}
BUCKETS = [faults.as_gcsfuse, faults.as_gcsfuse_with_a_limit, faults.as_mountpoint_s3]
on_buckets = pytest.mark.parametrize("mount", BUCKETS)


def save_on_nfs(rank, roots, in_place, seconds, close_to_open):
    """Rank 1 is another machine, which has looked for the run before rank 0 made it."""
    runs, stale_answers = zshard.CheckpointManager(f"{roots[rank]}/project/run"), None
    if rank == 1:
        cache = faults.CachedMisses(setattr, roots[1], seconds, close_to_open)
        assert runs.latest() is None
    dist.barrier()
    if rank == 0 and in_place:
        os.makedirs(runs.path(1))
    elif rank == 0:
        os.makedirs(f"{roots[0]}/project")
    dist.barrier()
    if rank == 1:
        assert not os.path.exists(f"{roots[1]}/project")
        stale_answers = cache.stale_answers
    runs.save(1, {"w": zshard.Sharded((2,), {rank: np.full(1, rank + 5)})}, timeout=1.5)
    if close_to_open:
        assert_same(zshard.load_sharded(runs.path(1)), {"w": np.array([5, 6])})
    return stale_answers


@pytest.mark.parametrize("in_place", [False, True], ids=["by rename", "in place"])
@pytest.mark.parametrize(
    ("seconds", "close_to_open"), [(1000, True), (2.5, False)], ids=["defeated", "waited out"]
)
def test_a_rank_that_remembers_a_miss_still_saves(tmp_path, in_place, seconds, close_to_open):
    roots = [str(tmp_path)] * 2
    assert run_ranks(2, save_on_nfs, roots, in_place, seconds, close_to_open)[1] > 0
    assert_same(zshard.load_sharded(tmp_path / "project/run/1"), {"w": np.array([5, 6])})


def test_a_remembered_miss_of_the_lease_or_the_hidden_folder_is_defeated(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    for name in ("empty", "new"):
        target = LocalStore(str(tmp_path / name))
        attempt = target.commits.begin(CHECKPOINT, False, b"")
        sign = f"{target.url}/_zshard.claim.0" if name == "empty" else attempt.store.url
        rename = os.rename
        with monkeypatch.context() as patching:
            faults.CachedMisses(patching.setattr, tmp_path, 1000, close_to_open=True)
            rename(sign, tmp_path / "aside")
            assert not os.path.exists(sign)
            rename(tmp_path / "aside", sign)
            assert not os.path.exists(sign)
            # As a rank with another mount point does, which waits for only a moment.
            assert target.commits.join(attempt.ticket).url == attempt.store.url
        attempt.abort()


def test_only_a_path_that_is_spelled_the_same_is_waited_for(path, monkeypatch):
    monkeypatch.setattr(posix, "CACHED_MISS_SECONDS", 1.5)
    for same_path, least, most in ((False, 0, 1.4), (True, 1.5, 5)):
        began = time.monotonic()
        assert LocalStore(str(path)).commits.join(Ticket("0" * 16), same_path=same_path) is None
        assert least <= time.monotonic() - began < most


def test_the_wait_for_a_folder_reports_that_it_lives_and_can_be_cancelled(path):
    cancellation, signs_of_life = Cancellation(), []
    threading.Timer(0.3, setattr, (cancellation, "requested", True)).start()
    join, began = LocalStore(str(path)).commits.join, time.monotonic()
    with waiting.reporting_to(lambda: signs_of_life.append(1)), pytest.raises(Cancelled):
        cancellation.context().run(join, Ticket("0" * 16), same_path=True)
    assert signs_of_life
    assert time.monotonic() - began < 3


@on_buckets
@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_every_writer_works_on_a_mounted_bucket(tmp_path, monkeypatch, mount, layout):
    mount(monkeypatch.setattr)
    zshard.save_sharded(tmp_path / "saved", STATE, layout=layout)
    columns = zshard.Sharding({"x": 2}, {"*": [None, "x"]})
    zshard.reshard(tmp_path / "saved", tmp_path / "resharded", columns, layout=layout)
    zshard.export(tmp_path / "resharded", tmp_path / "exported")
    for name in (names := ["exported", "resharded", "saved"]):
        assert_same(zshard.load_sharded(tmp_path / name, framework="numpy"), {"w": W})
    assert sorted(os.listdir(tmp_path)) == names
    assert not [key for key in files_in(tmp_path) if "_zshard." in key or ".tmp-" in key]


@on_buckets
def test_an_overwrite_on_a_mounted_bucket_is_refused_and_loses_nothing(path, monkeypatch, mount):
    mount(monkeypatch.setattr)
    zshard.save_sharded(path, STATE)
    before = files_in(path.parent)
    for other in ({"step": 2}, {"w": W + 1}):
        with pytest.raises(zshard.CheckpointExistsError, match="cannot be replaced atomically"):
            zshard.save_sharded(path, other, overwrite=True)
        assert files_in(path.parent) == before


@on_buckets
def test_a_manager_deletes_old_steps_on_a_mounted_bucket(tmp_path, monkeypatch, mount):
    mount(monkeypatch.setattr)
    runs = zshard.CheckpointManager(tmp_path, keep_last=1)
    for step in range(3):
        runs.save(step, STATE)
    assert os.listdir(tmp_path) == ["2"]
    assert_same(runs.load(), {"w": W})


@pytest.mark.parametrize("mount", [faults.as_mountpoint_s3, faults.without_deletion])
def test_writes_that_may_repeat_need_no_rename(tmp_path, monkeypatch, mount):
    mount(monkeypatch.setattr)
    store = LocalStore(str(tmp_path))
    for key in ("a", "b/c", "a"):
        with store.batch(may_repeat=True) as write:
            write(key, lambda: [b"12", b"3"], 3)
    assert [store.get(key, 9) for key in ("a", "b/c")] == [b"123"] * 2
    assert len(files_in(tmp_path)) == 2 + (mount is faults.without_deletion)


@pytest.mark.timeout(30)  # so no save waits for a lease that could not be deleted
def test_a_mount_that_cannot_delete_saves_and_says_what_it_keeps(tmp_path, monkeypatch):
    runs = Place(str(tmp_path), None).manager(keep_last=1)
    runs.save(0, STATE)
    faults.without_deletion(monkeypatch.setattr)
    counts = []
    for step in range(1, 4):
        with pytest.warns(zshard.ZshardWarning, match="could not delete step"):
            runs.save(step, STATE)
        counts.append(len(files_in(tmp_path / "0")))
    assert len(set(counts)) == 1
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "2", "3"]
    for step in range(4):
        assert_same(runs.load(step=step), {"w": W})
    monkeypatch.undo()
    runs = Place(str(tmp_path), None).manager(keep_last=1)
    runs.save(4, STATE)
    assert os.listdir(tmp_path) == ["4"]
