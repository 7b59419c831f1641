"""Two jobs at one path, and readers during overwrites, never see a mixture."""

import os
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

import zshard
from tests import faults
from tests.ranks import run_ranks
from tests.support import Place, in_shards
from zshard import CheckpointExistsError, CorruptCheckpointError
from zshard.saving.saver import Saver
from zshard.storage import posix
from zshard.storage.commit import in_place, lease
from zshard.storage.local import LocalStore


def state(version):
    return {f"w{n}": in_shards(np.full(4, version), [2]) for n in range(4)}


def version_at(place):
    (version,) = {int(value) for w in place.load().values() for value in w}
    return version


def save_as_another_job(place, state, **options):
    """A process runs one save at a time, so a job that overtakes it needs a saver of its own."""
    with mock.patch("zshard.saving.save.saver", Saver()):
        Context().run(place.save, state, **options)


def race(rank, place, overwrite, quirk):
    lease.HEARTBEAT_SECONDS = 0.05
    if quirk:
        quirk(setattr)
    won = []
    for turn in range(12):
        if place.options is None and turn % 2 and not overwrite:
            os.makedirs((place / turn).url, exist_ok=True)  # so that they commit in place
        dist.barrier()
        try:
            (place / turn).save(state(rank), collective=False, overwrite=overwrite)
        except CheckpointExistsError:
            continue
        won.append(turn)
    return won


def test_exactly_one_of_three_jobs_commits(place):
    won = run_ranks(3, race, place, False, None)
    assert sorted(turn for turns in won for turn in turns) == list(range(12))
    assert all(version_at(place / turn) == job for job, turns in enumerate(won) for turn in turns)


@pytest.mark.parametrize("quirk", [None, faults.without_exchange])
def test_jobs_that_overwrite_each_leave_a_whole_checkpoint(tmp_path, quirk):
    place = Place(str(tmp_path), None)
    assert run_ranks(3, race, place, True, quirk) == [list(range(12))] * 3
    assert {version_at(place / turn) for turn in range(12)} <= {0, 1, 2}
    assert len(os.listdir(tmp_path)) == 12


@pytest.mark.parametrize("layout", ["plain", "packed"])
@pytest.mark.parametrize("quirk", [None, faults.without_exchange])
def test_a_reader_at_every_step_of_an_overwrite(path, monkeypatch, quirk, layout):
    place, seen, opened = Place(str(path), None), Counter(), []
    place.save(state(1), layout=layout)

    def read(*step):
        seen[version_at(place)] += 1
        opened.append(place.open())
        for earlier in opened[-3:]:
            try:
                assert len({int(value) for w in earlier.values() for value in w[:]}) == 1
            except CorruptCheckpointError:
                seen["refused"] += 1

    if quirk:
        quirk(monkeypatch.setattr)
    faults.watch(monkeypatch.setattr, read)
    place.save(state(2), overwrite=True, layout=layout)
    assert set(seen) == {1, 2, "refused"}


def stalled_save(pool, place, version, layout):
    """Start a save that stops in its first write, until the event is set."""
    reached, resume = threading.Event(), threading.Event()
    source = place / "source"
    source.save(state(version))

    def stall(done, total):
        reached.set()
        assert resume.wait(60)

    options = {"storage_options": place.options, "dst_storage_options": place.options}
    if place.options is None:
        os.mkdir((place / "target").url)
    future = pool.submit(
        zshard.reshard, source.url, (place / "target").url, progress=stall, layout=layout, **options
    )
    assert reached.wait(60)
    return future, resume


def test_a_live_lease_is_respected(place, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    with ThreadPoolExecutor() as pool:
        first, resume = stalled_save(pool, place, 1, "plain")
        with pytest.raises(CheckpointExistsError, match="another job is writing"):
            (place / "target").save(state(2))
        with pytest.raises(zshard.CheckpointNotFoundError, match="under way"):
            (place / "target").open()
        resume.set()
        first.result()
    assert version_at(place / "target") == 1


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_a_writer_that_outlives_its_lease_cannot_commit_or_pass_for_its_successor(
    place, monkeypatch, layout
):
    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 1000)
        first, resume = stalled_save(pool, place, 1, layout)
        monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.02)
        monkeypatch.setattr(lease, "DEAD_SECONDS", 0.05)
        (place / "target").save(state(2), layout=layout)
        resume.set()
        with pytest.raises((CheckpointExistsError, zshard.StorageError)):
            first.result()
    if layout == "packed":
        assert version_at(place / "target") == 2
    else:
        with pytest.raises(CorruptCheckpointError, match="another save"):
            version_at(place / "target")


