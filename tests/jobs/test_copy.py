"""copy is verbatim, verified, whole or absent, and resumes."""

import os
import re
import shutil
import time
import warnings
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import save_file

import zshard
from tests import faults
from tests.jobs.test_delete import LAYOUTS, failed_at
from tests.storage.test_crashes import at_every_step, killed_at
from tests.support import (
    ROOT,
    Place,
    assert_same,
    files_in,
    flip_bit,
    in_shards,
    noise,
    on_linux,
    peak_memory_of,
)
from zshard.formats.native.ownership import CHECKPOINT
from zshard.jobs import copy as copying
from zshard.storage import posix
from zshard.storage.commit import lease
from zshard.storage.commit.in_place import LeasedCommit
from zshard.storage.local import LocalStore
from zshard.storage.objects import ObjectStore

pytestmark = pytest.mark.usefixtures("quick_leases")
FILES = {"docs/a.txt": b"text", "empty": b""}


def state(seed=0):
    return {
        "model": {"w": in_shards(noise((8, 4), seed=seed), [4]), "none": np.ones((0, 2))},
        "uneven": in_shards(noise((7,), seed=seed), [1, 5]),
        "own": zshard.PerRank(noise((3,), seed=seed)),
        "large": "x" * 5000,
    }


def copy(source, target, **options):
    return zshard.copy(
        source.url,
        target.url,
        storage_options=source.options,
        dst_storage_options=target.options,
        **options,
    )


def bytes_in(place):
    return {key: place.store.get(key, 1 << 30) for key in place.files()}


@pytest.fixture
def source(tmp_path_factory):
    place = Place(str(tmp_path_factory.mktemp("source") / "ckpt"), None)
    place.save(state(), files=FILES)
    return place


@contextmanager
def noting_what_is_sent():
    keys, pieces = [], copying.pieces
    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(copying, "pieces", lambda *args: keys.append(args[1]) or pieces(*args))
        yield keys


@pytest.fixture
def sent():
    with noting_what_is_sent() as keys:
        yield keys


@contextmanager
def stopped(error=KeyboardInterrupt):
    """End a copy just before its commit."""
    run = copying._Copy._run

    def run_and_stop(*args):
        run(*args)
        raise error

    with pytest.MonkeyPatch.context() as patching, pytest.raises(error):
        patching.setattr(copying._Copy, "_run", run_and_stop)
        yield


def staged(place):
    """Where an unfinished copy to `place / "copy"` has its files."""
    (name,) = place.store.entries()[0]
    return place / ("copy" if name == "copy" else f"{name}/new")


@pytest.mark.parametrize("name", ["plain-lz4", "packed-uncompressed"])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_released_formats_are_copied_verbatim(path, where, version, name):
    fixture = ROOT / "tests/fixtures" / version / name
    assert zshard.copy(fixture, path, **where).verify().ok
    assert files_in(path) == files_in(fixture)
    assert {(path / key).stat().st_nlink for key in files_in(path)} == {1}
    assert os.listdir(path.parent) == [path.name]


@LAYOUTS
def test_between_any_two_stores(tmp_path, s3, azure, where, layout):
    places = [Place(str(tmp_path / "a"), None), s3 / "b", s3 / "c", azure / "d"]
    places.append(Place(str(tmp_path / "e"), None))
    places[0].save(state(), layout=layout, files=FILES)
    for source, target in pairwise(places):
        assert copy(source, target, **where).path == target.url
        assert bytes_in(target) == bytes_in(places[0])


def test_within_a_bucket_the_server_copies(source, s3, sent):
    copy(source, s3 / "a")
    sent.clear()
    copy(s3 / "a", s3 / "b")
    assert not sent


def test_the_source_is_read_once_and_progress_adds_up(source, path, monkeypatch):
    opened, reports, open_ = [], [], LocalStore.open
    monkeypatch.setattr("zshard.engine.executor.compiled.is_built", False)
    monkeypatch.setattr(
        LocalStore, "open", lambda at, key: opened.append(at.where(key)) or open_(at, key)
    )
    zshard.copy(source.open(), path, progress=lambda *report: reports.append(report))
    assert opened.count(source.store.where("model/w/c.0.0")) == 1
    total = sum(map(len, bytes_in(source).values())) - (path / "zarr.json").stat().st_size
    assert reports[-1] == (total, total)


