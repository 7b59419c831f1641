"""The commands that take a run's folder."""

import errno
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

import zshard
from tests.support import ROOT, Place, assert_same, files_in, flip_bit, noise
from tests.web import Site
from zshard.browse import verify
from zshard.formats.native.ownership import CHECKPOINT
from zshard.storage.commit.workspace import Workspace
from zshard.storage.local import LocalStore

FROZEN = noise((256, 256))
LOSSES = {5: 3.0, 10: 1.0, 20: float("nan"), 100: 2.0}


def state_at(step):
    return {"frozen": FROZEN, "tuned": np.full(4, step), "step": step}


def save_run(place, **options):
    manager = place.manager(incremental=True)
    for step, loss in LOSSES.items():
        manager.save(step, state_at(step), metrics={"loss": loss}, **options)
    return place


@pytest.fixture
def run(tmp_path):
    return save_run(Place(str(tmp_path / "run"), None))


@pytest.fixture
def begin_save(run):
    """Starts a save that never ends."""
    attempts = []

    def begin(place):
        draft = Path(run.url, "5/zarr.json").read_bytes()
        attempts.append(place.store.commits.begin(CHECKPOINT, False, draft))

    yield begin
    for attempt in attempts:
        attempt.abort()


def size_of(*folders):
    files = [
        file.stat() for folder in folders for file in Path(folder).rglob("*") if file.is_file()
    ]
    return sum({file.st_ino: file.st_size for file in files}.values())


def test_ls_shows_every_step_in_its_state(command, place, begin_save):
    run = save_run(place / "steps", layout="packed")
    (run / 10).put("zarr.json", b"{")
    (run / 20).store.delete(["zarr.json"])
    (run / 300).put("notes.txt", b"not zshard's")
    begin_save(run / 200)

    report = command(f"ls {run.url} --json", place=run)

    rows = {row["step"]: row for row in report["checkpoints"]}
    assert [(step, row["state"]) for step, row in rows.items()] == [
        (5, "committed"),
        (10, "damaged"),
        (20, "damaged"),
        (100, "committed"),
        (200, "unfinished"),
    ]
    assert report["latest"] == run.manager().latest() == 100
    saved = datetime.fromisoformat(rows[100].pop("saved"))
    assert abs(datetime.now(UTC) - saved).total_seconds() < 3600
    assert rows[100] == {
        "name": "100",
        "step": 100,
        "state": "committed",
        "reason": None,
        "latest": True,
        "bytes": FROZEN.nbytes + 32,
        "tensors": 2,
        "world_size": 1,
        "format": "zshard, packed",
        "layout": "packed",
        "metrics": {"loss": 2.0},
    }
    text = command(f"ls {run.url}", place=run)
    assert "2 steps, 2 damaged, 1 unfinished" in text and "loss=2   latest" in text


def test_ls_dates_a_step_by_its_own_manifest(command, run):
    os.utime("run/100/zarr.json", (86400, 86400))
    assert command("ls run/100 --json")["checkpoints"][0]["saved"] == "1970-01-02T00:00:00+00:00"


def test_ls_takes_any_folder_of_checkpoints(command, run):
    for name in ("epoch-10", "epoch-9", "\x1b[2J"):
        zshard.save_sharded(name, {"0": {"w": np.ones(2)}})
    zshard.CheckpointManager("run").save(200, {}, metrics={"\x1b[0m": 1})
    assert r"\x1b[0m=1" in command("ls run")
    zshard.export("run/5", "hf")
    Path("logs").mkdir()

    def rows(path):
        found = command(f"ls {path} --json")["checkpoints"]
        return [(row["name"], row["format"] or row["state"]) for row in found]

    plain = [(name, "zshard, plain") for name in ("\x1b[2J", "epoch-9", "epoch-10")]
    assert rows(".") == [*plain, ("hf", "safetensors"), ("run", "run")]
    assert "4 checkpoints, 1 run" in command("ls .")
    assert (rows("epoch-9"), rows("hf")) == ([(".", "zshard, plain")], [(".", "safetensors")])
    assert [name for name, _ in rows(ROOT / "tests/fixtures/deepspeed/zero1-fp32")] == [
        "global_step3"
    ]
    assert "no checkpoint" in command("ls logs", 2)


def test_du_counts_shared_files_once_and_knows_what_a_deletion_frees(command, run):
    Path("run/log.txt").write_text("12345")
    total, whole_step = size_of("run"), size_of("run/10")
    os.symlink("10", "run/best")
    report = command("du run run/10 run/log.txt --json")
    whole, one, log = report["paths"]
    assert report["bytes"] == whole["bytes"] == whole["bytes_freed"] == total < 1.2 * whole_step
    assert [each["step"] for each in whole["steps"]] == list(LOSSES)
    assert whole["steps"][1] == {"step": 10, "bytes": whole_step, "bytes_freed": one["bytes_freed"]}
    assert (one["bytes"], log["bytes"]) == (whole_step, 5)
    shutil.rmtree("run/10")
    assert one["bytes_freed"] == total - size_of("run")

    text = command("du nowhere run/", 2)
    assert "no checkpoint" in text and "run/100" in text


