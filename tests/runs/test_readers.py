"""Reading a run while a trainer saves new steps and deletes old ones."""

import itertools
import time

import numpy as np
import pytest
import torch

import zshard
from tests.ranks import context, run_ranks
from tests.support import Place, flip_bit
from zshard.runs import latest
from zshard.storage.local import LocalStore


def state(step):
    return {"a": np.full(3, step), "b": np.full(3, step), "step": step}


def step_of(loaded):
    (step,) = {*loaded["a"], *loaded["b"], loaded["step"]}
    return step


class Interruption:
    """Runs `action` once, just before the first read or listing for which `is_due` is true."""

    def __init__(self, patch, place, is_due, action):
        self.happened = False
        kind, entered = type(place.store), itertools.count()

        def watch(call):
            def watched(store, *key):
                if not self.happened and is_due(*key) and not next(entered):
                    self.happened = True
                    action()
                return call(store, *key)

            return watched

        patch.setattr(kind, "is_folder", False)  # or the kernel would open the chunks itself
        for name in ("open", "entries"):
            patch.setattr(kind, name, watch(getattr(kind, name)))


READS = {
    "latest": lambda runs: runs.latest(),
    "steps": lambda runs: runs.steps()[-1],
    "load": lambda runs: step_of(runs.load()),
    "load into": lambda runs: step_of(runs.load(state(-1), select=iter(["a", "b", "step"]))),
}


@pytest.mark.filterwarnings("ignore:.*left files")
@pytest.mark.parametrize("leftovers", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("read", READS)
def test_a_trainer_that_moves_on_at_any_read(place, monkeypatch, read, leftovers):
    def is_interrupted(run, at):
        trainer, calls = run.manager(keep_last=1, keep_every=1000), itertools.count()
        trainer.save(0, {})  # kept for good, so that falling back on it would show
        trainer.save(1, state(1))
        if leftovers:
            (run / "1").put("config.json", b"{}")
        with monkeypatch.context() as patch:
            interruption = Interruption(
                patch, run, lambda *_: next(calls) == at, lambda: trainer.save(2, state(2))
            )
            assert READS[read](run.manager()) in (1, 2)
        return interruption.happened

    assert next(at for at in range(50) if not is_interrupted(place / str(at), at)) >= 2


def test_a_step_that_commits_in_a_folder_already_listed(s3, monkeypatch):
    runs = s3.manager()
    for step in (1, 2):
        runs.save(step, state(step))
    root = (s3 / "2").store.get("zarr.json", 1 << 20)
    (s3 / "2").store.delete(["zarr.json"])

    def commit_and_delete():
        (s3 / "2").put("zarr.json", root)
        (s3 / "1").store.delete(["zarr.json"])

    roots = itertools.count()
    Interruption(monkeypatch, s3, lambda *key: key and next(roots) == 1, commit_and_delete)
    assert runs.latest() == 2


def train(place, stop):
    runs = place.manager(keep_last=1)
    for step in itertools.count(1):
        runs.save(step, state(step))
        if stop.poll():
            return


def test_a_reader_beside_a_training_process(place):
    runs, (ours, theirs) = place.manager(), context.Pipe()
    runs.save(0, state(0))
    trainer = context.Process(target=train, args=(place, theirs))
    trainer.start()
    try:
        seen, deadline = [0], time.monotonic() + 120
        while seen[-1] < 20:
            assert trainer.is_alive() and time.monotonic() < deadline
            seen += [read(runs) for read in READS.values()]
    finally:
        ours.send(None)
        trainer.join()
    assert seen == sorted(seen)


def at_a_chunk(monkeypatch, folder, action):
    """Act when a load has read `a`, and comes to `b`."""
    place = Place(str(folder), None)
    return Interruption(monkeypatch, place, lambda *key: key == ("b/c.0",), action)


def test_a_step_given_by_number_is_never_swapped(path, monkeypatch):
    runs = zshard.CheckpointManager(path, keep_last=1)
    runs.save(1, state(1))
    at_a_chunk(monkeypatch, path, lambda: runs.save(2, state(2)))
    with pytest.raises(zshard.CorruptCheckpointError):
        runs.load(step=1)


def test_a_step_that_is_overwritten_in_mid_read_is_read_again(path, monkeypatch):
    runs = zshard.CheckpointManager(path)
    runs.save(1, state(1))
    at_a_chunk(monkeypatch, path, lambda: runs.save(1, state(7), overwrite=True))
    assert step_of(runs.load(state(0))) == 7


def test_a_newer_step_that_would_leave_old_values_is_refused(path, monkeypatch):
    runs = zshard.CheckpointManager(path, keep_last=1)
    runs.save(1, state(1))
    at_a_chunk(monkeypatch, path, lambda: runs.save(2, {"b": np.full(3, 2), "step": 2}))
    with pytest.raises(zshard.CheckpointNotFoundError, match="step 2 would not replace all"):
        runs.load(state(0), strict=False)


def test_a_load_never_goes_back_to_an_older_step(path, monkeypatch):
    runs = zshard.CheckpointManager(path)
    for step in (1, 2):
        runs.save(step, state(step))
    at_a_chunk(monkeypatch, path, lambda: (path / "2").rename(path / "removed"))
    with pytest.raises(zshard.CheckpointNotFoundError, match="no later step"):
        runs.load()


def test_a_load_that_cannot_keep_up_says_so(path, monkeypatch):
    runs = zshard.CheckpointManager(path, keep_last=1)
    runs.save(1, state(1))
    monkeypatch.setattr(latest, "PATIENCE_SECONDS", 0)
    at_a_chunk(monkeypatch, path, lambda: runs.save(2, state(2)))
    with pytest.raises(zshard.CheckpointNotFoundError, match="raise keep_last"):
        runs.load()


def test_a_damaged_chunk_in_the_latest_step_is_an_error(path):
    runs = zshard.CheckpointManager(path)
    for step in (1, 2):
        runs.save(step, state(step))
    flip_bit(path / "2/b/c.0", 3)
    with pytest.raises(zshard.CorruptCheckpointError, match="2/b/c.0"):
        runs.load()


def test_weights_that_a_deletion_left_do_not_pass_for_the_step(path, monkeypatch):
    runs = zshard.CheckpointManager(path, keep_last=1)
    runs.save(1, state(1))
    torch.save({"step": torch.zeros(1)}, path / "1/pytorch_model.bin")
    roots = itertools.count()
    place = Place(str(path), None)
    Interruption(
        monkeypatch, place, lambda *key: key and next(roots) == 1, lambda: runs.save(2, state(2))
    )
    with pytest.warns(zshard.ZshardWarning, match="left files"):
        assert step_of(runs.load()) == 2


def follow_on_two_ranks(rank, folder):
    runs = zshard.CheckpointManager(folder / str(rank), keep_last=1)
    runs.save(1, state(1), collective=False)
    open_file, moved = LocalStore.open, []

    def move_on_once(store, key):
        if key == "b/c.0" and not moved:
            moved.append(True)
            runs.save(2, state(2), collective=False)
        return open_file(store, key)

    LocalStore.open, LocalStore.is_folder = move_on_once, False
    with pytest.warns(zshard.ZshardWarning, match="Other ranks may have loaded another"):
        return step_of(runs.load())


def test_a_rank_that_moves_on_warns_that_others_may_not_have(tmp_path):
    assert run_ranks(2, follow_on_two_ranks, tmp_path, backend="fake") == [2, 2]
