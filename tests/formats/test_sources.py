"""Checkpoints in other formats, as their own libraries write them."""

import argparse
import json
import os
import pickle
import sys
import warnings
from collections import Counter
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import zarr
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import zshard
from tests.models import Model, gathered, parallelise, train, training_state
from tests.ranks import run_ranks
from tests.support import assert_same, bytes_read_by, noise, on_linux
from zshard import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedValueError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


LEGACY = {"_use_new_zipfile_serialization": False}


def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "big": torch.randn(2048, 1024, generator=generator),
        "empty": torch.ones(0, 16),
        "half": torch.randn(5, 6, generator=generator).bfloat16(),
        "mask": torch.tensor([True, False]),
        "scalar": torch.tensor(7),
        "tiny": torch.ones(4).to(torch.float8_e4m3fn),
    }


def save_hub_folder(state, folder, index=True, save=save_file, stem="model", suffix="safetensors"):
    folder.mkdir()
    files = {name: f"{stem}-{n % 3 + 1:05}-of-00003.{suffix}" for n, name in enumerate(state)}
    for file in set(files.values()):
        save({name: state[name] for name in state if files[name] == file}, folder / file)
    if index:
        text = json.dumps({"weight_map": files}, indent=1)
        (folder / f"{stem}.{suffix}.index.json").write_text(text, encoding="utf-8-sig")


