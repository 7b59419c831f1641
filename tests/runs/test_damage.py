"""Falling back from damaged steps, saving them again, and deleting steps."""

import logging
import os
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import zshard
from tests.ranks import run_ranks
from tests.runs.test_readers import at_a_chunk, state, step_of
from tests.runs.test_retention import SPOILERS
from tests.support import Place, flip_bit
from zshard import CheckpointManager, CorruptCheckpointError, ZshardWarning
from zshard.formats.native.array import StoredArray
from zshard.storage import waiting


def saved(runs, *steps, **options):
    for step in steps:
        runs.save(step, state(step), **options)
    return runs


def rewrite(place, key, change):
    data = place.store.get(key, 1 << 20)
    place.store.delete([key])
    place.put(key, change(data))


def flipped(data):
    return bytes([data[0] ^ 1]) + data[1:]


def chunk_of(place):
    return next(key for key in place.files() if key == "b/c.0" or "/pack." in key)


DAMAGE = {
    "chunk": lambda place: rewrite(place, chunk_of(place), flipped),
    "no chunk": lambda place: place.store.delete([chunk_of(place)]),
    "manifest": lambda place: rewrite(place, "zarr.json", lambda data: data[:50]),
    "no manifest": lambda place: place.store.delete(["zarr.json"]),
}


@pytest.mark.parametrize("layout", ["plain", "packed"])
@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_step_is_passed_over_and_can_be_saved_again(place, how, layout):
    saved(place.manager(), 1, 2, layout=layout)
    DAMAGE[how](place / "2")
    with pytest.warns(ZshardWarning, match="back to step 1 .*\n  step 2: .*/2"):
        assert step_of(place.manager().load(state(0), fallback=True)) == 1
    runs = place.manager()  # as in a new process, which knows of no damage
    (runs.save if layout == "plain" else runs.save_async)(2, state(7))
    runs.wait()
    assert step_of(runs.load(fallback=True)) == 7
    with pytest.raises(zshard.CheckpointExistsError):
        runs.save(2, state(8))


def test_overwrite_replaces_a_damaged_step_on_any_store(place):
    runs = saved(place.manager(), 1)
    DAMAGE["chunk"](place / "1")
    runs.save(1, state(7), overwrite=True)
    assert step_of(runs.load()) == 7


@pytest.mark.parametrize("how", ["forbidden", "newer"])
def test_what_is_not_damage_is_neither_passed_over_nor_replaced(path, monkeypatch, how):
    runs = saved(CheckpointManager(path), 1, 2)
    root = (path / "2/zarr.json").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(zshard.storage.local.LocalStore, "is_folder", False)
        SPOILERS[how](path / ("2" if how == "newer" else "2/b"), patch)
        with pytest.raises((zshard.StorageError, zshard.UnsupportedValueError)):
            runs.load(fallback=True)
        with pytest.raises((zshard.StorageError, zshard.CheckpointExistsError)):
            runs.save(2, state(7))
    (path / "2/zarr.json").write_bytes(root)
    assert step_of(runs.load()) == 2


@pytest.mark.parametrize("lasts", [True, False])
def test_an_io_error_is_damage_if_it_lasts(path, monkeypatch, lasts):
    runs = saved(CheckpointManager(path), 1, 2)
    monkeypatch.setattr(zshard.storage.local.LocalStore, "is_folder", False)
    with monkeypatch.context() as patch:
        SPOILERS["I/O error"](path / "2/b/c.0", patch)
        monkeypatch.setattr(waiting, "wait", lambda _: lasts or patch.undo())
        if not lasts:
            assert step_of(runs.load(fallback=True)) == 2
            return
        with pytest.raises(zshard.StorageError, match="cannot tell whether it is damaged"):
            runs.save(2, state(7))
        with pytest.warns(ZshardWarning, match="back to step 1 .*\n.*Input/output error"):
            assert step_of(runs.load(fallback=True)) == 1
        runs.save(2, state(7), layout="packed")
    assert step_of(runs.load()) == 7


def test_damage_that_steps_share_is_found_again_by_one_chunk(path, monkeypatch, caplog):
    runs = saved(CheckpointManager(path, incremental=True), 1)
    for step in (2, 3, 4):
        runs.save(step, state(2))
    flip_bit(path / "4/b/c.0", 0)
    checked, verify = [], StoredArray.verify
    monkeypatch.setattr(
        StoredArray, "verify", lambda a, *rest: checked.append(a.name) or verify(a, *rest)
    )
    with pytest.warns(ZshardWarning, match="back to step 1"):
        runs.load(fallback=True)
    assert "".join(checked) == "ab" + "b" + "b" + "bab"
    checked.clear()
    runs.save(2, state(7))
    assert checked == ["b"]
    assert "deleting step 2 to save it again" in caplog.text


def test_an_edited_file_is_no_reason_to_fall_back_or_to_replace(path):
    runs = saved(CheckpointManager(path), 1, 2, files={"config.json": "{}"})
    (path / "2/config.json").write_text("edited")
    with pytest.raises(zshard.CheckpointExistsError):
        runs.save(2, state(7))
    assert step_of(runs.load(fallback=True)) == 2


