"""files= on saves: real files that are committed, checked and deleted with the checkpoint."""

import io
import os
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
import zarr

import zshard
from tests.ranks import run_ranks
from tests.reference_reader import Reader
from tests.support import assert_same, files_in, flip_bit, noise
from zshard.spec import limits
from zshard.spec.manifest import decode_document, encode_document
from zshard.storage.local import _Batch

STATE = {"model": {"w": np.arange(6.0)}, "step": 3}
FILES = {
    "config.json": b'{"a": 1}',
    "empty": b"",
    "model/config.json": b"in a group",
    "notes/é #1 [50%]?.txt": bytes(range(256)),
    ".gitattributes": b"hidden",
}
layouts = pytest.mark.parametrize("layout", ["plain", "packed"])


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@layouts
def test_they_are_real_files_that_go_with_their_step(place, layout):
    runs = place.manager(keep_last=1)
    runs.save(1, STATE, files=FILES, layout=layout)
    step = place / "1"
    assert {name: step.store.get(name, 1000) for name in FILES} == FILES
    assert dict(step.open().files) == FILES and step.open().verify().ok
    assert step.load()["model"]["w"].tolist() == list(range(6))
    runs.save_async(2, STATE, files={"a": b"b"}, layout=layout).result()
    assert step.files() == [] and dict((place / "2").open().files) == {"a": b"b"}


def test_other_readers_still_read_the_checkpoint(path):
    zshard.save_sharded(path, STATE, files=FILES)
    assert Reader(path).files() == FILES
    with warnings.catch_warnings(action="ignore"):  # zarr names each file that it passes over
        members = dict(zarr.open(path, mode="r").members(max_depth=None))
    assert sorted(members) == ["model", "model/w"]
    assert members["model/w"][:].tolist() == list(range(6))


def test_an_overwrite_replaces_them_and_still_protects_any_others(path):
    zshard.save_sharded(path, STATE, files=FILES)
    zshard.save_sharded(path, STATE, files={"config.json": b"new"}, overwrite=True)
    assert set(files_in(path)) & set(FILES) == {"config.json"}
    assert (path / "config.json").read_bytes() == b"new"
    (path / "empty").write_bytes(b"mine")
    with pytest.raises(zshard.CheckpointExistsError, match="did not write, such as 'empty'"):
        zshard.save_sharded(path, STATE, files=FILES, overwrite=True)


def test_a_failed_save_leaves_none(place):
    def fail(done, total):
        if done:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        (place / "c").save(STATE, files=FILES, progress=fail)
    assert place.files() == []


def test_an_async_save_takes_their_content_at_the_call(tmp_path, path, monkeypatch):
    changed, write_object = threading.Event(), _Batch.write
    monkeypatch.setattr(_Batch, "write", lambda *args: changed.wait() and write_object(*args))
    buffer, stream, file = bytearray(b"1"), io.BytesIO(b"2"), write(tmp_path, {"f": b"3"}) / "f"
    files = {"a": buffer, "b": stream, "c": file, "d": "é", "e": memoryview(buffer)}
    future = zshard.save_sharded_async(path, STATE, files=files)
    buffer[0] = 0
    stream.write(b"x")
    file.unlink()
    files.clear()
    changed.set()
    future.result()
    expected = {"a": b"1", "b": b"2", "c": b"3", "d": b"\xc3\xa9", "e": b"1"}
    assert dict(zshard.open(path).files) == expected


TREE = ["a.json", "b.txt", ".env", ".git/x.json", "sub/c.json", "sub/deep/d.json", "[x]/e.pth"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("@/a.json", {"a.json": "a.json"}),
        (["@/sub/c.json", "@/.env"], {"c.json": "sub/c.json", ".env": ".env"}),
        ("@/sub", {"c.json": "sub/c.json", "deep/d.json": "sub/deep/d.json"}),
        ("@/sub/deep/", {"d.json": "sub/deep/d.json"}),
        (["@/*.json", "@/?.*"], {"a.json": "a.json", "b.txt": "b.txt"}),
        ("@/**/*.json", {name: name for name in ("a.json", "sub/c.json", "sub/deep/d.json")}),
        ("@/s*/deep", {"sub/deep/d.json": "sub/deep/d.json"}),
        ("@/.e*", {".env": ".env"}),
        ("@", {name: name for name in TREE if name[0] != "."}),
    ],
)
def test_paths_folders_and_globs(place, files, expected):
    for name in TREE:
        (place / "in").put(name, name.encode())
    folder = (place / "in").url
    given = [each.replace("@", folder) for each in ([files] if type(files) is str else files)]
    (place / "c").save(STATE, files=given[0] if type(files) is str else given)
    assert {name: data.decode() for name, data in (place / "c").open().files.items()} == expected


