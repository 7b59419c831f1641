"""Checkpoints that DeepSpeed wrote, from tests/fixtures/make_deepspeed.py."""

import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zshard
from tests.fixtures.zero_model import Model, groups
from tests.ranks import run_ranks
from tests.support import ROOT, assert_same, bytes_read_by, on_linux

FOLDER = ROOT / "tests/fixtures/deepspeed"
RUNS = ["zero1-fp32", "zero1-bf16", "zero2-fp16", "zero2-elastic", "zero3-fp32", "zero3-bf16"]
MODEL = "mp_rank_00_model_states.pt"
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def expected(run, kind):
    found = load_file(FOLDER / f"{run}.safetensors").items()
    return {name.partition("/")[2]: t for name, t in found if name.startswith(f"{kind}/")}


def copy_of(run, tmp_path):
    return shutil.copytree(FOLDER / run / "global_step3", tmp_path / run)


class _WithoutDeepSpeed:
    """A pickle module for torch.load, which drops the classes of DeepSpeed."""

    __name__ = "pickle"

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return _Dropped if module.startswith("deepspeed") else super().find_class(module, name)


class _Dropped:
    def __init__(self, *args): ...


def edit(file, change):
    saved = torch.load(file, pickle_module=_WithoutDeepSpeed(), weights_only=False)
    change(saved.get("optimizer_state_dict", saved))
    torch.save(saved, file)


@pytest.mark.parametrize("run", RUNS)
def test_weights_and_moments_are_deepspeeds_own(run):
    tree = zshard.load_sharded(FOLDER / run, select=["model", "optim"])
    model, states = tree["model"], tree["optim"]["state"]
    assert list(model) == list(Model(0).state_dict())
    assert model["head.weight"] is model["embed.weight"]
    consolidated = expected(run, "zero_to_fp32")
    assert consolidated or run == "zero1-bf16"
    for name, tensor in (*consolidated.items(), *expected(run, "master").items()):
        assert_same(model[name], tensor, name)
    frozen = model["frozen.weight"]  # which zero_to_fp32 leaves out in stage 1
    assert_same(frozen, Model(0).frozen.weight.to(frozen.dtype))
    for field in ("exp_avg", "exp_avg_sq"):
        moments = expected(run, field)
        assert states.keys() == moments.keys()
        for name, tensor in moments.items():
            assert_same(states[name][field], tensor, name)
    for state in states.values():
        state["step"] += 1  # as an optimizer would, so they must not be one tensor
    assert {int(state["step"]) for state in states.values()} == {4}


@pytest.mark.parametrize("run", ["zero2-fp16", "zero3-fp32"])
def test_any_sharding_and_any_job_reads_them(run, path, where):
    sharding = zshard.Sharding({"x": 2}, {"*conv.weight*": [None, "x"]})
    options = {"select": ["model/conv.weight", "optim/state/conv.weight/exp_avg"]}
    zshard.reshard(FOLDER / run, path, sharding, **options, **where)
    for source in (FOLDER / run, path):
        tree = zshard.load_sharded(source, sharding=sharding, rank=1, **options)
        assert_same(tree["model"]["conv.weight"], expected(run, "master")["conv.weight"][:, 3:])
        moment = tree["optim"]["state"]["conv.weight"]["exp_avg"]
        assert_same(moment, expected(run, "exp_avg")["conv.weight"][:, 3:])


def resume(rank, runs):
    results = {}
    for run in runs:
        model = Model(1).float()
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        optimizer = torch.optim.AdamW(groups(model), lr=1.0)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        state = {"model": model, "optim": optimizer, "lr_scheduler": schedule, "global_steps": 0}
        state = zshard.load_sharded(FOLDER / run, state, collective=True)
        assert (state["global_steps"], schedule.last_epoch, schedule.gamma) == (3, 3, 0.9)
        model().backward()
        optimizer.step()
        assert {int(each["step"]) for each in optimizer.state.values()} == {4}
        results[run] = {name: p.detach().full_tensor() for name, p in model.named_parameters()}
    return results


