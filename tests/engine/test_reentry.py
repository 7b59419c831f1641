"""zshard called from inside zshard: by a signal handler, or a progress function."""

import numpy as np
import pytest

import zshard
from tests.executors import on_both
from tests.support import assert_same, noise
from zshard.engine.executor import fetching
from zshard.storage.local import LocalStore

pytestmark = on_both


@pytest.fixture(params=["1", "4096"], ids=["all cores", "one core"], autouse=True)
def cores(request, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", request.param)


@pytest.mark.parametrize("through_dask", [False, True])
def test_a_read_between_a_checksum_and_its_copy_changes_nothing(
    tmp_path, monkeypatch, through_dask
):
    monkeypatch.setattr(LocalStore, "is_folder", False)  # so that Python fetches the bytes
    state = {"w": noise((512, 512), seed=1)}
    zshard.save_sharded(tmp_path / "a", state)
    zshard.save_sharded(tmp_path / "b", {"w": noise((512, 512), seed=2)})
    other, fetch, interruptions = zshard.open(tmp_path / "b")["w"], fetching.fetch_plain, []

    def interrupted(*args):
        checked = fetch(*args)
        monkeypatch.setattr(fetching, "fetch_plain", fetch)
        read = other.to_dask().compute(scheduler="sync") if through_dask else other[:]
        interruptions.append(read)
        return checked

    monkeypatch.setattr(fetching, "fetch_plain", interrupted)
    assert_same(zshard.load_sharded(tmp_path / "a"), state)
    assert interruptions


def test_a_jobs_progress_function_may_save(tmp_path):
    state = {name: noise((64, 64), seed=seed) for seed, name in enumerate("abc")}
    zshard.save_sharded(tmp_path / "a", state)

    def log(done, total):
        zshard.save_sharded(tmp_path / "log", {"done": np.full(9999, done)}, overwrite=True)

    zshard.reshard(tmp_path / "a", tmp_path / "b", layout="packed", progress=log)
    assert_same(zshard.load_sharded(tmp_path / "b"), state)
    assert zshard.load_sharded(tmp_path / "log")["done"][0] == 3 * state["a"].nbytes


@pytest.mark.parametrize("inner", ["save", "load"])
def test_a_saves_progress_function_may_not_wait_for_it(tmp_path, inner):
    runs = zshard.CheckpointManager(tmp_path / "runs")

    def progress(done, total):
        runs.save(1, {}) if inner == "save" else runs.load()

    future = zshard.save_sharded_async(tmp_path / "a", {"w": np.ones(3)}, progress=progress)
    with pytest.raises(zshard.UnsupportedValueError, match="progress= function cannot"):
        future.result(60)
    assert not (tmp_path / "a").exists()