def test_relative_paths_links_and_brackets(tmp_path, path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "in", {"a.txt": b"a", "[x]/b": b"b", "[x]/c[0]": b"c"}))
    Path("[x]/loop").symlink_to(".")
    Path("[x]/link").symlink_to("../a.txt")
    for files, expected in [
        (["*.txt", "[x]/c[0]"], {"a.txt": b"a", "c[0]": b"c"}),
        ("[x]/b*", {"b": b"b"}),
        ({"t": Path("[x]")}, {"t/b": b"b", "t/c[0]": b"c", "t/link": b"a"}),
    ]:
        zshard.save_sharded(path, STATE, files=files, overwrite=True)
        assert dict(zshard.open(path).files) == expected


@layouts
@pytest.mark.parametrize(
    ("names", "reason"),
    [
        *[([name], "not a relative path") for name in ("", "/a", "../a", "a/./b", "a/", "a\\b")],
        *[([name], "not printable") for name in ("a\n", "a\0", "\ud800")],
        *[([name], "ends with a dot or a space") for name in ("a.", "a /b")],
        *[([name], "too long") for name in ("é" * 120, "/".join("a" * 400))],
        *[([name], "Zarr's metadata") for name in ("zarr.json", "a/Zarr.JSON", ".zgroup")],
        *[
            ([name], "by which zshard commits")
            for name in ("_zshard.pulse", "_zshard-0/a", "a.tmp-0123456789ab")
        ],
        (["model.safetensors.index.json"], "by which zshard commits"),
        (["model"], "collides with the folder 'model'"),
        (["Model/a"], "collides with the folder 'model'"),
        (["model/W"], "collides with the tensor 'model/w'"),
        (["model/w/c.0"], "collides with the tensor 'model/w'"),
        (["README", "readme"], "collides with the file 'README'"),
        (["\u00e9", "e\u0301"], "collides with the file"),
        (["a", "a/b"], "collides with the file 'a'"),
        (["a/b", "a"], "collides with the folder 'a'"),
    ],
)
def test_names_that_are_refused(tmp_path, names, reason, layout):
    with pytest.raises(zshard.UnsupportedValueError, match=reason):
        zshard.save_sharded(tmp_path / "c", STATE, files=dict.fromkeys(names, b""), layout=layout)
    assert os.listdir(tmp_path) == []