def crash_while_saving(place, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(in_place.LeasedCommit, "commit", lambda *_: 1 / 0)
        patch.setattr(in_place.LeasedCommit, "abort", lambda self, **_: self._lease.stop())
        if place.options is None:
            os.makedirs(place.url)
        with pytest.raises(ZeroDivisionError):
            place.save(state(1))


@pytest.mark.usefixtures("quick_leases")
def test_cleaning_up_after_a_crash_spares_what_others_put_there(place, monkeypatch):
    crash_while_saving(place / "1", monkeypatch)
    (place / "1/ema").save(state(5))
    with pytest.raises(CheckpointExistsError, match="did not write.*ema/"):
        (place / "1").save(state(2))
    runs = place.manager()
    for step in (2, 3):
        runs.save(step, {})
        time.sleep(lease.DEAD_SECONDS)
    assert version_at(place / "1/ema") == 5
    assert {key.partition("/")[0] for key in (place / "1").files()} == {"ema"}


@pytest.mark.parametrize("stalls_in", ["abort", "commit"])
def test_a_job_that_stalls_just_after_checking_its_lease_harms_no_packed_successor(
    place, monkeypatch, stalls_in
):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 1000)
    target, is_held = place / "target", lease.Lease.is_held
    if place.options is None:
        os.makedirs(target.url)

    def stall_once(self):
        held = is_held(self)
        monkeypatch.setattr(lease.Lease, "is_held", is_held)
        monkeypatch.setattr(lease, "DEAD_SECONDS", 0)
        monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.02)
        save_as_another_job(target, state(2), layout="packed")
        return held

    monkeypatch.setattr(lease.Lease, "is_held", stall_once)
    progress = (lambda *_: 1 / 0) if stalls_in == "abort" else None
    with pytest.raises((ZeroDivisionError, CheckpointExistsError)):
        target.save(state(1), layout="packed", progress=progress)
    assert version_at(target) == 2


def test_an_overwrite_just_after_a_commit_in_place_survives(path, monkeypatch):
    path.mkdir()
    place, create = Place(str(path), None), LocalStore.create

    def create_then_be_overwritten(self, key, data):
        create(self, key, data)
        if key == "zarr.json":
            save_as_another_job(place, state(2), overwrite=True)

    monkeypatch.setattr(LocalStore, "create", create_then_be_overwritten)
    with pytest.raises(CheckpointExistsError):
        place.save(state(1))
    assert version_at(place) == 2


@pytest.mark.parametrize("verb", ["overwrite", "retention"])
def test_a_file_written_at_the_last_moment_is_not_deleted(tmp_path, monkeypatch, verb):
    runs = zshard.CheckpointManager(tmp_path, keep_last=1)
    runs.save(1, state(1))

    def evaluator(name, *paths):
        if name == "exchange" or (name, paths[0]) == ("rename", runs.path(1)):
            (tmp_path / "1/eval.json").write_text("{}")

    faults.watch(monkeypatch.setattr, evaluator)
    with warnings.catch_warnings(action="ignore"):
        runs.save(1 if verb == "overwrite" else 2, state(2), overwrite=True)
    assert (tmp_path / "1/eval.json").exists()
    assert runs.load()["w0"][0] == 2


def test_the_old_checkpoint_outlives_files_put_in_its_place_after_a_crash(tmp_path, path):
    zshard.save_sharded(path, state(1))
    path.rename(tmp_path / f".{path.name}.zshard-old")  # as between an overwrite's two renames
    path.mkdir()
    (path / "config.json").write_text("{}")
    with pytest.raises(CheckpointExistsError, match="crashed overwrite"):
        zshard.save_sharded(path, state(2), overwrite=True)
    assert version_at(Place(str(path), None)) == 1


def test_someone_elses_lock_on_the_folder_does_not_hang_a_save(tmp_path, path, monkeypatch):
    monkeypatch.setattr(posix, "_LOCK_SECONDS", 0.01)
    with posix.folder_lock(str(tmp_path)):
        zshard.save_sharded(path, state(1))
    assert version_at(Place(str(path), None)) == 1
