"""delete removes a checkpoint, sound or not, and nothing else."""

import os
import shutil
import warnings

import numpy as np
import pytest
import zarr

import zshard
from tests import faults
from tests.storage.test_crashes import at_every_step, attempt, killed_at
from tests.support import Place, files_in, in_shards, noise
from zshard.formats.native.deleting import delete_checkpoint
from zshard.formats.native.ownership import CHECKPOINT
from zshard.spec.manifest import encode_document
from zshard.storage.commit import lease

pytestmark = pytest.mark.usefixtures("quick_leases")
LAYOUTS = pytest.mark.parametrize("layout", ["plain", "packed"])
STATE = {
    "model": {"even": in_shards(noise((4, 2)), [2]), "uneven": in_shards(noise((7,)), [1, 5])},
    "scalar": np.array(1.0),
    "own": zshard.PerRank(np.ones(2)),
}


def delete(place):
    zshard.delete(place.url, storage_options=place.options)


def damage_manifest(place):
    place.put("zarr.json", place.store.get("zarr.json", 1 << 20).replace(b'"tree"', b'"tref"'))


@LAYOUTS
def test_a_checkpoint_goes_and_its_neighbour_stays(place, layout):
    for name in ("1", "10"):
        (place / name).save(STATE, layout=layout, files={"docs/a.txt": b"a"})
    delete(place / "1")
    assert {key.partition("/")[0] for key in place.files()} == {"10"}
    assert place.store.entries() == (["10"], [])
    assert (place / "10").open().verify().ok
    with pytest.raises(zshard.CheckpointNotFoundError, match="there is no checkpoint at"):
        delete(place / "1")
    assert delete_checkpoint((place / "1").store) == []


@LAYOUTS
@pytest.mark.parametrize("manifest", ["sound", "changed", "emptied", "missing"])
def test_only_files_that_are_zshards_for_certain_go(place, layout, manifest):
    place /= "ckpt"
    place.save(STATE, layout=layout, files={"config.json": b"{}"})
    (place / "ema").save(STATE)
    theirs = {"notes.txt": b"", "model/even/c.2.0": b"", "logs/zarr.json": b"{}", "logs/c.0": b""}
    for key, data in theirs.items():
        place.put(key, data)
    left = [*theirs, *(f"ema/{key}" for key in (place / "ema").files())]
    if manifest == "changed":
        damage_manifest(place)
    elif manifest != "sound":
        place.put("zarr.json", b"") if manifest == "emptied" else place.store.delete(["zarr.json"])
        left.append("config.json")  # only the manifest could have said whose it is
    with pytest.warns(zshard.ZshardWarning, match="left files that zshard did not write"):
        delete(place)
    assert place.files() == sorted(left)


@pytest.mark.parametrize("kept", [slice(50), slice(50, None)])
def test_either_end_of_a_manifest_tells_it_from_another_file(path, kept):
    zshard.save_sharded(path, {"step": 1})
    (path / "zarr.json").write_bytes((path / "zarr.json").read_bytes()[kept])
    zshard.delete(path)
    assert not path.exists()


def test_a_damaged_manifest_does_not_vouch_for_an_edited_file(path):
    place = Place(str(path), None)
    place.save(STATE, files={"a.json": b"1", "é.json": b"1"})
    place.put("a.json", b"2")
    damage_manifest(place)
    assert delete_checkpoint(place.store) == ["a.json"]


@LAYOUTS
def test_an_overwrite_replaces_a_damaged_manifest_but_no_other_file(path, layout):
    place = Place(str(path), None)
    place.save(STATE, layout=layout, files={"config.json": b"{}"})
    damage_manifest(place)
    with pytest.raises(zshard.CheckpointExistsError, match="pass overwrite=True"):
        place.save({"step": 2})
    place.put("notes.txt", b"mine")
    with pytest.raises(zshard.CheckpointExistsError, match=r"did not write, such as 'notes\.txt',"):
        place.save({"step": 2}, overwrite=True)
    place.store.delete(["notes.txt"])
    place.save({"step": 2}, overwrite=True)
    assert list(files_in(path.parent)) == ["checkpoint/zarr.json"]
    assert place.load() == {"step": 2}