def test_mistakes_are_refused(tmp_path, path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a/x.json": b"1", "b/x.json": b"2", "big": bytes(11)}))
    monkeypatch.setattr(limits, "FILE_BYTES", 10)
    zshard.save_sharded("other", STATE)
    Path("link").symlink_to("nowhere")
    for files, error, message in [
        ("absent.json", zshard.CheckpointNotFoundError, "'absent.json', which is not a file"),
        ("a/*.txt", zshard.CheckpointNotFoundError, "with any to copy"),
        ("l*", zshard.CheckpointNotFoundError, "link', which is a broken link"),
        (["a", "b"], zshard.MismatchError, "a second 'x.json'"),
        ("other", zshard.UnsupportedValueError, r"pass zshard.open\(path\).files"),
        ({"x.json": "a/x.json"}, zshard.UnsupportedValueError, "pass a pathlib.Path"),
        ({"x.json": {"a": 1}}, zshard.UnsupportedValueError, "not a dict"),
        ({"x.json": None}, zshard.UnsupportedValueError, "not a NoneType"),
        ({"x.txt": "\ud800"}, zshard.UnsupportedValueError, "pass bytes"),
        ({1: b""}, zshard.UnsupportedValueError, "text for names"),
        (b"bytes", zshard.UnsupportedValueError, "takes paths"),
        ("", zshard.UnsupportedValueError, "takes paths"),
        ("big", zshard.UnsupportedValueError, "over the limit of 10"),
        ({"big": bytes(11)}, zshard.UnsupportedValueError, "over the limit of 10"),
    ]:
        with pytest.raises(error, match=message):
            zshard.save_sharded(path, STATE, files=files)
    assert not path.exists()


def _each_rank_gives_files(rank, folder):
    written, write_object = [], _Batch.write
    _Batch.write = lambda *args: written.append(args[1]) or write_object(*args)
    files = {f"rng_{rank}.pth": bytes([rank])} | ({"config.json": b"{}"} if rank else {})
    zshard.save_sharded_async(folder / "good", STATE, files=files).result()
    for files, error, message in [
        ({"x": bytes([rank // 2])}, zshard.MismatchError, "ranks 0 and 2 give different bytes"),
        ({"xX"[rank % 2]: b""}, zshard.UnsupportedValueError, "collides with the file 'x'"),
        ([folder / "absent"] * (rank == 1), zshard.CheckpointNotFoundError, "is not a file"),
    ]:
        with pytest.raises(error, match=message):
            zshard.save_sharded(folder / "bad", STATE, files=files)
        dist.barrier()
    zshard.save_sharded(folder / "none", STATE)  # it reuses the plan of the first, but no files
    return sorted(key for key in written if key.endswith(("config.json", ".pth")))


def test_any_rank_may_give_files_and_each_is_written_once(tmp_path):
    written = run_ranks(3, _each_rank_gives_files, tmp_path)
    assert written == [["rng_0.pth"], ["config.json", "rng_1.pth"], ["rng_2.pth"]]
    expected = {"config.json": b"{}"} | {f"rng_{rank}.pth": bytes([rank]) for rank in range(3)}
    assert dict(zshard.open(tmp_path / "good").files) == expected
    assert sorted(os.listdir(tmp_path)) == ["good", "none"]
    assert "files" not in Reader(tmp_path / "none").manifest


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: flip_bit(file, 2), "is not what was saved"),
        (lambda file: file.write_bytes(file.read_bytes() + b" "), "is not what was saved"),
        (lambda file: file.unlink(), "is missing"),
    ],
)
def test_damage_is_found_and_never_copied(tmp_path, path, damage, message):
    zshard.save_sharded(path, STATE, files=FILES)
    checkpoint = zshard.open(path)
    damage(path / "config.json")
    assert list(checkpoint.verify().damaged) == ["config.json"]
    assert checkpoint.files["empty"] == b"" and zshard.load_sharded(path)["step"] == 3
    for use in (lambda: checkpoint.files["config.json"], lambda: zshard.reshard(path, f"{path}2")):
        with pytest.raises(zshard.CorruptCheckpointError, match=f"config.json' {message}"):
            use()
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("entry", [{"../secret": [0, "0" * 64]}, {"a": [-1, "0" * 64]}, {"a": 1}])
def test_a_manifest_with_an_invalid_file_is_damaged(path, entry):
    zshard.save_sharded(path, STATE)
    body = decode_document((path / "zarr.json").read_bytes(), "")
    (path / "zarr.json").write_bytes(encode_document(body | {"files": entry}))
    with pytest.raises(zshard.CorruptCheckpointError, match="is damaged"):
        zshard.open(path)


@layouts
def test_reshard_carries_them(place, layout):
    (place / "a").save(STATE, files=FILES)
    copy = zshard.reshard(
        (place / "a").url, (place / "b").url, layout=layout, storage_options=place.options
    )
    assert dict(copy.files) == FILES and copy.verify().ok


def test_a_failed_reshard_leaves_none(place, path):
    zshard.save_sharded(path, STATE, files=FILES)
    flip_bit(path / "model/w/c.0", 0)
    with pytest.raises(zshard.CorruptCheckpointError, match="model/w"):
        zshard.reshard(path, (place / "b").url, dst_storage_options=place.options)
    assert (place / "b").files() == []


@pytest.mark.parametrize("store", ["s3", "azure"])
def test_odd_names_and_a_file_of_several_parts_on_object_stores(request, store):
    place, files = request.getfixturevalue(store), FILES | {"big": noise((20 << 20,), "u1").data}
    place.save(STATE, files=files)
    assert set(files) < set(place.files()) and dict(place.open().files) == files


def test_reshard_says_which_it_cannot_carry(tmp_path, monkeypatch):
    zshard.save_sharded(tmp_path / "a", STATE)
    zshard.export(tmp_path / "a", tmp_path / "hub")
    write(tmp_path / "hub", {"model": b"", "big": bytes(11), "config.json": b"{}"})
    monkeypatch.setattr(limits, "FILE_BYTES", 10)
    with pytest.warns(zshard.ZshardWarning) as caught:
        copy = zshard.reshard(tmp_path / "hub", tmp_path / "c")
    assert dict(copy.files) == {"config.json": b"{}"} and copy.verify().ok
    first, second = (str(warning.message) for warning in caught)
    assert "'model' is left out" in first and "big' has 11 bytes" in second


def test_release_1_reads_them_and_deletes_none(tmp_path, past):
    for layout in ("plain", "packed"):
        zshard.save_sharded(path := tmp_path / layout, STATE, files=FILES, layout=layout)
        assert past.open(path).verify().ok
        assert_same(past.load_sharded(path), STATE)
        with pytest.raises(past.CheckpointExistsError, match="did not write"):
            past.save_sharded(path, STATE, overwrite=True)

    past.export(path, hub := tmp_path / "hub", files=[path / "empty"], max_shard_size=1)
    zshard.export(path, hub, overwrite=True, files={"config.json": None, "empty": None})
    assert "empty" not in os.listdir(hub)
    assert_same(past.load_sharded(hub, framework="numpy"), {"model": STATE["model"]})
