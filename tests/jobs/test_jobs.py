"""reshard, export, diff and saving Dask arrays, on threads and on a cluster."""

import json
import os

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import zshard
from tests.models import Model
from tests.ranks import run_ranks
from tests.support import assert_same, files_in, flip_bit, in_shards, noise
from zshard import MismatchError, Sharding

COLUMNS = Sharding({"x": 4}, {"*": [None, "x"]})


def test_reshard_selects_renames_casts_and_compresses(tmp_path, path, where):
    w = np.random.default_rng(0).normal(size=(600, 1024)).astype("float32")
    model = {
        "w": (sharded := in_shards(w, [200, 400])),
        "tied": sharded,
        "n": np.arange(3),
        "log": list(range(3000)),
    }
    zshard.save_sharded(path, {"model": model, "step": 1}, attrs={"run": "a"})
    options = {
        "select": "model",
        "rename": {"model/": ""},
        "dtype": "bfloat16",
        "compression": "zstd",
    }
    new = zshard.reshard(path, tmp_path / "new", COLUMNS, **options, **where)
    assert (new["w"].chunks, new.attrs) == (((600,), (256,) * 4), {"run": "a"})
    half = w.astype(ml_dtypes.bfloat16)
    assert_same(zshard.load_sharded(new.path), {**model, "w": half, "tied": half})
    assert sum(map(len, files_in(new.path).values())) < 0.85 * half.nbytes


def save_per_rank(rank, path):
    w = zshard.Sharded((4, 4), {(2 * rank, 0): np.full((2, 4), rank)})
    zshard.save_sharded(
        path, {"w": w, "rng": zshard.PerRank({"state": np.full(3, rank), "n": rank})}
    )


def test_reshard_between_layouts_keeps_everything(tmp_path, path, where):
    run_ranks(2, save_per_rank, path)
    packed = zshard.reshard(path, tmp_path / "packed", layout="packed", **where)
    assert [file for file in files_in(packed.path) if not file.startswith("_zshard")] == [
        "zarr.json"
    ]
    zshard.reshard(packed.path, packed.path, overwrite=True, **where)
    plain = zshard.open(packed.path)
    assert (plain.verify().ok, plain.world_size, plain["w"].chunks) == (True, 2, ((2, 2), (4,)))
    assert zshard.diff(path, plain.path).same == [
        "w",
        "rng@0/state",
        "rng@0/n",
        "rng@1/state",
        "rng@1/n",
    ]


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_dask_blocks_become_chunks_and_reshard_exactly_every_time(tmp_path, path, where, layout):
    whole = np.arange(100).reshape(10, 10)
    lazy = da.from_array(whole, chunks=2)
    state = {
        "w": lazy,
        "uneven": (lazy + 1)[1:],
        "sum": lazy.sum(),
        "none": lazy[:0],
        "eager": whole,
    }
    zshard.save_sharded(path, state, layout=layout, **where)
    assert [zshard.open(path)[name].chunks for name in ("w", "uneven")] == [
        lazy.chunks,
        lazy[1:].chunks,
    ]
    assert_same(
        zshard.load_sharded(path), {name: np.asarray(value) for name, value in state.items()}
    )
    grid = Sharding({"a": 3, "b": 3}, {"w": ["a", "b"]})
    for _ in range(5):
        new = zshard.reshard(path, tmp_path / "new", grid, overwrite=True, layout=layout, **where)
        assert new["w"].chunks == ((4, 4, 2), (4, 4, 2))
        assert_same(new["w"][...], whole)


def test_to_dask_widens_and_never_serves_stale_data(path, client):
    for value in (1, 2):
        zshard.save_sharded(
            path, {"w": torch.full((4096,), value, dtype=torch.bfloat16)}, overwrite=True
        )
        w = zshard.open(path)["w"]
        assert w.to_dask().dtype == np.float32
        kept = client.persist(w.to_dask())
        assert client.compute(kept.mean()).result() == value
    assert w.to_dask(dtype="bfloat16").compute().dtype == ml_dtypes.bfloat16


