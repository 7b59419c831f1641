"""The folders that DCP writes with other options than its defaults."""

import io
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from numcodecs import zstd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import zshard
from tests.fixtures.make_dcp import FOLDER, WEIGHT
from tests.ranks import run_ranks
from tests.support import assert_same, bytes_read_by, on_linux
from tests.torch_versions import needs_torch
from zshard import CorruptCheckpointError, UnsupportedValueError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

WHOLE = torch.arange(35.0).reshape(7, 5)


def save_variants(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2))
    state = {
        "rows": distribute_tensor(WHOLE, mesh, [Replicate(), Shard(0)]),
        "blocks": distribute_tensor(WHOLE, mesh, [Shard(0), Shard(1)]),
        "same": {"w": torch.ones(3), "step": 7},
    }
    safetensors = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(folder / "safetensors", serialization_format=safetensors)
    dcp.save(state, storage_writer=writer)
    state["own"] = {"rng": torch.full((2,), rank), "position": rank // 2}
    dcp.save(state, checkpoint_id=folder / "alone", use_collectives=False)
    own = zshard.load_sharded(
        folder / "alone", {"own": {"rng": torch.tensor([9, 9])}}, strict=False
    )
    return own["own"]["rng"].tolist(), zshard.load_sharded(folder / "alone")["own"]["position"]


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    if torch.__version__ < "2.9":
        pytest.skip("torch has use_collectives=False only from 2.9")
    folder = tmp_path_factory.mktemp("variants")
    return folder, run_ranks(4, save_variants, folder)


@pytest.mark.parametrize("name", ["safetensors", "alone"])
def test_other_serializations_and_an_index_for_each_rank(variants, name, path):
    expected = {"rows": WHOLE, "blocks": WHOLE, "same": {"w": torch.ones(3), "step": 7}}
    zshard.reshard(source := variants[0] / name, path)
    for each in (source, path):
        assert_same(zshard.load_sharded(each, select=list(expected)), expected)


def test_without_collectives_each_rank_keeps_its_own_values(variants):
    folder, loaded = variants
    assert loaded == [([rank, rank], rank // 2) for rank in range(4)]
    with pytest.warns(zshard.ZshardWarning, match="'own/rng', 'own/position' had a value for each"):
        zshard.load_sharded(folder / "alone")


@pytest.mark.parametrize(
    "lost", [["__1.metadata"], ["__3.metadata"], ["__3.metadata", "__3_0.distcp"]]
)
def test_a_rank_that_did_not_finish(variants, path, lost):
    shutil.copytree(variants[0] / "alone", path)
    for name in lost:
        (path / name).unlink()
    with pytest.raises(CorruptCheckpointError, match="hole" if lost[1:] else lost[0]):
        zshard.open(path)


def save_as_ranks(path, states, **options):
    """The folder of `use_collectives=False`, with one process standing for each rank in turn."""
    for rank, state in enumerate(states):
        writer, planner = dcp.FileSystemWriter(path, **options), dcp.DefaultSavePlanner()
        planner.set_up_planner(state, writer.storage_meta(), True)
        writer.set_up_storage_writer(True, rank=rank, use_collectives=False)
        plans, index = planner.create_global_plan(
            [writer.prepare_local_plan(planner.create_local_plan())]
        )
        (plan,) = writer.prepare_global_plan(plans)
        writer.finish(index, [writer.write_data(planner.finish_plan(plan), planner).wait()])


@needs_torch("2.9", "use_collectives=False")
@pytest.mark.filterwarnings("ignore:Detected an existing")
@pytest.mark.parametrize("way", ["default", "no CRCs", "safetensors", "zstd"])
def test_copies_that_differ_in_one_element_on_one_rank_are_told_apart(path, way, monkeypatch):
    options = {
        "safetensors": {"serialization_format": dcp.filesystem.SerializationFormat.SAFETENSORS},
        "zstd": {"_extensions": [Extension(zstd.compress)]},
    }
    monkeypatch.setattr(torch.serialization, "get_crc32_options", lambda: way != "no CRCs")
    same = torch.rand(30_000)
    states = [
        {"same": same, "large": same.clone(), "small": torch.zeros(3), "at": 1} for _ in range(12)
    ]
    states[7]["large"][15_000] = states[9]["small"][1] = states[10]["at"] = 2
    save_as_ranks(path, states, **options.get(way, {}))
    assert_same(zshard.load_sharded(path, select="same"), {"same": same})
    everyone = zshard.Sharding({"x": 12}, {})
    for rank in (0, 7, 9, 10):
        assert_same(zshard.load_sharded(path, sharding=everyone, rank=rank), states[rank])


@on_linux
@needs_torch("2.9", "use_collectives=False")
@pytest.mark.filterwarnings("ignore:Detected an existing")
def test_equal_copies_are_not_read_to_compare_them(path):
    save_as_ranks(path, [{"w": torch.rand(1 << 20)}] * 4)
    zshard.open(path)
    assert bytes_read_by(lambda: zshard.open(path)) < 100_000


def test_the_zstd_extension(where, path):
    expected = {"model": {"0.weight": WEIGHT}, "pair": (7, torch.ones(2))}
    assert_same(zshard.load_sharded(FOLDER / "zstd"), expected)
    zshard.reshard(FOLDER / "zstd", path, zshard.Sharding({"x": 3}, {"*t": [None, "x"]}), **where)
    assert_same(zshard.load_sharded(path), expected)


class Extension:
    """Compresses an item as it closes, as DCP's does where the zstandard package is installed."""

    def __init__(self, encode, name="stream.zstd/1"):
        self.encode, self.get_descriptor = encode, lambda: name

    def transform_to(self, output):
        buffer = io.BytesIO()
        buffer.close = lambda: output.write(self.encode(buffer.getvalue()))
        return buffer


def save_with(extension, path, tensor):
    dcp.save({"w": tensor}, storage_writer=dcp.FileSystemWriter(path, _extensions=[extension]))


@on_linux
@needs_torch("2.7", "extensions")
def test_a_large_compressed_shard_is_not_decompressed_for_each_window(path):
    def in_two_frames(data):
        return zstd.compress(data[:1000], 1, True) + zstd.compress(data[1000:], 1)

    save_with(Extension(in_two_frames), path, w := torch.arange(12 << 20).int().view(-1, 1024))
    assert torch.equal(zshard.load_sharded(path)["w"], w)
    assert bytes_read_by(zshard.open(path).verify) < 1.5 * (path / "__0_0.distcp").stat().st_size


@needs_torch("2.7", "extensions")
@pytest.mark.parametrize(
    ("extension", "error", "message"),
    [
        (Extension(bytes, "stream.rot13/1"), UnsupportedValueError, "rot13"),
        (Extension(bytes), CorruptCheckpointError, "not zstd"),
        (Extension(lambda data: zstd.compress(data)[:-9]), CorruptCheckpointError, "cut short"),
        (
            Extension(lambda _: b"\x28\xb5\x2f\xfd\0\x58" + b"\2\0\x10\0" * 9999 + b"\3\0\x10\0"),
            CorruptCheckpointError,
            "expands to far more",
        ),
    ],
)
def test_other_extensions_and_damaged_streams(path, extension, error, message):
    save_with(extension, path, WHOLE)
    with pytest.raises(error, match=message):
        zshard.load_sharded(path)


def test_torchaos_float8_weights_are_read_and_its_quantized_ones_are_refused_by_name():
    found = zshard.load_sharded(FOLDER / "torchao", select="float8")
    assert_same(found, {"float8": {"0.weight": WEIGHT}})
    with pytest.raises(UnsupportedValueError, match="'int8/0.weight'.*Int8Tensor.*select="):
        zshard.load_sharded(FOLDER / "torchao")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_what_others_add_to_the_index_is_passed_over(tmp_path, path):
    dcp.save({"w": WHOLE}, checkpoint_id=path)
    index = dcp.FileSystemReader(path).read_metadata()
    index.all_local_plans = [dcp.SavePlan([]), MakesAFolder(tmp_path / "ran")]
    (path / ".metadata").write_bytes(pickle.dumps(index))
    assert_same(zshard.load_sharded(path), {"w": WHOLE})
    index.storage_data = dict.fromkeys(index.storage_data, MakesAFolder(tmp_path / "ran"))
    (path / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(UnsupportedValueError, match="mkdir.*never runs a pickle"):
        zshard.open(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["meta.pt", "common.pt"])
def test_the_values_beside_dcps_files_are_part_of_the_tree(path, file):
    dcp.save({"model": {"w": WHOLE}}, checkpoint_id=path)
    torch.save({"epoch": 3, "rng": torch.ones(2), "model": "gpt"}, path / file)
    expected = {"model": {"w": WHOLE}, "epoch": 3, "rng": torch.ones(2), file: {"model": "gpt"}}
    assert_same(zshard.load_sharded(path), expected)


def test_a_value_of_an_unknown_class_there_does_not_stop_a_load(path):
    dcp.save({"w": WHOLE}, checkpoint_id=path)
    torch.save({"options": {"lr": 0.5, "activation": torch.nn.ReLU()}}, path / "meta.pt")
    with pytest.warns(zshard.ZshardWarning, match="cannot read them: 'options/activation'"):
        assert_same(zshard.load_sharded(path), {"w": WHOLE, "options": {"lr": 0.5}})


def test_another_programs_file_of_that_name_is_passed_over(path):
    dcp.save({"w": WHOLE}, checkpoint_id=path)
    (path / "meta.pt").write_bytes(pickle.dumps({"epoch": 3}))
    with pytest.warns(zshard.ZshardWarning, match="meta.pt' is not from torch.save"):
        assert_same(zshard.load_sharded(path), {"w": WHOLE})
