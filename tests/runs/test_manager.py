import copy
import gc
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import zarr

import zshard
from zshard import CheckpointManager, ZshardWarning


def state(step):
    return {"w": np.full(2, step), "step": step}


def test_with_nothing_saved(path):
    runs = CheckpointManager(path)
    assert (runs.latest(), runs.steps()) == (None, [])
    with pytest.raises(zshard.CheckpointNotFoundError, match="no step has been saved"):
        runs.load(state(0))
    assert not path.exists()


def test_retention(path):
    runs = CheckpointManager(path, keep_last=2, keep_every=100)
    for step in range(0, 300, 50):
        (runs.save_async if step % 100 else runs.save)(step, state(step), attrs={"at": step})
    assert runs.load(state(0))["step"] == 250
    assert runs.steps() == [0, 100, 200, 250]
    assert sorted(os.listdir(path), key=int) == ["0", "100", "200", "250"]
    assert runs.load(step=100, select="step") == {"step": 100}
    assert zshard.open(runs.path(200)).attrs == {"at": 200}


def test_a_step_that_exists_needs_overwrite_and_a_failed_save_deletes_nothing(path):
    runs = CheckpointManager(path, keep_last=1)
    runs.save(1, state(1))
    with pytest.raises(zshard.CheckpointExistsError):
        runs.save(1, state(2))
    with pytest.raises(zshard.UnsupportedValueError):
        runs.save(2, {"bad": print})
    runs.save_async(1, state(2))
    with pytest.raises(zshard.CheckpointExistsError):
        runs.wait()
    assert runs.load()["step"] == 1
    runs.save(1, state(3), overwrite=True)
    assert runs.load()["step"] == 3


def test_a_rolled_back_run_keeps_the_step_it_just_saved(path):
    runs = CheckpointManager(path, keep_last=3)
    for step in (800, 900, 1000):
        runs.save(step, state(step))
    with pytest.warns(ZshardWarning, match="later steps exist: 800, 900, 1000"):
        runs.save(200, state(200))
    assert runs.steps() == [200, 800, 900, 1000]


def test_only_committed_steps_count(path):
    runs = CheckpointManager(path, keep_last=1)
    runs.save(1, state(1))
    for name in ("5", "007", "logs"):
        (path / name).mkdir()
    (path / "9").write_text("a file")
    zarr.open(path / "6")
    assert runs.steps() == [1]
    runs.save(2, state(2))
    assert sorted(os.listdir(path)) == ["007", "2", "5", "6", "9", "logs"]


def test_a_damaged_latest_step_is_an_error_and_not_a_silent_rollback(path):
    runs = CheckpointManager(path, keep_last=2)
    for step in (1, 2):
        runs.save(step, state(step))
    (path / "2/zarr.json").write_text("")
    with pytest.raises(zshard.CorruptCheckpointError):
        runs.load()
    with pytest.warns(ZshardWarning, match="step 2 does not count"):
        runs.save(3, state(3))
    assert runs.load(step=1)["step"] == 1
    runs.save(4, state(4))
    assert sorted(os.listdir(path)) == ["3", "4"]


def test_retention_leaves_other_files_and_linked_steps(tmp_path, path):
    runs = CheckpointManager(path, keep_last=1)
    zshard.save_sharded(tmp_path / "pretrained", state(0))
    runs.save(1, state(1))
    (path / "0").symlink_to(tmp_path / "pretrained")
    (path / "1/w/notes.txt").write_text("mine")
    with pytest.warns(ZshardWarning, match="left files that zshard did not write: 'w/notes.txt'"):
        runs.save(2, state(2))
    assert [file.name for file in (path / "1").rglob("*")] == ["w", "notes.txt"]
    assert runs.steps() == [0, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda p: CheckpointManager(p, keep_last=0),
        lambda p: CheckpointManager(p).save(-1, {}),
        lambda p: CheckpointManager(p).path("1"),
    ],
)
def test_bad_numbers(path, call):
    with pytest.raises(zshard.UnsupportedValueError, match="whole number"):
        call(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: CheckpointManager(path, keep_every=5), "needs keep_last="),
        (lambda path: CheckpointManager(path).load(stict=False), "load takes no .*'strict'"),
        (lambda path: CheckpointManager(path).load(storage_options={}), "the manager itself"),
        (lambda path: CheckpointManager(path).save(1, {}, layuot=""), "save takes no .*'layout'"),
    ],
)
def test_bad_options(path, call, message):
    with pytest.raises(zshard.UnsupportedValueError, match=message):
        call(path)


def test_a_manager_that_has_been_used_can_be_pickled_and_copied(path):
    runs = CheckpointManager(path, keep_best=1, metric="loss", incremental=True, every_seconds=9)
    for step in (0, 1):
        runs.save_async(step, state(step), metrics={"loss": step})
    runs.load(fallback=True)
    for step, clone in enumerate(
        [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], 2
    ):
        clone(runs).save(step, state(step), metrics={"loss": step})
        assert runs.steps() == [0, step]


def test_a_dropped_manager_catches_signals_until_its_save_ends_even_if_that_fails(path):
    before, go, ended = signal.getsignal(signal.SIGUSR1), threading.Event(), threading.Event()
    runs = CheckpointManager(path, signals=signal.SIGUSR1, incremental=True)
    future = runs.save_async(1, state(1), progress=lambda *_: go.wait() / 0)
    future.add_done_callback(lambda _: ended.set())
    del runs
    gc.collect()
    during = signal.getsignal(signal.SIGUSR1)
    go.set()
    assert ended.wait(30) and isinstance(future.exception(), ZeroDivisionError)
    assert during != before
    # Only the main thread can put a handler back, so see that the next manager's going does it.
    CheckpointManager(path, signals=signal.SIGUSR1)
    assert signal.getsignal(signal.SIGUSR1) == before
