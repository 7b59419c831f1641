"""Jobs on a cluster that has no workers yet, or has lost them all."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client, LocalCluster

import zshard
from tests.support import assert_same
from zshard.engine import scheduler
from zshard.engine.scheduler import Work

ROWS = zshard.Sharding({"x": 3}, {"*": ["x"]})


@pytest.fixture
def cluster(tmp_path):
    with LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=str(tmp_path),
    ) as cluster:
        yield cluster


@pytest.fixture
def idle(cluster):
    with Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def source(tmp_path):
    zshard.save_sharded(tmp_path / "source", {"w": np.arange(6.0)})
    return tmp_path / "source"


def notes(caplog):
    return [(r.levelname, r.message.split(":")[0]) for r in caplog.records if r.name == "zshard"]


@pytest.mark.parametrize("verb", ["reshard", "export", "scatter"])
def test_an_adaptive_cluster_grows_from_none(cluster, idle, source, tmp_path, caplog, verb):
    cluster.adapt(minimum=0, maximum=2, interval="50ms", wait_count=100)
    assert not idle.nthreads()
    if verb == "scatter":
        parts = idle.gather(zshard.scatter(source, ROWS, client=idle))
        found = np.concatenate([part["w"] for part in parts])
    else:
        getattr(zshard, verb)(source, tmp_path / "out", client=idle)
        found = zshard.open(tmp_path / "out")["w"][:]
    assert_same(found, np.arange(6.0))
    assert notes(caplog) == [("WARNING", "waiting for workers")]


def test_placements_need_their_workers_to_be_there(cluster, idle, source):
    with pytest.raises(zshard.ShardingError, match="each of the 3 ranks"):  # with no wait
        zshard.scatter(source, ROWS, client=idle, placements=["rank:0/cpu"])
    cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=100)
    with pytest.raises(zshard.ShardingError, match=r"(?s)counts past.*adapt\(minimum=n\)"):
        zshard.scatter(source, ROWS, client=idle, placements=["rank:1/cpu"] * 3)


def test_a_job_that_loses_its_scheduler_says_so(cluster, idle, source, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(zshard.reshard, source, tmp_path / "out", client=idle)
        while not cluster.scheduler.tasks:
            assert not job.done()
            idle.nthreads()
        idle.restart()
        with pytest.raises(zshard.StorageError, match=r"(?s)scheduler was lost.*to resume from"):
            job.result(120)


def test_a_job_says_once_that_its_last_worker_has_gone(cluster, idle, caplog, monkeypatch):
    monkeypatch.setattr(scheduler, "_QUIET_SECONDS", 0.01)
    # As if the worker that the job began with had left since.
    monkeypatch.setattr(scheduler, "wait_for_a_worker", lambda client: None)
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(scheduler.run, "test", [Work(callable, 0)], threads=1, client=idle)
        while not notes(caplog):
            assert not job.done()
            idle.nthreads()
        cluster.scale(1)
        assert job.result(120) == [True]
    assert notes(caplog) == [("WARNING", "waiting for workers")]