def test_du_on_an_object_store_where_nothing_is_shared(command, s3):
    save_run(s3).put("log.txt", b"12345")
    report = command(f"du {s3.url} --json", place=s3)
    steps = report["paths"][0]["steps"]
    assert report["bytes"] == sum(each["bytes_freed"] for each in steps) + 5 > 4 * FROZEN.nbytes
    assert steps[0]["bytes"] == (s3 / 5).open().stored_bytes


def test_inspect_shows_the_latest_step(command, run):
    assert "step 100, the latest of 4" in command("inspect run")
    report = command("inspect run --json")
    assert (report["steps"], report["values"]) == (list(LOSSES), {"step": 100})


def test_a_folder_that_opens_as_a_checkpoint_still_does(command, run):
    zshard.export("run/5", "hf")
    shutil.copytree("hf", "run", dirs_exist_ok=True)
    assert "steps that it also holds are passed over" in command("verify run")
    assert command("ls run --json")["latest"] == 100


@pytest.mark.parametrize("folder", ["deepspeed/zero1-fp32", "megatron/0.16"])
def test_other_trainers_runs_open_as_their_newest_checkpoint(command, folder):
    path = ROOT / "tests/fixtures" / folder
    assert command(f"inspect {path} --json")["path"] == zshard.open(path).path != str(path)
    assert command(f"verify {path} --json")["ok"]


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_verify_reads_shared_files_once_and_names_every_damaged_step(command, tmp_path, layout):
    run = save_run(Place(str(tmp_path / "run"), None), layout=layout)

    def file_of(step):
        return Path(run.url, str(step), (run / step).open()["frozen"]._array.locate((0, 0))[0].key)

    report = command("verify run --json")
    assert report["steps"] == list(LOSSES)
    assert FROZEN.nbytes < report["bytes_checked"] <= 2 * FROZEN.nbytes + 4 * 32

    data = file_of(20).read_bytes()  # a file of its own, among steps that share a sound one
    file_of(20).unlink()
    file_of(20).write_bytes(data)
    flip_bit(file_of(20), 100)
    assert list(command("verify run --json", 1)["damaged"]) == ["20/frozen"]

    flip_bit(file_of(100), 100)
    Path("run/5/zarr.json").write_text("{")
    report = command("verify run --json", 1)
    assert list(report["damaged"]) == ["5/(metadata)", "10/frozen", "20/frozen", "100/frozen"]
    assert "Damaged: 4 of 4 steps" in command("verify run", 1)


def test_verify_tells_a_lost_manifest_from_an_unfinished_save(command, run, begin_save, where):
    begin_save(run / 200)
    Path("run/10/zarr.json").unlink()
    flag = f" --scheduler {where['client'].scheduler.address}" if where else ""
    report = command("verify run --json" + flag, 1)
    assert (report["damaged_steps"], report["skipped_steps"]) == ([10], [200])


def test_a_step_that_its_trainer_deletes_meanwhile_is_not_damage(command, run, monkeypatch):
    def delete_and_verify(contents, *rest, real=verify.verify):
        if contents.store.url.endswith("/10"):
            zshard.delete("run/10")
        return real(contents, *rest)

    monkeypatch.setattr(verify, "verify", delete_and_verify)
    assert command("verify run --json")["steps"] == [5, 20, 100]


def test_cp_copies_one_checkpoint(command, run, where):
    flag = f" --scheduler {where['client'].scheduler.address}" if where else ""
    assert "Wrote" in command("cp run/5 copy" + flag)
    assert files_in("copy") == files_in("run/5")
    assert "--overwrite" in command("cp run/10 copy", 2)
    assert command("cp run/10 copy --overwrite --json" + flag)["values"] == {"step": 10}
    assert "is a run's folder" in command("cp copy run", 2)
    assert "is one checkpoint" in command("cp run copy --overwrite", 2)
    before = files_in("run")
    assert "lies inside" in command("cp run run/5/backup", 2)
    assert files_in("run") == before


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_cp_keeps_the_files_of_a_run_shared(command, tmp_path, layout, where):
    save_run(Place(str(tmp_path / "run"), None), layout=layout)
    command(
        "cp run backup" + (f" --scheduler {where['client'].scheduler.address}" if where else "")
    )
    assert files_in("backup") == files_in("run")
    assert size_of("run", "backup") == 2 * size_of("run")  # and none with the source
    command("rm backup/100 backup/10")
    command("cp run backup")
    command("verify backup")


def test_cp_says_where_a_failed_copy_has_left_its_files(command, run, monkeypatch):
    def batch(self, **_):
        raise zshard.StorageError("the disk is full")

    monkeypatch.setattr(LocalStore, "batch", batch)
    assert "note: What has arrived stays in" in command("cp run/5 copy", 3)