def test_a_checkpoints_tree_can_be_edited_and_saved(tmp_path, path, where):
    state = {"w": torch.ones(3).to(torch.float8_e5m2), "step": 1}
    zshard.save_sharded(path, state)
    zshard.save_sharded(tmp_path / "new", {**zshard.open(path).tree, "step": 2}, **where)
    assert_same(zshard.load_sharded(tmp_path / "new"), {**state, "step": 2})


def test_dask_arrays_that_lie_about_themselves(path):
    lazy = da.arange(4, chunks=2)
    with pytest.raises(zshard.UnsupportedValueError, match="compute_chunk_sizes"):
        zshard.save_sharded(path, {"w": lazy[lazy > 1]})
    with pytest.raises(MismatchError, match="float64.*declares int64"):
        zshard.save_sharded(path, {"w": lazy.map_blocks(np.sqrt, dtype="int64")})
    assert not os.listdir(path.parent)


def test_export_writes_tied_nested_scalar_and_empty_tensors(tmp_path, path, where):
    model = Model(tied=True)
    odd = {
        "t": (1, torch.arange(3, dtype=torch.int8)),
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 16),
    }
    zshard.save_sharded(path, {"model": model, **odd})
    (tmp_path / "config.json").write_text("{}")
    options = {
        "rename": {"model/": ""},
        "files": [tmp_path / "config.json"],
        "max_shard_size": "2KB",
    }
    zshard.export(path, tmp_path / "hf", **options, **where)
    files = sorted((tmp_path / "hf").glob("model-0000?-of-0000?.safetensors"))
    found = {name: tensor for file in files for name, tensor in load_file(file).items()}
    expected = {
        **model.state_dict(),
        "t/1": odd["t"][1],
        "scalar": odd["scalar"],
        "empty": odd["empty"],
    }
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))
    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())
    assert set(index["weight_map"]) == set(expected)
    assert len(files) == len(os.listdir(tmp_path / "hf")) - 2 > 1


def test_export_replaces_only_its_own_files(tmp_path, path):
    zshard.save_sharded(path, {"w": torch.ones(2)})
    zshard.export(path, hf := tmp_path / "hf")
    with pytest.raises(zshard.CheckpointExistsError, match="overwrite=True"):
        zshard.export(path, hf)
    zshard.export(path, hf, dtype=torch.float16, overwrite=True)
    assert load_file(hf / "model.safetensors")["w"].dtype == torch.float16
    with pytest.raises(zshard.CheckpointExistsError, match="did not write"):
        zshard.export(path, path, overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "safetensors cannot hold 'z'"),
        ({"select": "step"}, "no tensors"),
        ({"max_shard_size": "big"}, "max_shard_size="),
        ({"files": ["nowhere.json"]}, "'nowhere.json', which is not a file"),
        ({"dtype": "int8"}, "casts floating-point"),
    ],
)
def test_bad_exports(tmp_path, path, options, message):
    zshard.save_sharded(path, {"z": np.ones(2, complex), "step": 1})
    with pytest.raises(zshard.ZshardError, match=message):
        zshard.export(path, tmp_path / "hf", **options)
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("job", [zshard.reshard, zshard.export])
def test_a_failed_job_leaves_nothing(tmp_path, path, job, where):
    zshard.save_sharded(path, {f"w{n:02}": noise((1 << 20,)) for n in range(20)})
    flip_bit(path / "w19/c.0", 9)
    with pytest.raises(zshard.CorruptCheckpointError, match="'w19'"):
        job(path, tmp_path / "out", **where)
    assert os.listdir(tmp_path) == [path.name]
    (tmp_path / "out").mkdir()  # an empty folder is written in place
    with pytest.raises(zshard.CorruptCheckpointError):
        job(path, tmp_path / "out", **where)
    with pytest.raises(zshard.CheckpointNotFoundError):
        zshard.open(tmp_path / "out")