def test_other_files_are_left_out_with_a_warning(tmp_path, source, path):
    expected = bytes_in(source)
    os.rename(f"{source.url}/model", tmp_path / "moved")
    os.symlink(tmp_path / "moved", f"{source.url}/model")
    for key in ("notes.txt", "_zshard.pulse", "uneven/c.0.tmp-0123456789ab"):
        source.put(key, b"other")
    with pytest.warns(zshard.ZshardWarning, match=r"of the checkpoint: 'notes\.txt'$"):
        zshard.copy(source.url, path)
    assert files_in(path) == expected


@LAYOUTS
def test_damage_to_any_file_is_named_and_nothing_is_committed(tmp_path, path, layout):
    zshard.save_sharded(path, state(), layout=layout, files={"a.txt": b"text"})
    for key, data in files_in(path).items():
        for damage in ("flip", "cut", "delete") if key != "zarr.json" else ("cut",):
            if damage == "flip":
                flip_bit(path / key, len(data) // 2)
            else:
                (path / key).write_bytes(data[:-1]) if damage == "cut" else (path / key).unlink()
            with pytest.raises(zshard.CorruptCheckpointError) as raised:
                zshard.copy(path, tmp_path / "copy")
            assert repr(str(path / key)) in str(raised.value)
            assert os.listdir(tmp_path) == [path.name]
            (path / key).write_bytes(data)


def test_damage_on_the_way_is_caught_and_only_that_is_copied_again(source, place, sent):
    pieces = copying.pieces

    def spoiled(store, key, size):
        for piece in pieces(store, key, size):
            piece[0] ^= key == "model/w/c.1.0"
            yield piece

    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(copying, "pieces", spoiled)
        for kind in (LocalStore, ObjectStore):
            patching.setattr(kind, "task_bytes", 1 << 30)
        with pytest.raises(zshard.StorageError, match=r"c\.1\.0' was damaged on its way"):
            copy(source, place / "copy")
    assert not (place / "copy").store.has("zarr.json")
    sent.clear()
    copy(source, place / "copy")
    assert sent == ["model/w/c.1.0"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, zshard.StorageError])
def test_a_copy_resumes_and_trusts_no_leftover(source, place, sent, monkeypatch, error):
    monkeypatch.setattr(lease, "DEAD_SECONDS", 1000)  # an attempt that ended is not waited for
    for _ in range(2):
        with stopped(error):
            copy(source, place / "copy")
    with pytest.raises(zshard.CheckpointNotFoundError):
        (place / "copy").open()
    files, left = bytes_in(source), staged(place)
    assert sorted(sent) == sorted(files.keys() - {"zarr.json"})
    spoiled = {
        "model/w/c.0.0": files["model/w/c.1.0"],
        "model/w/c.1.0": files["model/w/c.1.0"][:-1],
        "docs/a.txt": b"next",
        "model/zarr.json": files["model/zarr.json"].replace(b"3", b"2"),
    }
    for key, data in (*spoiled.items(), ("uneven/c.0.tmp-0123456789ab", b"half")):
        left.put(key, data)
    sent.clear()
    copy(source, place / "copy")
    assert sorted(sent) == sorted(spoiled)
    assert bytes_in(place) == {f"copy/{key}": data for key, data in files.items()}


def test_a_cluster_resumes_what_threads_began(source, place, client):
    with stopped():
        copy(source, place / "copy")
    expected = bytes_in(source)
    source.put("model/w/c.0.0", bytes(len(expected["model/w/c.0.0"])))  # so it cannot be read again
    staged(place).store.delete(["model/w/c.1.0"])
    copy(source, place / "copy", client=client)
    assert bytes_in(place / "copy") == expected


@on_linux
def test_what_a_killed_attempt_wrote_is_synced_before_the_commit(source, tmp_path, monkeypatch):
    with stopped():
        zshard.copy(source.url, tmp_path / "copy")
    synced, fsync = set(), os.fsync

    def note(fd):
        synced.add(os.readlink(f"/proc/self/fd/{fd}").partition("/new/")[2])
        fsync(fd)

    monkeypatch.setattr(os, "fsync", note)
    zshard.copy(source.url, tmp_path / "copy")
    assert {*source.files(), "model/w"} <= synced


def test_a_changed_source_starts_afresh_and_leftovers_do_not_pile_up(source, place):
    for seed in (1, 2):
        source.save(state(seed), layout="packed", overwrite=True)
        with stopped():
            copy(source, place / "copy")
        left = [key for key in staged(place).files() if not key.startswith("_zshard.")]
        assert [*left, "zarr.json"] == source.files()
    source.save(state(3), overwrite=True)
    copy(source, place / "copy")
    assert bytes_in(place) == {f"copy/{key}": data for key, data in bytes_in(source).items()}