def save_zarr(state, folder):
    zshard.register_zarr_dtypes()
    group = zarr.open_group(folder, mode="w")
    for name, tensor in state.items():
        dtype = np.dtype(getattr(ml_dtypes, str(tensor.dtype)[6:], str(tensor.dtype)[6:]))
        data = tensor.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
        chunks = tuple(max(n // 4, 1) for n in data.shape)
        group.create_array(name, shape=data.shape, dtype=dtype, chunks=chunks, compressors=None)[
            ...
        ] = data


WRITERS = {
    "safetensors file": save_file,
    "hub folder": save_hub_folder,
    "hub folder with no index": lambda state, path: save_hub_folder(state, path, index=False),
    "hub folder of pickles": lambda s, path: save_hub_folder(
        s, path, True, torch.save, "pytorch_model", "bin"
    ),
    "torch.save": torch.save,
    "DCP": lambda state, path: dcp.save(state, checkpoint_id=path),
    "Zarr": save_zarr,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_verb_reads_every_source(tmp_path, path, write, where):
    write(weights(), path)
    assert_same(dict(sorted(zshard.load_sharded(path, framework="torch").items())), weights())
    assert_same(zshard.open(path)["big"][5:700:3, -9:], weights()["big"][5:700:3, -9:].numpy())
    report = zshard.open(path).verify(**where)
    assert (report.ok, sorted(report.unchecked)) == (True, list(weights()))
    zshard.reshard(path, tmp_path / "ours", zshard.Sharding({"x": 3}, {"*": [None, "x"]}), **where)
    zshard.save_sharded(tmp_path / "expected", weights())
    for other in (path, tmp_path / "ours"):
        assert zshard.diff(other, tmp_path / "expected", **where).equal


@on_linux
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_rank_reads_only_its_rows(path, write):
    write(weights(), path)
    options = {"sharding": zshard.Sharding({"x": 4}, {"*": ["x"]}), "rank": 2, "select": "big"}
    assert (
        zshard.load_sharded(path, **options)["big"].tolist() == weights()["big"][1024:1536].tolist()
    )
    assert bytes_read_by(lambda: zshard.load_sharded(path, **options)) < 1.05 * (2 << 20)


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, LEGACY, {**LEGACY, "pickle_protocol": 1}], ids=str
)
def test_what_real_torch_save_files_hold(path, options):
    base = torch.arange(24.0).view(4, 6)
    state = {
        "model": torch.nn.BatchNorm1d(2).state_dict(),
        "views": [
            base,
            base,
            base.T,
            base[1:, ::2],
            base[0].expand(3, 6),
            torch.nn.Parameter(base + 1),
            (waves := torch.complex(base, base - 9)),
            waves.conj(),
            waves.T.clone().conj().imag,
        ],
        "plain": (
            Counter([1]),
            {2},
            b"\xff",
            b"",
            2**70,
            torch.float16,
            torch.Size([1]),
            torch.device("cuda:1"),
        ),
        "numpy": [
            np.random.RandomState(0).get_state(),
            np.float32(1.5),
            np.ones((2, 3), order="F"),
        ],
    }
    torch.save({**state, "args": argparse.Namespace(lr=0.1)}, path, **options)
    loaded = zshard.load_sharded(path)
    state["views"][-1] = state["views"][-1].resolve_neg()
    assert_same(loaded, {**state, "args": {"lr": 0.1}})
    assert loaded["views"][0] is loaded["views"][1]


class AttributeDict(dict):
    __module__ = "lightning_fabric.utilities.data"


class AsBefore04:
    """A parameter as the first versions of torch pickled it."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        place = self.tensor.storage_offset(), tuple(self.tensor.shape), self.tensor.stride()
        return torch._utils._rebuild_tensor, (self.tensor._typed_storage(), *place)


@pytest.mark.parametrize("options", [{}, {**LEGACY, "pickle_protocol": 1}], ids=str)
def test_old_tensors_and_lightnings_settings(path, options, monkeypatch):
    for name in ("lightning_fabric", AttributeDict.__module__):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(AttributeDict=AttributeDict))
    w = torch.arange(12.0).view(3, 4)[1:].T
    torch.save({"w": AsBefore04(w), "settings": AttributeDict(lr=0.1)}, path, **options)
    assert_same(zshard.load_sharded(path), {"w": w, "settings": {"lr": 0.1}})


@pytest.mark.filterwarnings("ignore:.*(TypedStorage|source code|quantiz)")
@pytest.mark.parametrize("options", [{}, LEGACY], ids=str)
def test_each_odd_value_of_a_pickle_is_refused_alone(path, options):
    odd = {
        "objects": np.array([{}, None]),
        "dates": np.array(["2020-01-01"], "M8[D]"),
        "date": np.datetime64("2020-01-01"),
        "records": np.zeros(2, [("a", "i4")]),
        "storage": torch.ones(2).untyped_storage(),
        "sparse": torch.ones(2).to_sparse(),
        "members": {torch.nn.ReLU},
        "keys": {torch.nn.ReLU: 1},
        "module": torch.nn.Linear(1, 1),
    }
    torch.save({**odd, "w": torch.ones(2)}, path, **options)
    assert_same(zshard.load_sharded(path, select="w"), {"w": torch.ones(2)})
    for name in odd:
        with pytest.raises(UnsupportedValueError, match=f"'{name}'.*select="):
            zshard.load_sharded(path, select=name)


def test_a_pickle_cannot_multiply_itself(path):
    value = [None]
    for _ in range(50):
        value = [value, value]
    torch.save(value, path)
    with pytest.raises(CorruptCheckpointError, match="impossibly often"):
        zshard.open(path)


@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [4]), ("F4", [2, 3])])
def test_a_safetensors_dtype_that_cannot_be_read_spoils_nothing_else(path, dtype, shape):
    odd = {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}
    header = json.dumps({"odd": odd, "w": {"dtype": "U8", "shape": [1], "data_offsets": [3, 4]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + b"\0\0\0\7")
    assert zshard.load_sharded(path, select="w")["w"].tolist() == [7]
    with pytest.raises(UnsupportedValueError, match="'odd'.*select="):
        zshard.load_sharded(path)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_never_run(tmp_path):
    state = {"w": torch.ones(2), "payload": MakesAFolder(tmp_path / "ran")}
    torch.save(state, tmp_path / "file")
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    (tmp_path / "index").mkdir()
    (tmp_path / "index/.metadata").write_bytes(pickle.dumps(state["payload"]))
    for name in ("file", "dcp", "index"):
        with pytest.raises(UnsupportedValueError, match="posix.mkdir.*never runs a pickle"):
            zshard.load_sharded(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    assert_same(zshard.load_sharded(tmp_path / "dcp", select="w"), {"w": torch.ones(2)})


def fsdp2_state(rank, size, seed):
    state = training_state(parallelise(Model(seed), "fsdp2", rank, size))
    state["model"].eval()
    del state["rng"]
    return state


def save_with_dcp(rank, path):
    train(state := fsdp2_state(rank, 3, 0), 2)
    model, optimizer = get_state_dict(state["model"], state["optim"])
    # DCP turns the scheduler's int keys into strings, so it goes as one value.
    dcp.save(
        {"model": model, "optim": optimizer, "step": 2, "extra": (state["sched"].state_dict(),)},
        checkpoint_id=path,
    )
    return gathered(state), train(state, 3)


def resume(rank, path, size):
    state = fsdp2_state(rank, size, 1)
    schedule = state.pop("sched")
    zshard.load_sharded(
        path, {"model": state["model"], "optim": state["optim"], "extra": (schedule,)}
    )
    return gathered(state), train({**state, "sched": schedule, "step": 2}, 3)


def test_a_dcp_checkpoint_imports_bit_for_bit_and_training_resumes(tmp_path):
    saved, losses = run_ranks(3, save_with_dcp, tmp_path / "dcp")[0]
    imported = zshard.reshard(tmp_path / "dcp", tmp_path / "ours")
    assert imported["optim/state/embed.weight/exp_avg"].chunks == ((8, 8, 7), (10,))
    assert_same(run_ranks(3, resume, tmp_path / "ours", 3)[0], (saved, losses))
    assert_same(run_ranks(2, resume, tmp_path / "dcp", 2)[0][0], saved)


@pytest.mark.parametrize("index", [True, False])
def test_a_hub_folder_with_a_file_missing_names_it(path, index):
    save_hub_folder(weights(), path, index)
    (path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(
        CorruptCheckpointError, match="model-00002-of-00003.safetensors': it is missing"
    ):
        zshard.open(path)


def test_an_index_cannot_point_outside_its_folder(tmp_path, path):
    save_file(weights(), tmp_path / "outside.safetensors")
    path.mkdir()
    for file in ("../outside.safetensors", str(tmp_path / "outside.safetensors")):
        (path / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": {"big": file}})
        )
        with pytest.raises(CorruptCheckpointError, match="outside its folder"):
            zshard.open(path)


@pytest.mark.parametrize("source", ["safetensors file", "torch.save", "DCP"])
def test_a_file_cut_short(path, source):
    WRITERS[source](weights(), path)
    file = path if path.is_file() else path / "__0_0.distcp"
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(CorruptCheckpointError, match=file.name):
        zshard.load_sharded(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<html>404</html>", "download it again"),
    ],
)
def test_failed_downloads(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(CorruptCheckpointError, match=message):
        zshard.open(tmp_path)


@pytest.mark.parametrize("version", [2, 3])
def test_nested_zarr_groups(path, version):
    group = zarr.open_group(path, mode="w", zarr_format=version, attributes={"note": "mine"})
    group.create_array("a/b/w", data=(w := noise((9, 4), ">f4")), chunks=(2, 3))
    group.create_array("unwritten", shape=(2,), dtype="int8", fill_value=5)
    assert_same(
        zshard.load_sharded(path),
        {"a": {"b": {"w": w.astype("<f4")}}, "unwritten": np.full(2, 5, "int8")},
    )
    assert zshard.open(path).attrs == {"note": "mine"}


def test_a_copy_without_its_manifest_is_not_mistaken_for_foreign_zarr(path):
    zshard.save_sharded(path, {"model": {"w": np.ones(2)}})
    (path / "zarr.json").unlink()
    with pytest.raises(CheckpointNotFoundError, match="never finished"):
        zshard.open(path)
    zarr.open(path)  # which makes a new, bare root
    with pytest.raises(CheckpointNotFoundError, match="lacks its manifest"):
        zshard.open(path)


@pytest.mark.parametrize("source", ["safetensors file", "torch.save", "DCP"])
def test_a_file_that_is_replaced_after_opening_is_not_read_at_its_old_offsets(path, source):
    WRITERS[source]({"w": torch.ones(4)}, path)
    checkpoint = zshard.open(path)
    with warnings.catch_warnings(action="ignore"):
        WRITERS[source]({"a": torch.zeros(4), "w": torch.ones(4)}, path)
    with pytest.raises(CorruptCheckpointError, match="changed since it was opened"):
        checkpoint["w"][:]


def test_a_stray_file_is_not_taken_for_the_model(tmp_path):
    save_zarr({"w": torch.ones(1)}, tmp_path / "zarr")
    (tmp_path / "hub").mkdir()
    torch.save({"w": torch.ones(1)}, tmp_path / "hub/pytorch_model.bin")
    for folder in ("zarr", "hub"):
        save_file({"lora": torch.ones(1)}, tmp_path / folder / "adapter_model.safetensors")
        assert list(zshard.open(tmp_path / folder)) == ["w"]


@pytest.mark.parametrize("source", ["torch.save", "DCP"])
def test_an_unreadable_value_spoils_nothing_else(tmp_path, path, source):
    harmless = {"version": torch.__version__, "span": range(3), "dtype": np.dtype("f2")}
    WRITERS[source]({"w": torch.ones(2), "cfg": torch.nn.functional.relu, **harmless}, path)
    assert_same(
        zshard.load_sharded(path, select=list(harmless)),
        {**harmless, "version": str(torch.__version__)},
    )
    assert zshard.diff(path, path, select="*w").equal
    report = zshard.open(path).verify()
    assert (report.ok, sorted(report.unchecked)) == (True, ["cfg", "w"])
    with pytest.warns(zshard.ZshardWarning, match="cannot read 'cfg'"):
        zshard.export(path, tmp_path / "hf")
    with pytest.raises(UnsupportedValueError, match="relu.*select="):
        zshard.reshard(path, tmp_path / "ours")