def test_diff_says_what_differs_and_by_how_much(tmp_path, where):
    w = np.full((3000, 1024), 2, "float32")
    changed = w.copy()
    changed[[0, -1], [0, -1]] = [5, -2]
    nan, zero = np.array([np.nan]), np.zeros(1)
    common = {"nan": nan, "lr": float("nan")}
    first = {
        **common,
        "w": in_shards(w, [1000]),
        "zero": zero,
        "cast": zero,
        "shape": zero,
        "inf": zero,
        "n": 1,
        "a": 0,
    }
    second = {
        **common,
        "w": in_shards(changed, [], [9]),
        "zero": -zero,
        "cast": zero.astype("f2"),
        "shape": w[0],
        "inf": nan,
        "n": 1.0,
        "b": 0,
    }
    zshard.save_sharded(tmp_path / "1", first)
    zshard.save_sharded(tmp_path / "2", second)
    report = zshard.diff(tmp_path / "1", tmp_path / "2", **where)
    assert (report.equal, report.same, report.only_in_first, report.only_in_second) == (
        False,
        ["nan", "lr"],
        ["a"],
        ["b"],
    )
    assert {name: (d.kind, d.changed, d.max_abs) for name, d in report.differences.items()} == {
        "w": ("data", 2, 4),
        "zero": ("data", 1, 0),
        "cast": ("dtype", 0, 0),
        "shape": ("shape", None, None),
        "inf": ("data", 1, np.inf),
        "n": ("value", None, None),
    }
    assert report.differences["w"].relative == pytest.approx(5 / np.linalg.norm(w.astype(float)))
    assert zshard.diff(tmp_path / "1", tmp_path / "2", select=["nan", "lr"]).equal
    assert zshard.diff(tmp_path / "1", tmp_path / "2", select="a", rename={"a": "b"}).equal
    assert zshard.diff(tmp_path / "1", tmp_path / "2", select="b").only_in_second == ["b"]


def test_diff_at_the_ends_of_the_range(tmp_path):
    for name, step in (("1", 0), ("2", 1)):
        state = {"n": np.array([2**60 + step, -step]), "x": np.array([1e200 * (step + 1)])}
        zshard.save_sharded(tmp_path / name, state)
    found = zshard.diff(tmp_path / "1", tmp_path / "2").differences
    assert (found["n"].max_abs, found["x"].relative) == (1, 1)


def test_mistakes_that_would_ship_the_wrong_files_or_names(tmp_path, path, monkeypatch, client):
    zshard.save_sharded(path, {"model": {"w": np.ones(1)}})
    with pytest.raises(MismatchError, match="end the prefix with '/'"):
        zshard.export(path, tmp_path / "hf", rename={"model": ""})
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path, path):
        (folder / "config.json").write_text(folder.name)
    with pytest.raises(MismatchError, match="differs between the working folder and the source"):
        zshard.export(path, tmp_path / "hf", files=["config.json"])
    persisted = {"w": client.persist(da.ones(4, chunks=2) * 2)}
    with pytest.raises(zshard.UnsupportedValueError, match="pass client="):
        zshard.save_sharded(tmp_path / "new", persisted)
    zshard.save_sharded(tmp_path / "new", persisted, client=client)
    assert zshard.open(tmp_path / "new")["w"][:].tolist() == [2] * 4


def test_a_diff_is_neither_true_nor_false(path):
    zshard.save_sharded(path, {"step": 1})
    with pytest.raises(zshard.UnsupportedValueError, match=".equal"):
        bool(zshard.diff(path, path))


def test_exporting_one_ranks_own_tensor_needs_no_warning(path, tmp_path):
    zshard.save_sharded(path, {"own": zshard.PerRank(np.arange(3))})
    zshard.export(path, tmp_path / "hf")
    assert list(zshard.open(tmp_path / "hf")["own"][:]) == [0, 1, 2]
