"""What the view of a checkpoint says of its model, its training and its storage."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dask.utils import format_bytes
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import zshard
from zshard.browse import overview
from zshard.storage.objects import ObjectStore

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def facts(source):
    checkpoint = source if isinstance(source, zshard.Checkpoint) else zshard.open(source)
    return dict(checkpoint._display().facts)


def saved(path, state, **options):
    zshard.save_sharded(path, state, **options)
    return facts(path)


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.fixture
def trained():
    """A tied head, buffers, a parameter with an unusual name, and two learning rates."""
    model = nn.ModuleDict(
        {"embed": nn.Embedding(50, 8), "norm": nn.BatchNorm1d(8), "head": nn.Linear(8, 50)}
    )
    model["head"].weight = model["embed"].weight
    model.gain = nn.Parameter(torch.ones(3))
    first, *rest = model.parameters()
    optimizer = torch.optim.AdamW([{"params": [first], "lr": 1e-4}, {"params": rest}], lr=3e-3)
    for _ in range(2):
        sum(parameter.sum() for parameter in model.parameters()).backward()
        optimizer.step()
    return model, optimizer


def test_totals_equal_torchs(path, trained):
    model, optimizer = trained
    found = saved(path, {"model": model, "optim": optimizer, "step": 1200})
    moments = [t for state in optimizer.state.values() for t in state.values()]
    weights = [*model.parameters(), *model.buffers()]
    assert found["parameters"] == str(sum(parameter.numel() for parameter in model.parameters()))
    assert found["model"] == f"{format_bytes(sum(t.nbytes for t in weights))} of float32"
    assert found["optimizer"] == f"{format_bytes(sum(t.nbytes for t in moments))} of float32"
    assert (found["step"], found["learning rate"]) == ("1,200", "0.0001, 0.003")
    checkpoint = zshard.open(path)
    assert all(re.search(f"{key} +{re.escape(v)}\n", repr(checkpoint)) for key, v in found.items())
    assert re.search(r"model/head.weight .* tied\n", repr(checkpoint))
    headings = re.findall(r"<details( open)?>.*?<bdi>(\w+)", checkpoint._repr_html_())
    assert headings == [(" open", "model"), ("", "optim"), ("", "values")]


def test_other_programs_layouts(tmp_path, trained):
    model, optimizer = trained
    weights, by_name = get_state_dict(model, optimizer)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    flat = get_state_dict(model, optimizer, options=options)[1]
    lightning = {"state_dict": weights, "optimizer_states": [optimizer.state_dict()]}
    torch.save(lightning | {"global_step": 5}, tmp_path / "lightning.pt")
    dcp.save({"app": {"model": weights, "optim": by_name}}, checkpoint_id=tmp_path / "dcp")
    titan = {**weights, "optimizer": flat, "train_state": {"step": torch.tensor(9)}}
    zshard.save_sharded(tmp_path / "titan", titan | {"random": zshard.PerRank(1)})
    files = {"trainer_state.json": json.dumps({"global_step": 40}).encode()}
    zshard.save_sharded(tmp_path / "trainer", {"model": model, "optimizer": optimizer}, files=files)
    expected = {
        "lightning.pt": ("5 (global_step)", "at most 469 in 'state_dict'"),  # `gain` is unknown
        # DCP stores a tied weight twice.
        "dcp": ("2 (the optimizer's count for its first parameter)", "at most 869 in 'app/model'"),
        "titan": ("9 (train_state/step)", "469"),
        "trainer": ("40 (trainer_state.json)", "469"),
    }
    for name, pair in expected.items():
        found = facts(tmp_path / name)
        assert (found["step"], found["parameters"]) == pair
        assert found["learning rate"] == "0.0001, 0.003"
        assert found["optimizer"] == "3.68 kiB of float32"


PACKED = "not counted, since weights are packed or quantized"
FP8 = ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize(
    ("state", "parameters"),
    [
        ({"a.weight": ones(4, 4), "a.position_ids": ones(9, dtype="int64")}, "16"),
        ({"a.weight": ones(4, 4), "a.table": ones(5)}, "at most 21"),
        ({"a.weight": ones(4, 4), "attn.bias": ones(1, 1, 3, 3)}, "at most 25"),
        ({"a.weight": ones(4, 4), "attn.bias": ones(1, 1, 3, 3, dtype="uint8")}, "16"),
        ({"a.weight": ones(4, 4), "experts.down_proj": ones(2, 2, 2)}, "24"),
        ({"shared.weight": ones(4, 4), "embed_tokens.weight": ones(4, 4)}, "at most 32"),
        ({"a.weight": ones(4, 4), "criterion.weight": ones(2)}, "at most 18"),
        ({"a.weight": ones(4, 4, dtype=FP8), "a.weight_scale_inv": ones(2, 2)}, "16"),
        ({"model": {"a.qweight": ones(4, 4, dtype="int32"), "a.scales": ones(4)}}, PACKED),
        ({"a.weight": ones(8, 1, dtype="uint8")}, PACKED),
        ({"a.weight": ones(8, 1, dtype="float16"), "a.weight.absmax": ones(1)}, PACKED),
        ({"model": {"a.weight": ones(4), "b.weight": zshard.PerRank(ones(4))}}, "not counted"),
        ({"model": {"weight": ones(1500, 1000, dtype="float16")}}, "1,500,000 (1.5 million)"),
        ({"model": {"a.weight": ones(4)}, "grads": {"a.weight": ones(4)}}, "4"),
        ({"g": {"a.weight": ones(4)}, "d": {"a.weight": ones(2)}}, "4 in 'g'; 2 in 'd'"),
        ({"images": ones(4, 4), "config": {"model": {"width": 4}}}, None),
        ({f"layer{n}": {"a.weight": ones(2)} for n in range(20)}, None),
    ],
)
def test_a_count_of_parameters_is_right_or_says_less(path, state, parameters):
    assert saved(path, state).get("parameters") == parameters


@pytest.mark.parametrize(
    ("state", "attrs", "step", "rate"),
    [
        ({}, {"step": 3, "lr": 0.5}, "3 (attrs['step'])", "0.5 (attrs['lr'])"),
        ({"loader": {"step": 3}, "hyper_parameters": {"lr": 0.1}}, {}, None, None),
        ({"step": True, "lr": "high"}, {"step": 10**400}, None, None),
        ({"step": ones(2), "iteration": 1.5}, {}, None, None),
        ({"step": 3, "global_step": 503}, {}, "503 (global_step)", None),
        ({"s": {"_last_lr": [0.25], "_schedulers": [{"_last_lr": [1.0]}]}}, {}, None, "0.25"),
        ({"opt": {"param_groups": [{"lr": np.array(0.5)}, {"lr": None}]}}, {}, None, "0.5"),
        (
            {"opt": {"param_groups": [{"lr": n / 8} for n in range(1, 500)]}},  # a large value
            {},
            None,
            "0.125 to 62.375, 499 different rates",
        ),
    ],
)
def test_the_step_and_learning_rate(path, state, attrs, step, rate):
    found = saved(path, {"w": ones(1), **state}, attrs=attrs)
    assert (found.get("step"), found.get("learning rate")) == (step, rate)


@pytest.mark.parametrize(
    ("logs", "rate"),
    [
        (
            [{"step": n, "learning_rate": n / 100} for n in (10, 20)] + [{"step": 25, "loss": 1}],
            "0.2 (logged at step 20)",
        ),
        ([], None),
        ([{"step": 1, "learning_rate": "high"}], None),
        ([None], None),
    ],
)
def test_a_trainer_folders_rate_is_the_last_that_was_logged(path, logs, rate):
    files = {"trainer_state.json": json.dumps({"log_history": logs}).encode()}
    assert saved(path, {"w": ones(1)}, files=files).get("learning rate") == rate


def test_a_few_values_tell_an_output_layer_from_a_copy_of_the_embedding(tmp_path, s3):
    rng = np.random.default_rng(0)
    state = {name: rng.random((1024, 320)) for name in ("embed.weight", "lm_head.weight")}
    zshard.save_sharded(tmp_path / "native", state)
    zshard.export(tmp_path / "native", s3.url, storage_options=s3.options)
    assert facts(tmp_path / "native")["parameters"] == facts(s3.open())["parameters"] == "655,360"
    np.savez_compressed(tmp_path / "inflated.npz", **state)
    assert facts(tmp_path / "inflated.npz")["parameters"] == "at most 655,360"


def test_the_stored_size_is_shown_where_it_is_quick_to_find(place, monkeypatch):
    place.save({"w": ones(4096), "v": ones(4)}, compression="zstd", layout="plain")
    checkpoint = place.open()
    size = format_bytes(checkpoint.stored_bytes)
    assert facts(checkpoint)["stored"] == f"{size}, plain layout, zstd"
    assert facts(checkpoint)["format"] == "zshard"
    monkeypatch.setattr(overview, "_MOST_FILES", 3)
    monkeypatch.setattr(overview, "_MOST_OBJECTS", 3)
    monkeypatch.setattr(ObjectStore, "statuses", lambda _: pytest.fail("it listed the store"))
    assert facts(checkpoint)["stored"] == "plain layout, zstd"
    assert "stored" not in facts(checkpoint.assign({"v": None}))


def test_a_view_outlives_its_files(path):
    state = {"step": np.array(3), "param_groups": [{"lr": n / 8} for n in range(500)]}
    assert saved(path, state, files={"trainer_state.json": b"[not json"})["step"] == "3"
    checkpoint = zshard.open(path)
    shutil.rmtree(path)
    assert list(facts(checkpoint)) == ["format", "tensors", "stored"]
    assert facts(checkpoint)["stored"] == "plain layout, uncompressed"
