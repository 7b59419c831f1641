"""Stock Zarr readers are the oracle for the format."""

import json
import os
import subprocess

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import tensorstore
import zarr

import zshard
from tests.support import ROOT, assert_same, in_shards, noise, skip_outside_ci

zshard.register_zarr_dtypes()


def by_tensorstore(folder):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}}
    return tensorstore.open(spec).result().read().result()


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "float32", "complex64", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn],
    ids=str,
)
def test_stock_readers(path, dtype, compression):
    arrays = {
        "matrix": noise((1001, 1024), dtype),
        "scalar": noise((), dtype),
        "empty": noise((0, 16), dtype),
    }
    state = {**arrays, "matrix": in_shards(arrays["matrix"], [334, 668], [512])}
    zshard.save_sharded(path, {"model": state, "lr": float("nan")}, compression=compression)
    group = zarr.open_group(path, mode="r")
    assert sorted(group["model"]) == sorted(arrays)
    assert group["model/matrix"].shards == (334, 512)
    assert zshard.open(path)["model/matrix"].chunks == ((334, 334, 333), (512, 512))
    for name, expected in arrays.items():
        assert_same(np.asarray(group["model"][name][...]), expected)
        assert by_tensorstore(path / "model" / name).tobytes() == expected.tobytes()
    assert_same(da.from_zarr(str(path), "model/matrix").compute(), arrays["matrix"])


@pytest.mark.filterwarnings("ignore:The data type")
def test_strings_and_records_do_not_spoil_their_group(path):
    strings = {"text": np.array(["abc", "δ"] * 50_000), "bytes": np.array([b"abc", b""])}
    records = noise((5,), [("a", "<i4"), ("b", "<f8")])
    zshard.save_sharded(path, {"data": {**strings, "records": records}})
    group = zarr.open_group(path, mode="r")["data"]
    assert sorted(group) == ["bytes", "records", "text"]
    for name, expected in strings.items():
        assert_same(group[name][...], expected)
    assert by_tensorstore(path / "data/records").shape == (5, records.itemsize)


def test_the_raw_bits_that_release_1_wrote_for_strings_still_verify(path):
    zshard.save_sharded(path, {"text": np.array(["abc"])})
    document = json.loads((file := path / "text/zarr.json").read_bytes())
    for bits, is_sound in ((96, True), (64, False)):
        file.write_text(json.dumps(document | {"data_type": f"r{bits}", "fill_value": [0] * 12}))
        assert zshard.open(path).verify().ok is is_sound


def test_a_chunk_of_zeros_is_written(path):
    zshard.save_sharded(path, {"w": in_shards(np.zeros(4), [2])})
    assert sorted(os.listdir(path / "w")) == ["c.0", "c.1", "zarr.json"]


def test_rank_documents_are_a_tidy_part_of_the_hierarchy(path, recwarn):
    zshard.save_sharded(path, {"rng": zshard.PerRank(np.arange(3))})
    (array,) = (
        node
        for _, node in zarr.open_group(path, mode="r").members(None)
        if isinstance(node, zarr.Array)
    )
    assert list(array[...]) == [0, 1, 2]
    assert not recwarn


def uneven_state():
    arrays = {"bare": noise((22, 5)), "tiled": noise((1280, 1024), ml_dtypes.bfloat16)}
    return arrays, {
        "bare": in_shards(arrays["bare"], [6, 11, 17]),
        "tiled": in_shards(arrays["tiled"], [256, 768]),
    }


def test_newer_zarr_reads_rectilinear_grids(tmp_path):
    python = ROOT / ".tools/bin/python"
    if not python.exists():
        skip_outside_ci("needs zarr 3.2 or later on Python 3.12; run 'make tools'")
    arrays, state = uneven_state()
    for layout in ("plain", "packed"):
        zshard.save_sharded(tmp_path / layout, state, layout=layout, compression="lz4")
    assert (tmp_path / "plain/bare/c.0.0.sum").exists()
    assert not (tmp_path / "plain/tiled/c.0.0.sum").exists()
    for name, array in arrays.items():
        (tmp_path / name).write_bytes(array.tobytes())
    subprocess.run([python, ROOT / "tests/read_with_newer_zarr.py", tmp_path], check=True)


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_to_zarr(path, layout):
    w = noise((600, 1024), ml_dtypes.bfloat16)
    tied = in_shards(w, [300])
    zshard.save_sharded(
        path, {"a": {"w": tied, "tied": tied}, "s": np.array(3), **uneven_state()[1]}, layout=layout
    )
    checkpoint = zshard.open(path)
    with pytest.raises(
        zshard.UnsupportedValueError, match="rectilinear.*'bare', 'tiled'.*zarr 3.2"
    ):
        checkpoint.to_zarr()
    group = checkpoint.to_zarr(select=["a", "s"])
    assert sorted(name for name, _ in group.members(None)) == ["a", "a/tied", "a/w", "s"]
    assert_same(group["a/w"][...], w)
    assert_same(group["a/tied"][290:310, 700:], w[290:310, 700:])
    assert group["s"][...] == 3
    for file in (*path.glob("a/w/c.*"), *path.glob("*/pack.*")):
        file.unlink()
    with pytest.raises(zshard.CorruptCheckpointError, match="missing"):
        group["a/w"][...]