@pytest.mark.parametrize("cleaner", ["save", "delete", "janitor"])
def test_what_is_never_resumed_is_cleared(source, place, cleaner):
    with stopped():
        copy(source, place / "1")
    if cleaner == "save":
        (place / "1").save({})
    elif cleaner == "delete":
        zshard.delete((place / "1").url, storage_options=place.options)
    else:
        runs = place.manager(keep_last=1)
        for step in (2, 3):
            time.sleep(lease.DEAD_SECONDS)
            runs.save(step, {})
    assert place.files() == {"save": ["1/zarr.json"], "janitor": ["3/zarr.json"]}.get(cleaner, [])


def test_a_copy_beside_it_clears_a_leftover_after_a_week(source, tmp_path):
    for name in ("old", "recent"):
        with stopped():
            zshard.copy(source.url, tmp_path / name)
    (old,) = tmp_path.glob(".old.*")
    os.utime(old, (0, time.time() - 8 * 24 * 3600))
    zshard.copy(source.url, tmp_path / "new")
    assert sorted(name.partition(".zshard")[0] for name in os.listdir(tmp_path)) == [
        ".recent",
        "new",
    ]


def test_a_live_attempt_is_not_taken_over(tmp_path):
    commits = LocalStore(str(tmp_path / "copy")).commits
    first = commits.begin(CHECKPOINT, False, b"", "0" * 16)
    first.store.put("file", b"")
    second = commits.begin(CHECKPOINT, False, b"", "0" * 16)
    assert (list(first.store.files()), list(second.store.files())) == (["file"], [])
    for attempt in (first, second):
        attempt.abort()


@pytest.mark.parametrize("successor", ["copy", "delete"])
def test_a_stalled_copy_withdraws_only_a_root_with_no_files(source, s3, monkeypatch, successor):
    """Both attempts make the same root, so neither can tell whose it is."""
    require = LeasedCommit._require_lease

    def stall(attempt):
        monkeypatch.setattr(LeasedCommit, "_require_lease", require)
        attempt._lease.stop()
        if successor == "copy":
            copy(source, s3)
        else:
            zshard.delete(s3.url, storage_options=s3.options)

    monkeypatch.setattr(LeasedCommit, "_require_lease", stall)
    failing = pytest.raises(zshard.CheckpointExistsError, match="took over")
    with nullcontext() if successor == "copy" else failing:
        copy(source, s3)
    assert bytes_in(s3) == (bytes_in(source) if successor == "copy" else {})


def after_the_files(monkeypatch, act):
    """Once, between a copy's last file and its commit."""
    run = copying._Copy._run

    def run_and_act(*args):
        monkeypatch.setattr(copying._Copy, "_run", run)
        run(*args)
        act()

    monkeypatch.setattr(copying._Copy, "_run", run_and_act)


def test_a_copy_that_loses_a_race_to_the_same_copy_succeeds(source, path, monkeypatch):
    after_the_files(monkeypatch, lambda: zshard.copy(source.url, path))
    assert zshard.copy(source.url, path).verify().ok
    assert os.listdir(path.parent) == [path.name]


def test_files_that_only_the_workers_see_are_not_committed(source, path, monkeypatch):
    path.mkdir()  # so that each machine could have a folder of this name
    after_the_files(monkeypatch, lambda: shutil.rmtree(path / "model"))
    with pytest.raises(zshard.StorageError, match=r"(?s)the same storage.*has arrived stays in"):
        zshard.copy(source.url, path)
    assert not (path / "zarr.json").exists()


def test_copying_again_only_checks(source, place, sent):
    copy(source, target := place / "copy")
    sent.clear()
    for overwrite in (False, True):
        copy(source, target, overwrite=overwrite)
    assert not sent
    target.put("docs/a.txt", b"next")
    with pytest.raises(zshard.CheckpointExistsError, match=r"no sound copy.*docs/a\.txt"):
        copy(source, target)
    if target.options:
        zshard.delete(target.url, storage_options=target.options)
    copy(source, target, overwrite=True)
    assert bytes_in(target) == bytes_in(source)


def test_a_copy_that_a_crashed_overwrite_moved_aside_is_put_back(source, path, sent):
    zshard.copy(source.url, path)
    path.rename(path.with_name(f".{path.name}.zshard-old"))
    sent.clear()
    zshard.copy(source.url, path)
    assert (sent, os.listdir(path.parent)) == ([], [path.name])