def test_a_step_without_its_manifest_is_damage_even_if_it_is_the_only_one(command, run):
    Path("run/10/zarr.json").unlink()
    assert command("cp run backup --json", 3)["failed_steps"] == [10]
    command("rm run/5 run/20 run/100")
    assert command("verify run --json", 1)["damaged_steps"] == [10]
    assert "has a manifest any more" in command("inspect run", 3)


def test_cp_copies_a_run_and_goes_on_after_a_damaged_step(command, run, s3):
    flags = " ".join(f"--dst-storage-option {key}={value}" for key, value in s3.options.items())
    Path("run/log.txt").write_text("mine")
    flip_bit(Path("run/20/tuned/c.0"), 0)
    text = command(f"cp run {s3.url} {flags}", 3)
    assert "step 20 was not copied" in text and "'log.txt'" in text
    assert s3.manager().steps() == [5, 10, 100]
    flip_bit(Path("run/20/tuned/c.0"), 0)
    assert command(f"cp run {s3.url} {flags} --json")["steps"] == list(LOSSES)
    assert_same((s3 / 20).load(), state_at(20))


def test_rm_deletes_what_it_can_and_only_what_is_zshards(command, place):
    run = save_run(place / "run")
    (run / 10).put("notes.txt", b"mine")
    (run / 20).put("zarr.json", b"{")
    assert "zshard prune" in command(f"rm {run.url}", 2, run)
    assert run.manager().steps() == list(LOSSES)
    paths = " ".join((run / step).url for step in (5, 6, 10, 20))
    text = command(f"rm {paths}", 2, run)
    assert "Deleted 3 checkpoints" in text and "no checkpoint" in text and "'notes.txt'" in text
    assert [key for key in run.files() if not key.startswith("100/")] == ["10/notes.txt"]
    assert_same((run / 100).load(), state_at(100))


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("--keep-last 2", [20, 100]),
        ("--keep-last 1 --keep-every 10", [10, 20, 100]),
        ("--keep-best 1 --metric loss", [10, 100]),
        ("--keep-last 1 --keep-best 1 --metric loss --mode max", [5, 100]),
    ],
)
def test_a_dry_run_lists_exactly_what_prune_then_deletes(command, run, begin_save, rules, kept):
    begin_save(run / 200)
    before = files_in("run")
    planned = command(f"prune run {rules} --dry-run --json")
    assert f"Would delete {4 - len(kept)} of 4 steps" in command(f"prune run {rules} --dry-run")
    assert files_in("run") == before
    assert command(f"prune run {rules} --json") == planned | {"dry_run": False}
    assert run.manager().steps() == planned["kept"] == kept
    assert sorted(planned["deleted"] + kept) == list(LOSSES)


def test_prune_on_an_object_store(command, s3):
    save_run(s3)
    assert command(f"prune {s3.url} --keep-last 1 --json", place=s3)["deleted"] == [5, 10, 20]
    assert {key.split("/")[0] for key in s3.files()} == {"100"}


def test_prune_deletes_nothing_on_doubtful_rules(command, run):
    before = files_in("run")
    for arguments, message in {
        "run": "say which steps to keep",
        "run --keep-last 0": "--keep-last takes a whole number from 1",
        "run --keep-every 10": "--keep-every needs --keep-last",
        "run --keep-best 1": "--keep-best needs --metric",
        "run --keep-last 1 --metric loss": "--metric needs --keep-best",
        "run --keep-last 1 --mode max": "--mode needs --keep-best",
        "run --keep-best 1 --metric los": "nearest: 'loss'",
        "run/5 --keep-last 1": "not a run's folder",
    }.items():
        assert message in command(f"prune {arguments}", 2)
    assert files_in("run") == before


def test_prune_fails_if_a_step_stays_that_should_have_gone(command, run, monkeypatch):
    def take(self, path, real=Workspace.take):
        if path.endswith("/10"):
            raise OSError(errno.EIO, "Input/output error")
        return real(self, path)

    monkeypatch.setattr(Workspace, "take", take)
    assert command("prune run --keep-last 1 --json", 3)["kept"] == [10, 100]


def test_commands_read_a_web_server_and_refuse_to_change_it(command, tmp_path):
    with Site(tmp_path / "www") as site:
        zshard.save_sharded("www/run/1", {"w": np.ones(2)})
        step = f"{site.url}/run/1"
        for line in ("inspect {}", "ls {}", "stats {}", "cp {} copy", "average {} copy -o mean"):
            command(line.format(step))
        assert command(f"diff {step} mean --json")["equal"]
        assert command(f"du {step} --json")["bytes"] == command("du www/run/1 --json")["bytes"]
        for line in ("rm {}", "prune {} --keep-last 1", "cp www/run {}", "average copy -o {}"):
            assert "is read-only" in command(line.format(f"{site.url}/run"), 2)
