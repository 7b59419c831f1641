"""A scheduler or worker with another zshard, or none, is refused before it gets a task."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask.array as da
import numpy as np
import pytest
from distributed import Client

import zshard
from tests.services import free_port, running
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("unfit clusters")

LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
# What stands in for a package, ahead of the real one on a process's path.
LACKING = "zshard", "raise ModuleNotFoundError(\"No module named 'zshard'\")"
OLDER = "zshard", "__version__ = '0.0.1'"
INCOMPLETE = "fastcrc", "raise ModuleNotFoundError(\"No module named 'fastcrc'\")"


def dask_process(folder, package, *arguments):
    if package is not None:
        (folder / f"{package[0]}.py").write_text(package[1])
    environment = {**os.environ, "PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-B", "-m", "dask", *arguments, *LOOPBACK]
    return running(command, folder / "dask.log", cwd=folder, env=environment)


@contextmanager
def scheduler(folder, package=None):
    port = free_port()
    with (
        dask_process(folder, package, "scheduler", f"--port={port}"),
        Client(f"tcp://127.0.0.1:{port}", timeout=120, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def worker(client, folder, name, package=None):
    (folder := folder / name).mkdir()
    flags = [f"--name={name}", "--no-nanny", "--nthreads=1", f"--local-directory={folder}"]
    with dask_process(folder, package, "worker", client.scheduler.address, *flags) as process:
        try:
            yield process
        finally:
            client.retire_workers(list(client.nthreads()), close_workers=True)


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    with scheduler(tmp_path_factory.mktemp("scheduler")) as client:
        yield client


@pytest.fixture
def source(tmp_path):
    zshard.save_sharded(tmp_path / "source", {"w": np.arange(4.0)})
    return tmp_path / "source"


def verbs(source, out, client):
    lazy = {"w": da.ones(4)}
    return [
        lambda: zshard.save_sharded(out, lazy, client=client),
        lambda: zshard.save_sharded_async(out, lazy, client=client).result(),
        lambda: zshard.CheckpointManager(out).save(1, lazy, client=client),
        lambda: zshard.reshard(source, out, client=client),
        lambda: zshard.export(source, out, client=client),
        lambda: zshard.diff(source, source, client=client),
        lambda: zshard.open(source).verify(client=client),
        lambda: zshard.scatter(source, zshard.Sharding({"x": 1}, {}), client=client),
    ]


def assert_all_refused(source, out, client, message):
    count = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    for verb in verbs(source, out / "new", client):
        with pytest.raises(zshard.UnsupportedValueError, match=message):
            verb()
    assert not out.exists()
    assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) == count


@pytest.mark.parametrize(
    ("package", "fault"),
    [
        (INCOMPLETE, "cannot import zshard .No module named 'fastcrc'"),
        (OLDER, "has zshard 0.0.1"),
        pytest.param(LACKING, "cannot import zshard", marks=pytest.mark.slow),
    ],
)
def test_an_unfit_worker_is_named(empty, tmp_path, source, package, fault):
    with worker(empty, tmp_path, "good"), worker(empty, tmp_path, "odd", package) as process:
        empty.wait_for_workers(2, timeout=120)
        assert_all_refused(source, tmp_path / "out", empty, f"worker 'odd' at tcp.* {fault}")
        assert process.poll() is None


@pytest.mark.parametrize(
    ("package", "fault"),
    [(LACKING, "cannot import zshard"), pytest.param(OLDER, "has zshard", marks=pytest.mark.slow)],
)
def test_an_unfit_scheduler_is_named(tmp_path, source, package, fault):
    with scheduler(tmp_path, package) as client:
        assert_all_refused(source, tmp_path / "out", client, f"scheduler 'tcp.* {fault}")


@pytest.mark.parametrize("package", [None, pytest.param(LACKING, marks=pytest.mark.slow)])
def test_a_job_waits_for_the_first_worker_and_asks_it(empty, tmp_path, source, package):
    assert not empty.nthreads()
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(zshard.reshard, source, tmp_path / "out", client=empty)
        with worker(empty, tmp_path, "late", package):
            if package is None:
                assert job.result(120)["w"][:].tolist() == [0, 1, 2, 3]
            else:
                with pytest.raises(zshard.UnsupportedValueError, match="worker 'late'"):
                    job.result(120)
                assert not (tmp_path / "out").exists()