def test_adamw_under_fsdp2_goes_on_as_deepspeed_did():
    found = run_ranks(4, resume, ["zero1-fp32", "zero3-fp32", "zero2-fp16", "zero3-bf16"])[0]
    for run in ("zero1-fp32", "zero3-fp32"):
        later = expected(run, "next")
        assert later.keys() == expected(run, "master").keys()
        for name, tensor in later.items():
            torch.testing.assert_close(found[run][name], tensor, rtol=0, atol=1e-6)


def test_a_fused_optimizers_count_of_steps_reaches_adamw(tmp_path):
    def as_apex(saved):
        optimizer = saved["base_optimizer_state"]
        for group, state in zip(
            optimizer["param_groups"], optimizer["state"].values(), strict=True
        ):
            group["step"] = int(state.pop("step"))
            del group["amsgrad"], group["foreach"], group["maximize"]

    folder = copy_of("zero1-fp32", tmp_path)
    for rank in range(2):
        edit(folder / OPTIMIZER.format(rank), as_apex)
    optimizer = torch.optim.AdamW(groups(model := Model(1)))
    zshard.load_sharded(folder, {"model": model, "optim": optimizer})
    model().backward()
    optimizer.step()
    torch.testing.assert_close(model.conv.weight, expected("zero1-fp32", "next")["conv.weight"])


def test_client_state_is_each_ranks_own_in_stage_3(tmp_path):
    tree = zshard.open(FOLDER / "zero3-fp32").tree
    assert (tree["epoch"], tree["seen"][:].tolist()) == (1, [0, 1, 2])
    assert dict(tree["position"]) == {0: 10, 1: 11, 2: 12}
    edit((folder := copy_of("zero1-fp32", tmp_path)) / MODEL, lambda s: s.update(model="gpt"))
    assert zshard.load_sharded(folder)["client_state"] == {"model": "gpt"}


def test_ties_hold_where_an_older_version_does_not_list_them(tmp_path):
    edit((folder := copy_of("zero2-fp16", tmp_path)) / MODEL, lambda s: s.pop("shared_params"))
    head = zshard.load_sharded(folder)["model"]["head.weight"]
    assert_same(head, expected("zero2-fp16", "master")["embed.weight"])


def test_a_placeholder_never_passes_for_a_frozen_parameter(tmp_path):
    folder = copy_of("zero3-bf16", tmp_path)
    edit(folder / f"zero_pp_rank_0_{MODEL}", lambda s: s.update(frozen_param_shapes=None))
    assert "model/frozen.weight" not in zshard.open(folder)


def test_state_that_is_not_by_element_is_refused_by_name(tmp_path):
    folder = copy_of("zero1-fp32", tmp_path)
    for rank in range(2):
        extra = {"absmax": torch.ones(2), "norm": torch.tensor(float(rank))}
        edit(
            folder / OPTIMIZER.format(rank),
            lambda s, extra=extra: s["base_optimizer_state"]["state"][0].update(extra),
        )
    for field in extra:
        with pytest.raises(zshard.UnsupportedValueError, match=f"conv.weight/{field}'.*partition"):
            zshard.load_sharded(folder, select=f"*conv.weight/{field}")
    assert zshard.load_sharded(folder, select=["model", "*exp_avg"])


@pytest.mark.parametrize("run", ["zero1-bf16", "zero2-fp16", "zero3-fp32"])
def test_any_missing_file_is_named(run, tmp_path):
    folder = copy_of(run, tmp_path)
    for file in sorted(folder.iterdir()):
        file.rename(tmp_path / "aside")
        with pytest.raises(zshard.CorruptCheckpointError, match=f"{file.name}' is missing"):
            zshard.open(folder)
        (tmp_path / "aside").rename(file)


