"""Checkpoints that Megatron-Core wrote, from tests/fixtures/make_megatron.py."""

import io
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import zshard
from tests.fixtures.make_megatron import FOLDER, LAYERS, TENSORS, whole
from tests.support import assert_same

MOMENT = "optimizer.state.exp_avg."
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FOLDER / "0.16", tmp_path / "run")


@pytest.mark.parametrize("release", ["0.13", "0.16"])
def test_tensors_load_onto_another_sharding(release):
    expected = {name: whole(name, torch.bfloat16) for name in TENSORS}
    if release == "0.13":  # it has flattened ranges
        expected |= {MOMENT + name: -whole(name) for name in TENSORS}
    sharding = zshard.Sharding({"x": 3}, {"*layers*": [None, "x"], "*": ["x"]})
    for rank in range(3):
        found = zshard.load_sharded(
            FOLDER / release, sharding=sharding, rank=rank, select="*weight"
        )
        assert found.keys() == expected.keys()
        for name, tensor in expected.items():
            dim = int("layers" in name)
            assert_same(found[name], tensor.chunk(3, dim)[rank], name)


def test_objects_and_common_values_are_part_of_the_tree():
    tree = zshard.load_sharded(FOLDER / "0.16/iter_0000020")
    extra = tree["decoder.layers.mlp.linear_fc1._extra_state"]
    assert type(extra[1]) is io.BytesIO
    extra[1] = extra[1].getvalue()
    assert_same(extra, [None, b"fp8", torch.arange(3, dtype=torch.uint8), {"amax": 2.0}])
    assert tree["output_layer._extra_state"] is None
    assert tree["rng_state"] == [[[{"seed": 2 * pp + tp}] for tp in range(2)] for pp in range(2)]
    assert (tree["iteration"], tree["optimizer"]["param_groups"]) == (20, [{"lr": 0.1, "step": 20}])
    args = {"num_layers": LAYERS, "params_dtype": torch.bfloat16, "model_type": 1}
    assert tree["args"] == {**args, "exit_signal": 15}


def test_a_prepended_axis_splits_into_layers():
    name, layers = "decoder.layers.mlp.linear_fc2.weight", torch.nn.ModuleList()
    layers.extend(torch.nn.Linear(4, 3, bias=False) for _ in range(LAYERS))
    checkpoint = zshard.open(FOLDER / "0.13")
    parts = checkpoint[MOMENT + name].split([1] * LAYERS, 0)
    named = {f"layers/{n}.weight": part.reshape(3, 4) for n, part in enumerate(parts)}
    zshard.load_sharded(checkpoint.assign(named), {"layers": layers})
    assert_same(torch.stack([layer.weight for layer in layers]), -whole(name))


def test_it_converts_to_zshards_format(path, where):
    zshard.reshard(FOLDER / "0.13", path, zshard.Sharding({"x": 2}, {"*weight": ["x"]}), **where)
    assert zshard.diff(path, FOLDER / "0.13", **where).equal
    name = "decoder.layers.mlp.linear_fc1.weight"
    assert_same(zshard.load_sharded(path)[MOMENT + name], -whole(name))


@pytest.mark.parametrize(
    ("text", "folder"),
    [(b"\xef\xbb\xbf 020\r\n", "iter_0000020"), (b"0", "iter_0000000"), (b"release\n", "release")],
)
def test_a_run_opens_the_iteration_that_its_file_names(run, text, folder):
    (run / "iter_0000020").rename(run / folder)
    (run / "iter_0000030").mkdir()  # still being written
    (run / TRACKER).write_bytes(text)
    assert zshard.open(run).path == str(run / folder)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        (b"30", zshard.CheckpointNotFoundError, "'iter_0000030', which is not there.*iter_0000020"),
        (b"", zshard.CheckpointNotFoundError, "which is not there"),
        (b"../run/iter_0000020", zshard.CorruptCheckpointError, "outside its folder"),
        (b"\xff\xfe2\x000\x00", zshard.CorruptCheckpointError, TRACKER),
    ],
)
def test_a_run_whose_file_names_no_checkpoint(run, text, error, message):
    (run / TRACKER).write_bytes(text)
    with pytest.raises(error, match=message):
        zshard.open(run)


def test_a_lost_file_is_named(run):
    (run / "iter_0000020/__3_0.distcp").unlink()
    with pytest.raises(zshard.CorruptCheckpointError, match="__3_0.distcp.*missing"):
        zshard.load_sharded(run)


def test_megatrons_other_formats_are_refused_by_name(tmp_path):
    (tmp_path / "torch/mp_rank_00_000").mkdir(parents=True)
    (tmp_path / "zarr").mkdir()
    (tmp_path / "zarr/metadata.json").write_text('{"sharded_backend": "zarr"}')
    for name in ("torch", "zarr"):
        with pytest.raises(zshard.UnsupportedValueError, match=f"'{name}' format.*torch_dist"):
            zshard.open(tmp_path / name)


def test_ranges_that_do_not_fit_their_shape_are_damage(tmp_path):
    folder = shutil.copytree(FOLDER / "0.13/iter_0000020", tmp_path / "copy")
    index = dcp.FileSystemReader(FOLDER / "0.16/iter_0000020").read_metadata()
    name = "decoder.layers.mlp.linear_fc1.weight"
    for shape in [(4, 12), (5, 7), (4, 6, 3), (2**40, 2**40)]:
        index.mcore_data = {name: {"nd_reformulated_orig_global_shape": shape}}
        (folder / ".metadata").write_bytes(pickle.dumps(index))
        with pytest.raises(zshard.CorruptCheckpointError):
            zshard.open(folder)