def test_hard_links_do_not_pass_for_a_copy(source, path):
    shutil.copytree(source.url, path, copy_function=os.link)
    with pytest.raises(zshard.CheckpointExistsError, match="is a link to the source's file"):
        zshard.copy(source.url, path)
    zshard.copy(source.url, path, overwrite=True)
    assert {(path / key).stat().st_nlink for key in files_in(path)} == {1}


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_a_source_that_goes_is_an_error(source, tmp_path, change):
    opened, changed = source.open(), []

    def go(*_):
        if not changed:
            changed.append(True)
            zshard.delete(source.url)
            if change == "replaced":
                source.save(state(1), files=FILES)

    with pytest.raises(zshard.CorruptCheckpointError, match="deleted while it was being copied"):
        zshard.copy(opened, tmp_path / "copy", progress=go)
    with pytest.raises(zshard.CorruptCheckpointError, match="deleted after it was opened"):
        zshard.copy(opened, tmp_path / "copy")
    assert os.listdir(tmp_path) == []


def test_what_cannot_be_copied_is_refused(source, tmp_path, path, s3):
    save_file({"w": np.ones(2)}, tmp_path / "model.safetensors")
    for other in (tmp_path / "model.safetensors", source.open().assign({"large": None})):
        with pytest.raises(zshard.UnsupportedValueError, match=r"zshard\.reshard writes it"):
            zshard.copy(other, path)
    copy(source, s3)
    by_other_options = Place(s3.url, {**s3.options, "retry_config": {"max_retries": 3}})
    for place, same in ((source, source), (s3, s3), (s3, by_other_options)):
        for target, message in ((same, "' is the"), (same / "backup", "lies inside the")):
            with pytest.raises(zshard.UnsupportedValueError, match=message):
                copy(place, target, overwrite=True)
    for options in ({"overwrite": "no"}, {"client": "tcp://"}, {"progress": 1}):
        with pytest.raises(zshard.UnsupportedValueError, match=next(iter(options))):
            zshard.copy(source.url, path, **options)
    assert not path.exists()
    zshard.save_sharded(path, {"step": 1})
    with pytest.raises(zshard.CheckpointExistsError, match="already holds a checkpoint"):
        zshard.copy(source.url, path)
    assert bytes_in(s3) == bytes_in(source)


def without_locks(patch):
    patch(posix, "try_lock", lambda fd: None)


@pytest.mark.parametrize(
    "mount",
    [
        without_locks,
        faults.as_gcsfuse_with_a_limit,
        faults.as_mountpoint_s3,
        faults.without_deletion,
    ],
)
def test_a_stopped_copy_on_a_mount(source, path, sent, monkeypatch, mount):
    mount(monkeypatch.setattr)
    with stopped():
        zshard.copy(source.url, path)
    sent.clear()
    assert zshard.copy(source.url, path).verify().ok
    assert bool(sent) == (mount is faults.as_gcsfuse_with_a_limit)  # it cannot move the folder
    assert os.listdir(path.parent) == [path.name]


def test_a_stopped_copy_can_be_deleted_without_locks(source, path, monkeypatch):
    without_locks(monkeypatch.setattr)
    with stopped():
        zshard.copy(source.url, path)
    zshard.delete(path)
    assert os.listdir(path.parent) == []


@on_linux
def test_memory_does_not_grow_with_a_pack(tmp_path, path):
    zshard.save_sharded(path, {"w": np.broadcast_to(np.uint8(1), (96, 1 << 20))}, layout="packed")
    assert peak_memory_of(lambda: zshard.copy(path, tmp_path / "copy")) < 32 << 20


def test_copies_with_one_save_id_are_read_apart(tmp_path, path):
    zshard.save_sharded(path, state(), layout="packed")
    first, second = zshard.open(path), zshard.copy(path, tmp_path / "copy")
    assert_same(first["model/w"][:], noise((8, 4)))
    flip_bit(next(tmp_path.glob("copy/*/table")), 0)
    with pytest.raises(zshard.CorruptCheckpointError, match="/copy/"):
        second["model/w"][:]
    with pytest.raises(zshard.CorruptCheckpointError, match="/copy/"):
        zshard.diff(first, second)


