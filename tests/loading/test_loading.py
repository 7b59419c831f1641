"""Loading into a state, in one process."""

import os
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import zshard
from tests.models import Model
from tests.support import assert_same, noise
from zshard import CheckpointNotFoundError, MismatchError, ZshardWarning


def weights(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def test_tensors_are_filled_in_place_wherever_they_are(path):
    saved = {
        "t": (1, torch.arange(3)),
        "scalar": torch.tensor(2.5),
        "empty": torch.ones(0, 16),
        "step": 7,
    }
    zshard.save_sharded(path, saved)
    inner, scalar = torch.zeros(3, dtype=torch.int64), torch.tensor(0.0)
    target = {"t": (0, inner), "scalar": scalar, "empty": torch.ones(0, 16), "step": 0}
    assert zshard.load_sharded(path, target) is target
    assert_same(target, saved)
    assert target["t"][1] is inner
    assert target["scalar"] is scalar


def test_dicts_of_tensors_say_what_is_wanted_and_elsewhere_the_checkpoint_wins(path):
    saved = {
        "d": {"a": torch.ones(1), "b": torch.ones(1)},
        "list": [torch.ones(2), torch.ones(3), 4],
        "cfg": {"x": 1},
    }
    zshard.save_sharded(path, {**saved, "unwanted": 1})
    first = torch.zeros(2)
    target = {"d": {"a": torch.zeros(1)}, "list": [first, torch.zeros(9)], "cfg": {"stale": 2}}
    assert_same(zshard.load_sharded(path, target), {**saved, "d": {"a": torch.ones(1)}})
    assert target["list"][0] is first


def test_autograd_notices_a_load(path):
    layer = nn.Linear(2, 2)
    zshard.save_sharded(path, layer)
    loss = layer(torch.ones(2, requires_grad=True)).sum()
    zshard.load_sharded(path, layer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tied_head_is_stored_once_and_loads_under_both_names(path):
    model = Model(tied=True)
    zshard.save_sharded(path, model)
    assert not (path / "head.weight").exists()
    tree = zshard.load_sharded(path)
    assert tree["head.weight"] is tree["embed.weight"]
    for tied in (True, False):
        assert_same(weights(zshard.load_sharded(path, Model(1, tied))), weights(model))


def test_different_tensors_cannot_go_into_tied_parameters(path):
    zshard.save_sharded(path, Model())
    target = Model(1, tied=True)
    with pytest.raises(MismatchError, match="'embed.weight' and 'head.weight' are tied"):
        zshard.load_sharded(path, target)
    assert_same(weights(target), weights(Model(1, tied=True)))


def test_equal_copies_or_any_one_name_satisfy_tied_parameters(tmp_path):
    copies = weights(Model(tied=True))
    zshard.save_sharded(tmp_path / "both", copies)
    zshard.save_sharded(tmp_path / "one", {k: v for k, v in copies.items() if k != "embed.weight"})
    for name in ("both", "one"):
        assert_same(weights(zshard.load_sharded(tmp_path / name, Model(1, tied=True))), copies)


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (70000.0, torch.float32, torch.float16),
        (1000.0, torch.bfloat16, torch.float8_e4m3fn),
        (float("inf"), torch.float32, torch.float8_e4m3fn),
        (300, torch.int64, torch.int8),
        (-1, torch.int64, torch.uint64),
        (2, torch.int8, torch.bool),
        (2**24 + 1, torch.int32, torch.float32),
        (1.0, torch.float32, torch.int32),
        (1j, torch.complex64, torch.float32),
    ],
)
def test_a_cast_that_loses_a_value_is_an_error(path, value, source, target):
    zshard.save_sharded(path, {"w": torch.tensor([0, value], dtype=source)})
    with pytest.raises(MismatchError, match=f"'w'.*{str(target)[6:]}"):
        zshard.load_sharded(path, {"w": torch.zeros(2, dtype=target)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e5m2])
def test_floats_cast_as_torch_does_and_integers_stay(path, dtype):
    state = {"w": torch.cat([torch.randn(5000), torch.tensor([-torch.inf])]), "n": torch.arange(3)}
    zshard.save_sharded(path, state)
    assert_same(zshard.load_sharded(path, dtype=dtype), {**state, "w": state["w"].to(dtype)})
    target = {"w": torch.zeros(5001, dtype=dtype), "n": torch.zeros(3, dtype=torch.int8)}
    assert_same(
        zshard.load_sharded(path, target), {"w": state["w"].to(dtype), "n": state["n"].char()}
    )


