"""Two jobs at one path, and readers during overwrites, never see a mixture."""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.distributed as dist

import zshard
from tests import faults
from tests.ranks import run_ranks
from tests.support import Place, in_shards
from zshard import CheckpointExistsError, CorruptCheckpointError
from zshard.storage import claim


def state(version):
    return {f"w{n}": in_shards(np.full(4, version), [2]) for n in range(4)}


def version_at(place):
    (version,) = {int(value) for w in place.load().values() for value in w}
    return version


def race(rank, place, overwrite, quirk):
    claim.PULSE_SECONDS = 0.05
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


def test_a_live_claim_is_respected(place, monkeypatch):
    monkeypatch.setattr(claim, "PULSE_SECONDS", 0.05)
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
def test_a_writer_that_outlives_its_claim_cannot_commit_or_pass_for_its_successor(
    place, monkeypatch, layout
):
    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr(claim, "PULSE_SECONDS", 1000)
        first, resume = stalled_save(pool, place, 1, layout)
        monkeypatch.setattr(claim, "PULSE_SECONDS", 0.02)
        monkeypatch.setattr(claim, "DEAD_SECONDS", 0.05)
        (place / "target").save(state(2), layout=layout)
        resume.set()
        with pytest.raises((CheckpointExistsError, zshard.StorageError)):
            first.result()
    if layout == "packed":
        assert version_at(place / "target") == 2
    else:
        with pytest.raises(CorruptCheckpointError, match="another save"):
            version_at(place / "target")