class FirstCopy:
    old = None

    def __init__(self, place, layout):
        self.place, self.layout = place, layout
        self.source, self.target = place / "source", place / "copy"

    def prepare(self):
        self.source.save({"w": np.ones(2)}, layout=self.layout)

    def act(self):
        copy(self.source, self.target, overwrite=self.old is not None)

    def arrived(self):
        files = bytes_in(self.source).items()
        left = [each for each in bytes_in(self.place).items() if not each[0].startswith("source/")]
        return {key for key, data in files if any(k.endswith(key) and d == data for k, d in left)}

    def check(self, succeeded):
        """Whole or absent. The same call then sends only the rest, and leaves nothing else."""
        try:
            found = self.target.open()["w"][:].sum()
        except zshard.CheckpointNotFoundError:
            found = None
        assert found in ({2} if succeeded else {2, self.old})
        arrived = self.arrived()
        with noting_what_is_sent() as sent:
            self.act()
        assert not arrived & set(sent)
        # A fault after a commit in place leaves bookkeeping, which readers ignore.
        litter = re.compile(r"copy/(_zshard\.|zarr\.json\.tmp-)")
        files = {key: data for key, data in bytes_in(self.place).items() if not litter.match(key)}
        expected = bytes_in(self.source).items()
        assert files == {f"{at}/{key}": data for at in ("source", "copy") for key, data in expected}
        return found


class IntoAnEmptyFolder(FirstCopy):
    def prepare(self):
        super().prepare()
        os.makedirs(self.target.url)


class Overwriting(FirstCopy):
    old = 0

    def prepare(self):
        super().prepare()
        self.target.save({"w": np.zeros(2), "other": np.zeros(1)})

    def arrived(self):
        return set()  # an attempt cannot be resumed once it has begun to exchange the folders


class Resuming(FirstCopy):
    def prepare(self):
        super().prepare()
        with stopped():
            self.act()


@pytest.mark.parametrize(
    ("kind", "trial"),
    [
        (FirstCopy, killed_at),
        (Overwriting, failed_at),
        (IntoAnEmptyFolder, failed_at),
        (Resuming, failed_at),
        pytest.param(Overwriting, killed_at, marks=pytest.mark.slow),
        pytest.param(IntoAnEmptyFolder, killed_at, marks=pytest.mark.slow),
    ],
)
def test_a_fault_at_every_step_of_a_copy(tmp_path, kind, trial):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "could not remove the temporary folder")
        assert len(at_every_step(kind, Place(str(tmp_path), None), "packed", trial)) == 2


def test_a_kill_at_every_step_of_a_copy_on_s3(s3):
    assert len(at_every_step(Resuming, s3, "packed", killed_at)) == 2


@pytest.mark.parametrize(("layout", "compression"), [("plain", None), ("packed", "zstd")])
def test_a_checkpoint_says_how_it_is_stored(place, layout, compression):
    place.save(state(), layout=layout, compression=compression, files=FILES)
    size = sum(map(len, bytes_in(place).values()))
    place.put("notes.txt", b"not its own")
    for each in (place.open(), place.open().assign({"large": None})):
        assert (each.stored_bytes, each.layout, each.compression) == (size, layout, compression)


def test_another_format_says_how_it_is_stored(tmp_path):
    save_file({"w": np.ones(2)}, file := tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / ".gitattributes").write_text("not its own")
    alone, folder = zshard.open(file), zshard.open(tmp_path)
    assert (alone.layout, alone.compression) == (None, None)
    assert (alone.stored_bytes, folder.stored_bytes) == (
        file.stat().st_size,
        alone.stored_bytes + 2,
    )
    opened = zshard.open(file)
    file.unlink()
    with pytest.raises(zshard.CheckpointNotFoundError, match="deleted after it was opened"):
        opened.stored_bytes  # noqa: B018


def test_metrics_are_shown_and_survive_a_reshard(tmp_path, path):
    zshard.CheckpointManager(tmp_path).save(1, state(), metrics={"val/loss": 1.5, "<b>\x1b": 2})
    checkpoint = zshard.reshard(tmp_path / "1", path)
    assert r"'val/loss': 1.5, '<b>\x1b': 2" in repr(checkpoint)
    assert "<b>\\" not in checkpoint._repr_html_()


def test_dask_tells_a_copy_from_its_source(tmp_path):
    zshard.save_sharded(tmp_path / "a", {"w": np.ones(4)})
    copied = zshard.copy(tmp_path / "a", tmp_path / "b")
    assert copied["w"].to_dask().name != zshard.open(tmp_path / "a")["w"].to_dask().name