def test_all_else_is_refused_and_untouched(tmp_path):
    for layout in ("plain", "packed"):
        zshard.save_sharded(tmp_path / layout, STATE, layout=layout)
    zshard.CheckpointManager(tmp_path / "run").save(5, STATE)
    zshard.export(tmp_path / "plain", tmp_path / "export", select="model")
    zarr.open_group(tmp_path / "zarr", mode="w").create_array("w", data=np.ones(2))
    shutil.copytree(tmp_path / "zarr", tmp_path / "broken zarr")
    (tmp_path / "broken zarr/zarr.json").write_text('{"zarr_format": 3')
    for name, attrs in {"named": {"zshard": "0.1"}, "id": {"save_id": 1, "checksum": 2}}.items():
        zarr.open_group(tmp_path / name, mode="w", attributes=attrs)
    ours = zarr.open_array(tmp_path / "plain/scalar")
    zarr.create_array(tmp_path / "derived/w", data=np.ones(2), attributes=dict(ours.attrs))
    shutil.copytree(tmp_path / "plain", tmp_path / "newer")
    (tmp_path / "newer/zarr.json").write_bytes(encode_document({"save_id": "0" * 32}, version=99))
    shutil.copytree(tmp_path / "plain", tmp_path / "holed")
    (tmp_path / "holed/model/zarr.json").unlink()
    (tmp_path / "link").symlink_to("plain")
    (tmp_path / "empty").mkdir()
    inside = [*tmp_path.glob("p*/_zshard-*"), *tmp_path.glob("p*/_zshard-*/rank.0")]
    inside += ["plain/model", "plain/model/even", "plain/zarr.json", "holed/model"]
    refusals = {
        "run": "holds steps such as '5'",
        "export": "not a zshard checkpoint",
        "export/model.safetensors": "not a zshard checkpoint",
        "zarr": "not a zshard checkpoint",
        "derived": "not a zshard checkpoint",
        "newer": "format version 99",
        "link": "is a link to",
        **dict.fromkeys(inside, "lies inside the checkpoint '.*/(plain|packed|holed)',"),
    }
    before = files_in(tmp_path)
    for name, message in refusals.items():
        with pytest.raises(zshard.UnsupportedValueError, match=message):
            zshard.delete(tmp_path / name)
    for spelling in (f"{tmp_path}/link/", f"file://{tmp_path}/link"):
        with pytest.raises(zshard.UnsupportedValueError, match="is a link to"):
            zshard.delete(spelling)
    for name in ("empty", "absent/below"):
        with pytest.raises(zshard.CheckpointNotFoundError):
            zshard.delete(tmp_path / name)
    for name in ("broken zarr", "named", "id", "newer", *inside[2:4]):
        reason = "lies inside the checkpoint" if name in inside else "cannot tell which files"
        with pytest.raises(zshard.CheckpointExistsError, match=reason):
            zshard.save_sharded(tmp_path / name, {}, overwrite=True)
    for name in ("broken zarr", "named", "id"):
        with pytest.raises(zshard.CheckpointExistsError, match="cannot tell which files"):
            zshard.delete(tmp_path / name)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("damaged", [False, True])
def test_a_link_in_a_checkpoint_is_not_followed(tmp_path, path, damaged):
    zshard.save_sharded(path, STATE)
    (path / "model").rename(tmp_path / "moved")
    (path / "model").symlink_to(tmp_path / "moved")
    before, place = files_in(tmp_path / "moved"), Place(str(path), None)
    if damaged:
        damage_manifest(place)
    assert delete_checkpoint(place.store) == ["model"]
    assert files_in(tmp_path / "moved") == before


def test_a_save_in_progress_is_spared_and_a_dead_one_is_cleared(place, tmp_path, monkeypatch):
    zshard.save_sharded(tmp_path / ".model", STATE)
    files = files_in(tmp_path / ".model")
    shutil.rmtree(tmp_path / ".model")
    target = (place / "ckpt").store
    save = target.commits.begin(CHECKPOINT, False, files.pop("zarr.json"), job="0" * 16)
    for key, data in files.items():
        save.store.put(key, data)
    with monkeypatch.context() as patching:
        patching.setattr(lease, "DEAD_SECONDS", 30)
        with pytest.raises(zshard.CheckpointExistsError, match="another job is writing"):
            delete(place / "ckpt")
    assert set(files) <= set(save.store.files())
    save.suspend(writers_stopped=False)
    delete(place / "ckpt")
    assert place.store.entries() == ([], [])


def test_half_an_export_is_not_made_to_look_whole(path):
    path.mkdir()
    save = Place(str(path), None).store.commits.begin(CHECKPOINT, False, b'{"weight_map": {}}')
    save.store.put("model.safetensors", b"half")
    save.suspend()
    before = files_in(path)
    with pytest.raises(zshard.UnsupportedValueError, match="not a zshard checkpoint"):
        zshard.delete(path)
    assert files_in(path) == before


@pytest.mark.parametrize("mount", [faults.as_gcsfuse, faults.as_mountpoint_s3])
def test_on_a_mounted_bucket(tmp_path, path, monkeypatch, mount):
    mount(monkeypatch.setattr)
    zshard.save_sharded(path, STATE)
    zshard.delete(path)
    assert os.listdir(tmp_path) == []


class Deletion:
    foreign = ()

    def __init__(self, place, layout):
        self.place, self.target, self.layout = place, place / "ckpt", layout

    def prepare(self):
        self.target.save({"w": np.ones(2)}, layout=self.layout)

    def act(self):
        delete(self.target)

    def is_whole(self):
        return self.target.open().verify().ok

    def check(self, succeeded):
        """Whole or absent, and a second deletion finishes the first."""
        is_there = self.target.store.has("zarr.json")
        if is_there:
            assert not succeeded
            assert self.is_whole()
        else:
            with pytest.raises(zshard.CheckpointNotFoundError):
                self.target.open()
        with warnings.catch_warnings(action="ignore"):
            assert delete_checkpoint(self.target.store) in ([], list(self.foreign))
        assert self.place.files() == [f"ckpt/{key}" for key in self.foreign]
        return is_there


class DamagedAmongNotes(Deletion):
    """It is deleted in place, and the marks that tell its files go with them."""

    foreign = ("notes.txt",)

    def prepare(self):
        super().prepare()
        damage_manifest(self.target)
        self.target.put("notes.txt", b"mine")
        self.files = set(self.target.files())

    def is_whole(self):
        return self.files <= set(self.target.files())


def failed_at(scenario, at):
    with pytest.MonkeyPatch.context() as patching:
        return attempt(scenario, faults.Fault("error", at), patching.setattr)


@pytest.mark.parametrize("trial", [killed_at, failed_at])
@pytest.mark.parametrize("kind", [Deletion, DamagedAmongNotes])
def test_a_fault_at_every_step_of_a_deletion(tmp_path, kind, trial):
    assert at_every_step(kind, Place(str(tmp_path), None), "plain", trial) == {True, False}


@pytest.mark.slow
def test_a_kill_at_every_step_of_a_deletion_on_s3(s3):
    assert at_every_step(DamagedAmongNotes, s3, "plain", killed_at) == {True, False}
