import gc
import importlib
import os
import shutil
import sys
import uuid

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.versions import unpack
from tests import executors, services
from tests.support import ROOT, Place, skip_outside_ci
from zshard.storage.commit import lease

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

services.cut_off_from_clouds()
os.environ["TOKENIZERS_PARALLELISM"] = "false"
_SLOW_TESTS_ARE_OFFLINE = os.environ.get("HF_HUB_OFFLINE") == "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch and transformers, which the garbage collector need never scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_configure(config):
    """Asking for the GPU tests alone must not pass by skipping them all."""
    if config.option.markexpr == "gpu" and not _has_gpu():
        version = sys.modules["torch"].__version__
        raise pytest.UsageError(f"these tests need a CUDA GPU, and torch {version} finds none")


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
    # Tests that use the shared cluster run in one process, so that it starts once.
    if "client" in item.fixturenames or "where" in item.fixturenames:
        item.add_marker(pytest.mark.xdist_group("cluster"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only a slow test may download a model."""
    offline = _SLOW_TESTS_ARE_OFFLINE or item.get_closest_marker("slow") is None
    os.environ["HF_HUB_OFFLINE"] = str(int(offline))
    if constants := sys.modules.get("huggingface_hub.constants"):  # it reads the variable once
        constants.HF_HUB_OFFLINE = offline


@pytest.fixture
def path(tmp_path):
    """Where a checkpoint can be saved."""
    return tmp_path / "checkpoint"


@pytest.fixture(params=executors.EXECUTORS)
def executor(request, monkeypatch):
    executors.use(monkeypatch.setattr, request.param)
    return request.param


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if services.find_minio() is None:
        skip_outside_ci("needs the minio S3 server; run 'make tools'")
    with services.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture(scope="session")
def azure_port(tmp_path_factory):
    if services.find_azurite() is None:
        skip_outside_ci("needs the Azurite server; run 'make tools'")
    with services.azurite(tmp_path_factory.mktemp("azurite")) as port:
        yield port


@pytest.fixture
def graphviz(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{ROOT / '.tools/bin'}")
    if shutil.which("dot") is None:
        skip_outside_ci("needs Graphviz's dot; run 'make tools'")


@pytest.fixture
def s3(s3_port):
    return Place(f"s3://{services.BUCKET}/{uuid.uuid4().hex}", services.s3_options(s3_port))


@pytest.fixture
def azure(azure_port):
    return Place(f"az://{services.BUCKET}/{uuid.uuid4().hex}", services.azure_options(azure_port))


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """An empty folder on each kind of store."""
    return request.getfixturevalue("s3") if request.param == "s3" else Place(str(tmp_path), None)


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    names = ["trainer10", "trainer2", "trainer1"]
    flags = ["--no-nanny", "--memory-limit=0"]  # with a limit, idle workers keep polling their size
    with services.dask_cluster(tmp_path_factory.mktemp("cluster"), names, *flags) as (client, _):
        yield client


@pytest.fixture(params=["threads", "cluster"])
def where(request):
    """The options that run a job each way."""
    return {"client": request.getfixturevalue("client")} if request.param == "cluster" else {}


@pytest.fixture
def quick_leases(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(lease, "DEAD_SECONDS", 0.02)


@pytest.fixture
def past(tmp_path):
    """Release 1. Other tests import it under the same name, from folders that then go."""
    try:
        version = unpack("150cf42", tmp_path)
    except LookupError:
        pytest.skip("needs the git history")

    def forget():
        for name in [name for name in sys.modules if name.startswith(version.folder.name)]:
            del sys.modules[name]
        importlib.invalidate_caches()

    forget()
    yield version.imported()
    forget()