def test_a_damaged_step_with_a_foreign_file_or_behind_a_link_is_left_whole(path):
    runs = saved(CheckpointManager(path), 1)
    flip_bit(path / "1/b/c.0", 0)
    (path / "2").symlink_to("1")
    with pytest.raises(zshard.CheckpointExistsError):
        runs.save(2, state(2))
    (path / "1/notes.txt").write_text("mine")
    with pytest.raises(zshard.CheckpointExistsError, match="notes.txt"):
        runs.save(1, state(2))
    assert runs.load(step=1, select="a")["a"][0] == 1


def test_a_state_that_does_not_fit_is_an_error(path):
    runs = saved(CheckpointManager(path), 1)
    runs.save(2, state(2) | {"a": np.zeros(9)})
    with pytest.raises(zshard.MismatchError):
        runs.load(state(0), fallback=True)


def test_nothing_of_a_damaged_step_reaches_the_state(path):
    runs = CheckpointManager(path)
    runs.save(1, {"b": np.full(2, 1), "step": 1})
    runs.save(2, state(2))
    flip_bit(path / "2/b/c.0", 0)
    with pytest.warns(ZshardWarning, match="falling back|checkpoint lacks 'a'"):
        loaded = runs.load(state(0), fallback=True, strict=False, resize="b")
    assert (list(loaded["a"]), list(loaded["b"]), loaded["step"]) == ([0, 0, 0], [1, 1, 0], 1)


def test_damage_in_a_large_value_counts(path):
    runs = saved(CheckpointManager(path), 1)
    runs.save(2, state(2) | {"log": "x" * 1_000_000})
    flip_bit(next(path.glob("2/_zshard-*/rank.0/zarr.json")), 500)
    with pytest.warns(ZshardWarning, match="rank.0"):
        assert step_of(runs.load(fallback=True)) == 1


@pytest.mark.parametrize("how", ["chunk", "no manifest"])
def test_a_run_with_no_sound_step_does_not_pass_for_a_new_one(path, how):
    runs, target = CheckpointManager(path), state(0)
    with pytest.raises(zshard.CheckpointNotFoundError, match="no step has been saved"):
        runs.load(target, fallback=True)
    for step in saved(runs, 1, 2).steps():
        DAMAGE[how](Place(runs.path(step), None))
    with pytest.raises(CorruptCheckpointError, match="every step.*\n  step 2.*\n  step 1"):
        runs.load(target, fallback=True)
    assert step_of(target) == 0


def test_a_given_step_is_where_the_search_starts(path):
    runs = saved(CheckpointManager(path), 0, 2, 4)
    assert step_of(runs.load(step=0, fallback=True)) == 0
    flip_bit(path / "2/b/c.0", 0)
    with pytest.warns(ZshardWarning, match="back to step 0"):
        assert step_of(runs.load(step=2, fallback=True)) == 0
    with pytest.raises(zshard.CheckpointNotFoundError, match="has no step 3"):
        runs.load(step=3, fallback=True)
    with pytest.raises(zshard.UnsupportedValueError, match="True or False"):
        runs.load(fallback="never")


def test_a_step_that_a_trainer_deletes_during_the_check_is_not_damaged(path, monkeypatch):
    runs = saved(CheckpointManager(path, keep_last=1, keep_every=100), 0, 1)
    assert not (interruption := at_a_chunk(monkeypatch, path, lambda: saved(runs, 2))).happened
    assert step_of(CheckpointManager(path).load(fallback=True)) == 2
    assert interruption.happened


def test_known_damage_takes_no_place_among_the_last_or_the_best_and_is_no_base(path):
    runs = CheckpointManager(path, keep_last=3, keep_best=1, metric="loss", incremental=True)
    for step, loss in {10: 3, 20: 2, 30: 1}.items():
        runs.save(step, state(step), metrics={"loss": loss})
    for step in (20, 30):
        flip_bit(path / f"{step}/b/c.0", 0)
    with pytest.warns(ZshardWarning, match="back to step 10"):
        runs.load(fallback=True)
    assert runs.best() == 10
    assert runs.save(25, state(10)).bytes_reused == 48
    assert saved(runs, 35).steps() == [10, 20, 25, 30, 35]
    assert saved(runs, 45, 55).steps() == [10, 20, 30, 35, 45, 55]
    with pytest.warns(ZshardWarning, match="later steps"):
        runs.save(30, state(30), metrics={"loss": 0})
    assert runs.best() == 30


@pytest.mark.parametrize("options", [{}, {"step": 2}])
def test_a_step_that_failed_to_load_does_not_push_out_a_sound_one(path, options):
    runs = saved(CheckpointManager(path, keep_last=2), 1, 2)
    flip_bit(path / "2/b/c.0", 0)
    with pytest.raises(CorruptCheckpointError):
        runs.load(**options)
    assert saved(runs, 3).steps() == [1, 2, 3]
    assert saved(runs, 4).steps() == [3, 4]