def test_each_leaf_comes_back_in_its_framework_unless_told(path):
    zshard.save_sharded(path, {"t": torch.ones(1), "a": np.ones(1)})
    for framework, kinds in (
        (None, [torch.Tensor, np.ndarray]),
        ("numpy", [np.ndarray] * 2),
        ("torch", [torch.Tensor] * 2),
    ):
        assert list(map(type, zshard.load_sharded(path, framework=framework).values())) == kinds


def test_one_error_lists_every_problem_and_nothing_is_touched(path):
    zshard.save_sharded(path, {"model": Model(), "step": 3})
    model = Model(1)
    model.layers["0"].up = nn.Linear(10, 15, bias=False)
    model.layers["1"].gate = nn.Linear(1, 1, bias=False)
    before, state = weights(model), {"model": model, "step": 0, "stpe": 0}
    with pytest.raises(MismatchError) as caught:
        zshard.load_sharded(path, state)
    for expected in (
        "'model/layers.0.up.weight' is stored as a tensor of shape (14, 10), not as",
        "a tensor of shape (15, 10)",
        "'model/layers.1.gate.weight' is not in the checkpoint",
        "'stpe' is not in the checkpoint (nearest: 'step')",
        "'model/layers.0.up.bias' is stored, but the module lacks it",
    ):
        assert expected in str(caught.value)
    assert_same(weights(model), before)
    assert state["step"] == 0


def test_strict_false_skips_with_a_warning(path):
    saved = nn.Linear(2, 2)
    zshard.save_sharded(path, {"m": saved})
    state = {"m": nn.Linear(2, 2, bias=False), "new": 5}
    with pytest.warns(ZshardWarning, match="checkpoint lacks 'new'.*state lacks 'm/bias'"):
        zshard.load_sharded(path, state, strict=False)
    assert torch.equal(state["m"].weight, saved.weight)
    assert state["new"] == 5


def test_a_model_with_fewer_layers_is_not_loaded_silently(path):
    zshard.save_sharded(path, Model())
    with pytest.warns(ZshardWarning, match="lacks their modules: 'layers.1.norm.weight'"):
        zshard.load_sharded(path, Model(1).as_stage(0))


def test_select_saves_and_loads_only_lora_weights(path):
    def adapted(seed):
        model = Model(seed)
        model.layers["0"].lora_a = nn.Linear(2, 2, bias=False)
        return model

    saved, target = adapted(0), adapted(1)
    zshard.save_sharded(path, {"model": saved, "unsavable": print}, select="*lora*")
    assert list(zshard.open(path)) == ["model/layers.0.lora_a.weight"]
    expected = {**weights(target), "layers.0.lora_a.weight": saved.layers["0"].lora_a.weight}
    zshard.load_sharded(path, {"model": target, "step": 0}, select="*lora*")
    assert_same(weights(target), expected)
    target.lora_b = nn.Linear(1, 1)
    with pytest.raises(MismatchError, match="'model/lora_b.weight' is not in"):
        zshard.load_sharded(path, {"model": target}, select="*lora*")


def test_select_prunes_without_rerooting(path):
    zshard.save_sharded(path, {"a": {"x": np.ones(1), "y": 2}, "ab": 3, "cfg": {"lr": 1, "wd": 2}})
    assert_same(zshard.load_sharded(path, select="a"), {"a": {"x": np.ones(1), "y": 2}})
    target = {"ab": 0, "cfg": {"lr": 0, "wd": 0}}
    assert zshard.load_sharded(path, target, select="cfg/lr") == {
        "ab": 0,
        "cfg": {"lr": 1, "wd": 0},
    }
    with pytest.raises(MismatchError, match="select='b' matches nothing"):
        zshard.load_sharded(path, select=["a", "b"])


@pytest.mark.parametrize("rename", [{"model/": ""}, lambda name: name.removeprefix("model/")])
def test_select_comes_before_rename(path, rename):
    zshard.save_sharded(path, {"model": Model(), "step": 1})
    target = zshard.load_sharded(path, Model(1), select="model", rename=rename)
    assert_same(weights(target), weights(Model()))
    target.extra = nn.Linear(1, 1)
    with pytest.raises(MismatchError, match="'extra.weight' is not in"):
        zshard.load_sharded(path, target, select="model", rename=rename)


