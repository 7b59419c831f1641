"""Real servers on loopback: MinIO, and a Dask cluster of separate processes."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil

from tests.support import ROOT

BUCKET = "checkpoints"
KEY, SECRET = "test-access-key", "test-secret-0123456789"
# Dask watches itself for its dashboard, which costs each idle process up to a tenth of a core.
_WITHOUT_DIAGNOSTICS = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(command, log, **options):
    with open(log, "ab") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        for each in [*process.children(recursive=True), process] if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def find_minio():
    return shutil.which("minio", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")


def s3_options(port):
    """Explicit, so that no client looks for a region or credentials anywhere else."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "endpoint": endpoint,
        "region": "us-east-1",
        "access_key_id": KEY,
        "secret_access_key": SECRET,
    }


def impatient_s3_options(port, times=10, seconds=60):
    """For a client that hardly waits between its retries."""
    wait = timedelta(seconds=0.01)
    retries = {
        "max_retries": times,
        "retry_timeout": timedelta(seconds=seconds),
        "backoff": {"init_backoff": wait, "max_backoff": 2 * wait, "base": 2},
    }
    return {**s3_options(port), "retry_config": retries}


@contextmanager
def minio(folder):
    """An S3 server with one bucket. Yields its port."""
    (Path(folder) / "data" / BUCKET).mkdir(parents=True)
    port = free_port()
    settings = {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
    environment = {**os.environ, **settings, "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    command = [find_minio(), "server", f"{folder}/data", "--address", f"127.0.0.1:{port}"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with running(command, f"{folder}/minio.log", env=environment):
        for _ in range(600):
            with suppress(OSError):
                direct.open(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=5).close()
                break
            time.sleep(0.1)
        else:
            raise TimeoutError(Path(folder, "minio.log").read_text())
        yield port


@contextmanager
def dask_cluster(folder, names, *flags):
    """`dask scheduler` and a `dask worker` of each name. Yields a client, and the workers."""
    from distributed import Client

    port, dask = free_port(), [sys.executable, "-m", "dask"]
    address, log = f"tcp://127.0.0.1:{port}", Path(folder) / "cluster.log"
    loopback = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    start = partial(running, log=log, cwd=ROOT, env={**os.environ, **_WITHOUT_DIAGNOSTICS})
    with ExitStack() as stack:
        stack.enter_context(start([*dask, "scheduler", f"--port={port}", *loopback]))
        common = [
            *dask,
            "worker",
            address,
            "--nthreads=2",
            f"--local-directory={folder}",
            *loopback,
        ]
        workers = [stack.enter_context(start([*common, f"--name={n}", *flags])) for n in names]
        client = stack.enter_context(Client(address, timeout=120, set_as_default=False))
        client.wait_for_workers(len(names), timeout=120)
        yield client, workers


def health(dask_worker):
    """Runs on a worker, from this module because it imports no torch."""
    spilled = dask_worker.data.cumulative_metrics.get(("disk-write", "count"), 0)
    return os.getpid(), spilled, "torch" in sys.modules, dask_worker.status.name