def test_delete(place):
    runs = saved(place.manager(), 1, 2, 3)
    runs.save_async(4, state(4))
    DAMAGE["manifest"](place / "1")
    DAMAGE["no manifest"](place / "2")
    (place / "3").put("notes.txt", b"mine")
    for step in (4, 1, 2, 9):
        runs.delete(step)
    with pytest.warns(ZshardWarning, match="left files .* 'notes.txt'"):
        runs.delete(3)
    assert place.files() == ["3/notes.txt"]
    with pytest.raises(zshard.UnsupportedValueError, match="whole number"):
        runs.delete("..")


def test_delete_takes_no_data_from_a_link_nor_a_newer_format(path):
    runs = saved(CheckpointManager(path), 1, 3)
    (path / "2").symlink_to("1")
    SPOILERS["newer"](path / "3", None)
    for step, message in {1: "holds the data of step 2", 2: "is a link", 3: "upgrade"}.items():
        with pytest.raises(zshard.ZshardError, match=message):
            runs.delete(step)
    assert (runs.steps(), step_of(runs.load(step=2))) == ([1, 2, 3], 1)


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def on_three_ranks(rank, folder, s3):
    mesh = init_device_mesh("cpu", (3,))

    def sharded(step):
        w = distribute_tensor(torch.full((6,), float(step)), mesh, [Shard(0)])
        return {"w": w, "own": zshard.PerRank(torch.full((1,), step + rank)), "step": step}

    def steps_in(loaded):
        return {*loaded["w"].to_local().tolist(), loaded["own"].value.item() - rank, loaded["step"]}

    runs = CheckpointManager(folder, metric="loss")
    for step in (1, 2, 3):
        loss = distribute_tensor(
            torch.tensor(float(-step if rank else step)), mesh, src_data_rank=None
        )
        runs.save(step, sharded(step), metrics={"loss": loss})
    assert runs.best() == 1
    if rank == 0:
        flip_bit(folder / "3/w/c.2", 0)
        flip_bit(next(folder.glob("2/_zshard-*/rank.1/**/c.0")), 0)
    dist.barrier()
    (logger := logging.getLogger("zshard")).addHandler(log := Lines())
    logger.setLevel(logging.INFO)
    for collective in (False, True):
        with pytest.warns(ZshardWarning, match="step 3: .*c.2.*\n  step 2: .*rank.1"):
            assert steps_in(runs.load(sharded(0), fallback=True, collective=collective)) == {1}
    lines = log.lines[:]
    runs.save_async(3, sharded(3))
    assert steps_in(runs.load(sharded(0), fallback=True)) == {3}
    with pytest.raises(zshard.MismatchError, match="same step= and fallback="):
        runs.load(fallback=rank == 1, collective=True)
    with pytest.raises(zshard.MismatchError):
        runs.load(sharded(0) | ({"extra": 0} if rank == 2 else {}), fallback=True)

    # Each rank has a copy of its own, and only one is damaged.
    own = saved(CheckpointManager(folder / "source"), 1, 2)
    for step in (1, 2):
        zshard.copy(own.path(step), folder / f"copy{rank}/{step}")
    if rank == 2:
        flip_bit(folder / "copy2/2/a/c.0", 0)
    with pytest.warns(ZshardWarning, match="copy2"):
        assert step_of(CheckpointManager(folder / f"copy{rank}").load(fallback=True)) == 1

    for runs, rounds in ((CheckpointManager(folder / "racing"), 20), (s3.manager(), 2)):
        for _ in range(rounds):
            saved(runs, 1).delete(1)
            assert runs.steps() == []
        saved(runs, 1)
        if rank == 2:
            runs.delete(1)
        dist.barrier()
        assert runs.steps() == []
    return lines


def test_ranks_fall_back_together_and_delete_together_or_alone(path, s3):
    first, *others = run_ranks(3, on_three_ranks, path, s3)
    assert (len(first), others) == (2, [[], []])
    assert re.fullmatch(r"loaded '.*/1': 16 B on the first of 3 ranks in [\d.]+ s", first[0])
    assert (os.listdir(path / "racing"), s3.files()) == ([], [])


@pytest.mark.parametrize("options", [{}, {"step": 1}, {"fallback": True}, {"collective": True}])
def test_a_load_logs_one_line(path, caplog, options):
    runs = saved(CheckpointManager(path), 1)
    with caplog.at_level(logging.INFO, "zshard"):
        runs.load(state(0), **options)
        with pytest.raises(zshard.MismatchError):
            runs.load({"absent": 0}, **options)
    (line,) = caplog.messages
    assert re.fullmatch(rf"loaded {re.escape(repr(runs.path(1)))}: 48 B in [\d.]+ s", line)


def test_the_log_counts_what_is_read_early(path, caplog):
    def linear():
        module = torch.nn.Linear(4, 4, bias=False)
        module.register_load_state_dict_pre_hook(lambda _, values, *rest: values["weight"].sum())
        return module

    zshard.save_sharded(path, linear())
    with caplog.at_level(logging.INFO, "zshard"):
        zshard.load_sharded(path, linear())
    assert ": 64 B in " in caplog.messages[-1]