def test_rename(path):
    zshard.save_sharded(path, {"a": {"b": np.ones(1), "c": [np.ones(2), Counter({3: 1})]}, "z": 1})
    renamed = zshard.load_sharded(path, rename={"a/": "z2/", "a/b": "a/x", "z": "a/z"})
    assert_same(
        renamed, {"a": {"x": np.ones(1), "z": 1}, "z2": {"c": [np.ones(2), Counter({3: 1})]}}
    )
    for rename, message in (
        ({"a/b": "z"}, "both 'a/b' and 'z'"),
        ({"q": ""}, "start no name"),
        ({"z": "a"}, "both be named"),
        (lambda _: None, "not a name"),
    ):
        with pytest.raises(MismatchError, match=message):
            zshard.load_sharded(path, rename=rename)


def test_wrappers_leave_no_prefix_but_a_real_child_named_module_does(path):
    wrapped = Model()
    wrapped.layers["0"] = torch.compile(checkpoint_wrapper(wrapped.layers["0"]), backend="eager")
    state = {
        "model": torch.compile(wrapped, backend="eager"),
        "ema": torch.optim.swa_utils.AveragedModel(Model(2)),
    }
    zshard.save_sharded(path, state)
    tree = zshard.load_sharded(path)
    assert_same(tree["model"], weights(Model()))
    assert "module.embed.weight" in tree["ema"]
    wrapped.layers["0"].up.weight.data.zero_()
    zshard.load_sharded(path, state)
    assert torch.equal(wrapped.layers["0"].up.weight, Model().layers["0"].up.weight)


