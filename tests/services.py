"""Real servers on loopback: MinIO, Azurite, and a Dask cluster of separate processes."""

import atexit
import base64
import hmac
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from email.utils import formatdate
from functools import partial
from pathlib import Path

import psutil

from tests.support import ROOT

BUCKET = "checkpoints"
KEY, SECRET = "test-access-key", "test-secret-0123456789"
AZURE_ACCOUNT, AZURE_KEY = "tests", base64.b64encode(SECRET.encode()).decode()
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


def cut_off_from_clouds():
    """Hide this machine's credentials, and point each default address at a port that refuses."""
    (nowhere := socket.socket()).bind(("127.0.0.1", 0))
    atexit.register(nowhere.close)
    host = f"127.0.0.1:{nowhere.getsockname()[1]}"
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "IDENTITY_", "IMDS_", "MSI_")):
            del os.environ[name]
    urls = [
        *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_STS", "GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT"),
        *("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"),
        "AZURE_POD_IDENTITY_AUTHORITY_HOST",
    ]
    files = ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG"]
    os.environ.update(
        dict.fromkeys(urls, f"http://{host}")
        | dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], host)
        | dict.fromkeys(files, f"{os.devnull}/absent"),
        AZURE_MSI_ENDPOINT=f"http://{host}/metadata/identity/oauth2/token",
        AZURE_AUTHORITY_HOST=f"https://{host}",
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
    )


def _path_with_tools():
    return f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}"


def find_minio():
    return shutil.which("minio", path=_path_with_tools())


def find_azurite():
    return shutil.which("azurite-blob", path=_path_with_tools())


def _first_answer(request, log):
    """Repeat a request until a server that is starting grants it."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        with suppress(OSError):
            return direct.open(request, timeout=5).close()
        time.sleep(0.1)
    raise TimeoutError(Path(log).read_text())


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
def minio(folder, port=None, **more_settings):
    """An S3 server with one bucket, which can be started again in its folder. Yields its port."""
    (Path(folder) / "data" / BUCKET).mkdir(parents=True, exist_ok=True)
    port = port or free_port()
    settings = {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
    environment = {**os.environ, **settings, "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    command = [find_minio(), "server", f"{folder}/data", "--address", f"127.0.0.1:{port}"]
    with running(command, log := f"{folder}/minio.log", env=environment | more_settings):
        _first_answer(f"http://127.0.0.1:{port}/minio/health/cluster", log)
        yield port


def azure_options(port):
    endpoint = f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"
    return {"endpoint": endpoint, "account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}


def _request_for_a_container(port):
    """obstore cannot make one, so this is signed by hand, with Azure's Shared Key scheme."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    path = f"/{AZURE_ACCOUNT}/{BUCKET}"
    standard_headers = [""] * 11
    lines = ["PUT", *standard_headers, *(f"{name}:{value}" for name, value in headers.items())]
    lines += [f"/{AZURE_ACCOUNT}{path}", "restype:container"]
    signature = hmac.digest(base64.b64decode(AZURE_KEY), "\n".join(lines).encode(), "sha256")
    headers["Authorization"] = f"SharedKey {AZURE_ACCOUNT}:{base64.b64encode(signature).decode()}"
    url = f"http://127.0.0.1:{port}{path}?restype=container"
    return urllib.request.Request(url, headers=headers, method="PUT")


@contextmanager
def azurite(folder):
    """An Azure Blob Storage server with one container. Yields its port."""
    port, accounts = free_port(), f"{AZURE_ACCOUNT}:{AZURE_KEY}"
    environment = {**os.environ, "PATH": _path_with_tools(), "AZURITE_ACCOUNTS": accounts}
    command = [find_azurite(), "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    with running(command, log := f"{folder}/azurite.log", env=environment, cwd=folder):
        _first_answer(_request_for_a_container(port), log)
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