@pytest.mark.parametrize(
    ("what", "change"),
    [
        ("step", lambda s: s["optimizer_state_dict"]["state"][0]["step"].add_(1)),
        ("sizes", lambda s: s["fp32_flat_groups"].reverse()),
        ("parameter groups", lambda s: s["fp32_flat_groups"].pop()),
        ("number of ranks", lambda s: s.update(partition_count=2)),
    ],
)
def test_a_file_from_another_save_is_refused(tmp_path, what, change):
    edit((folder := copy_of("zero3-fp32", tmp_path)) / OPTIMIZER.format(1), change)
    with pytest.raises(zshard.CorruptCheckpointError, match=f"{what}.*different saves"):
        zshard.open(folder)


@pytest.mark.parametrize(
    ("sign", "message"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline"),
        ("layer_02-model_states.pt", "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "experts"),
        ("offloaded_tensors/rank0", "NVMe"),
        ("zero/optimizer_state.pt", "universal"),
        ({"mp_world_size": 2}, "tensor or pipeline"),
        ({"ds_autoep_layers": [{}]}, "experts"),
        ({"param_shapes": None}, f"open '{MODEL}' itself"),
    ],
)
def test_other_parallelism_is_refused_by_name(tmp_path, sign, message):
    folder = copy_of("zero2-fp16", tmp_path)
    if isinstance(sign, dict):
        edit(folder / MODEL, lambda saved: saved.update(sign))
    else:
        (folder / sign).parent.mkdir(exist_ok=True)
        (folder / sign).touch()
    with pytest.raises(zshard.UnsupportedValueError, match=message):
        zshard.open(folder)


def test_a_trainers_folder_opens_as_its_gathered_weights(tmp_path):
    folder = shutil.copytree(FOLDER / "zero3-bf16", tmp_path / "checkpoint-3")
    save_file({"w": torch.ones(1)}, folder / "model.safetensors")
    assert list(zshard.open(folder)) == ["w"]


@on_linux
@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_reads_only_its_rows(path, stage):
    path.mkdir()
    weight, key = torch.rand(1024, 1024), "single_partition_of_fp32_groups"
    model = {"module": {}, "buffer_names": [], "param_shapes": [{"w": weight.shape}]}
    for rank, part in enumerate(weight.flatten().chunk(2)):
        flat = {"fp32_flat_groups" if stage == 3 else key: [part.clone()], "partition_count": 2}
        torch.save({"optimizer_state_dict": flat}, path / OPTIMIZER.format(rank))
        name = f"zero_pp_rank_{rank}_{MODEL}" if stage == 3 else MODEL
        torch.save({**model, "global_steps": 0}, path / name)
    options = {"sharding": zshard.Sharding({"x": 3}, {"*": ["x"]}), "rank": 1, "select": "model"}
    assert_same(zshard.load_sharded(path, **options)["model"]["w"], rows := weight.chunk(3)[1])
    assert bytes_read_by(lambda: zshard.load_sharded(path, **options)) < 1.05 * rows.nbytes


def test_they_load_from_an_object_store(s3):
    for file in (run := FOLDER / "zero3-bf16").rglob("*"):
        if file.is_file():
            s3.put(str(file.relative_to(run)), file.read_bytes())
    found = s3.load(select="model")["model"]["conv.weight"]
    assert_same(found, expected("zero3-bf16", "master")["conv.weight"])


def test_no_training_library_is_imported():
    program = (
        "import sys, zshard\n"
        "for path in sys.argv[1:]:\n"
        "    assert zshard.open(path).verify().ok\n"
        "assert not {'torch', 'deepspeed', 'megatron'} & set(sys.modules)"
    )
    sources = ["deepspeed/zero3-bf16", "megatron/0.13", "dcp/zstd", "dcp/torchao"]
    subprocess.run([sys.executable, "-c", program, *sources], check=True, cwd=FOLDER.parent)