class WithExtra(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def test_a_modules_extra_state_comes_back_as_saved(path):
    extra = {"scale": torch.ones(3), "history": [1, 2]}
    zshard.save_sharded(path, WithExtra(extra))
    assert_same(
        zshard.load_sharded(path, WithExtra({"scale": torch.ones(1), "old": 1})).extra, extra
    )


def test_meta_parameters_keep_their_identity_ties_and_optimizer(path):
    saved = Model(tied=True)
    zshard.save_sharded(path, saved)
    with torch.device("meta"):
        model = Model(tied=True)
        model.register_buffer("table", torch.ones(2), persistent=False)
    before = list(model.parameters())
    before[1].requires_grad_(False).note = "kept"
    with pytest.warns(ZshardWarning, match="still on the meta device.*'table'"):
        zshard.load_sharded(path, model, device="cpu")
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight
    assert (before[0].requires_grad, before[1].requires_grad, before[1].note) == (
        True,
        False,
        "kept",
    )
    assert_same(weights(model), weights(saved))


def test_a_sharding_fills_plain_local_tensors(path):
    zshard.save_sharded(path, saved := nn.Linear(4, 6))
    local = zshard.load_sharded(
        path, nn.Linear(4, 3), sharding=zshard.Sharding({"tp": 2}, {"*": ["tp"]}), rank=1
    )
    assert torch.equal(local.weight, saved.weight[3:])


@pytest.mark.parametrize(
    "target",
    [
        torch.zeros(1).expand(3),
        np.broadcast_to(0.0, 3),
        np.lib.stride_tricks.as_strided(np.ones(1), (3,), (0,)),
    ],
)
def test_targets_that_cannot_be_written(path, target):
    zshard.save_sharded(path, {"w": torch.arange(3.0)})
    with pytest.raises(MismatchError, match="expanded|read-only"):
        zshard.load_sharded(path, {"w": target})


def test_an_unknown_object_is_not_replaced_behind_its_owners_back(path):
    zshard.save_sharded(path, {"app": {"model": Model()}})
    with pytest.raises(zshard.UnsupportedValueError, match="'app'"):
        zshard.load_sharded(path, {"app": type("App", (), {"model": Model()})()})


def test_wrong_paths_say_what_is_there(tmp_path):
    zshard.save_sharded(tmp_path / "run/100", {"w": np.ones(1)})
    for wrong, message in (
        ("run/10", "no checkpoint at .*nearest: '100'"),
        ("run", "holds steps such as '100'"),
        ("run/100/w", "part of a zshard checkpoint"),
        ("run/100/zarr.json", "give the checkpoint's folder"),
    ):
        with pytest.raises(CheckpointNotFoundError, match=message):
            zshard.load_sharded(tmp_path / wrong)
    assert os.listdir(tmp_path / "run") == ["100"]
    with pytest.raises(KeyError, match="nearest: 'w'"):
        zshard.open(tmp_path / "run/100")["model/w"]
    with pytest.raises(zshard.UnsupportedValueError, match="expected a path"):
        zshard.save_sharded({"w": 1}, "run")


def test_progress(path, capsys):
    calls = []
    zshard.save_sharded(
        path, {"w": np.ones(3 << 20)}, progress=lambda *counts: calls.append(counts)
    )
    assert calls == sorted(calls)
    assert len(calls) > 1
    assert calls[-1] == (24 << 20, 24 << 20)
    zshard.load_sharded(path)
    assert not capsys.readouterr().err
    zshard.load_sharded(path, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("rename", [None, {"model/": "module."}])
def test_a_selection_that_reaches_no_target_is_an_error(path, rename):
    zshard.save_sharded(path, {"model": Model()})
    with pytest.raises(MismatchError, match="select= chose .*none has a target"):
        zshard.load_sharded(path, {"net": Model(1)}, select="model", rename=rename)


@pytest.mark.parametrize("rename", [{"teacher/": "student/"}, lambda name: "student" + name[7:]])
def test_a_name_that_was_renamed_away_is_not_missing(path, rename):
    zshard.save_sharded(path, {"teacher": Model()})
    state = zshard.load_sharded(
        path, {"teacher": Model(1), "student": Model(2)}, select="teacher", rename=rename
    )
    assert_same([weights(model) for model in state.values()], [weights(Model(1)), weights(Model())])


def test_lists_that_hold_parameters_are_never_dropped(tmp_path):
    zshard.save_sharded(tmp_path / "model", {"model": Model()})
    zshard.save_sharded(tmp_path / "list", {"list": [torch.ones(2)]})
    zshard.save_sharded(tmp_path / "root", [torch.ones(2), torch.ones(3)])
    for name, state in (
        ("model", {"model": list(Model().parameters())}),
        ("list", {"list": [nn.Parameter(torch.zeros(2)) for _ in range(2)]}),
        ("root", [torch.zeros(5), torch.zeros(3)]),
        ("root", [torch.zeros(2), torch.zeros(3), torch.zeros(4)]),
    ):
        with pytest.raises(MismatchError):
            zshard.load_sharded(tmp_path / name, state)


def test_select_reaches_into_lists_and_empty_dicts(path):
    zshard.save_sharded(
        path,
        {"list": [torch.ones(1), torch.ones(2)], "cfg": {"lr": 1, "wd": 2}},
        select=["list/1", "cfg"],
    )
    state = {"list": [torch.zeros(1), torch.zeros(2)], "cfg": {}}
    zshard.load_sharded(path, state, select=["list/1", "cfg/lr"])
    assert_same(state, {"list": [torch.zeros(1), torch.ones(2)], "cfg": {"lr": 1}})


def test_targets_that_share_memory_must_agree(tmp_path):
    def views(fused):
        return {"qkv": fused, "q": fused[:2], "even": fused[:, ::2], "odd": fused[:, 1::2]}

    zshard.save_sharded(tmp_path / "same", saved := views(torch.randn(6, 4)))
    assert_same(zshard.load_sharded(tmp_path / "same", views(torch.zeros(6, 4))), saved)
    zshard.save_sharded(tmp_path / "other", {**saved, "q": torch.ones(2, 4)})
    with pytest.raises(MismatchError, match="shares memory with another"):
        zshard.load_sharded(tmp_path / "other", views(torch.zeros(6, 4)))


class Average:
    def __init__(self):
        self.state = {"count": torch.zeros(())}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_state_that_a_fresh_object_lacks_is_not_dropped_silently(path):
    (saved := Average()).state["shadow"] = torch.ones(2)
    zshard.save_sharded(path, {"ema": saved})
    with pytest.warns(ZshardWarning, match="own state_dict lacks them: 'ema/shadow'"):
        zshard.load_sharded(path, {"ema": Average()})


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
def test_modules_that_resize_their_buffers_as_they_load(path):
    from torch.ao.quantization import PerChannelMinMaxObserver

    (saved := PerChannelMinMaxObserver())(torch.randn(4, 3))
    zshard.save_sharded(path, saved)
    assert_same(weights(zshard.load_sharded(path, PerChannelMinMaxObserver())), weights(saved))


def test_tensors_can_still_be_resized_after_a_save_or_load(path):
    zshard.save_sharded(path, state := {"w": torch.ones(2 << 20)})
    for tensor in (zshard.load_sharded(path, state)["w"], zshard.load_sharded(path)["w"]):
        assert tensor.untyped_storage().resizable()


def test_a_lazy_array_pickles_after_a_large_chunk_was_read(path):
    zshard.save_sharded(path, {"w": (array := noise((3000, 2048)))})
    lazy = zshard.open(path)["w"]
    assert_same(lazy[:2], array[:2])
    assert_same(pickle.loads(pickle.dumps(lazy))[-2:], array[-2:])
