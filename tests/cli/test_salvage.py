import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import zshard
from tests.models import Model, train, training_state
from tests.ranks import run_ranks
from tests.support import assert_same, files_in, flip_bit, in_shards, noise
from zshard import MismatchError, ZshardWarning


def damage(folder):
    flip_bit(min(Path(folder).glob("c*")), 0)


def rank_document(folder, rank):
    return next(Path(folder).glob(f"_zshard-*/rank.{rank}/zarr.json"))


@pytest.mark.parametrize(("layout", "compression"), [("plain", "lz4"), ("packed", None)])
def test_all_that_is_sound_is_kept_as_it_was(command, where, layout, compression):
    w, bad = noise((6, 8)), noise((64, 64), seed=1)
    sound = {"w": w, "tied": w, "step": 3, "long": list(range(5000)), "none": {}}
    state = sound | {"cut": in_shards(w + 0, [2]), "bad": bad, "bad too": bad}
    extras = {"attrs": {"run": "x"}, "metrics": {"loss": 0.5}, "files": {"a": b"1", "b": b"2"}}
    zshard.CheckpointManager("run").save(1, state, layout=layout, compression=compression, **extras)
    os.rename("run/1", "old")
    extent, _ = zshard.open("old")["bad"]._array.locate((0, 0))
    flip_bit(Path("old", extent.key), extent.offset + 100)
    Path("old/b").write_text("3")
    before = files_in("old")

    flag = f" --scheduler {where['client'].scheduler.address}" if where else ""
    report = command("salvage old new --json" + flag, 1)

    assert list(report["lost"]) == ["bad", "bad too", "b"]
    assert report["lost"]["bad"].endswith("otherwise restore the file")
    assert files_in("old") == before
    new = zshard.open("new")
    assert_same(zshard.load_sharded("new"), sound | {"cut": w + 0})
    assert (new.layout, new.compression, new.attrs) == (layout, compression, {"run": "x"})
    assert (dict(new.files), report["metrics"]) == ({"a": b"1"}, {"loss": 0.5})
    assert new["cut"].chunks == zshard.open("old")["cut"].chunks
    assert new.nbytes == 2 * w.nbytes and new.verify().ok


def test_a_tensor_is_lost_exactly_when_it_would_not_load(command):
    state = {"w": in_shards(noise((5, 3)), [3]), "v": np.arange(3)}
    zshard.save_sharded("old", state)
    chunk, outcomes = Path("old/w/c.1.0"), set()
    sound = chunk.read_bytes()
    flipped = [
        sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(0, len(sound), 4)
    ]
    for data in [*flipped, sound[:-1], sound + b"\0", b""]:
        chunk.write_bytes(data)
        try:
            expected = zshard.load_sharded("old")
        except zshard.CorruptCheckpointError:
            expected = {"v": state["v"]}
        command("salvage old new --overwrite", int("w" not in expected))
        assert_same(zshard.load_sharded("new"), expected)
        outcomes.add("w" in expected)
    assert outcomes == {True, False}


def test_damage_that_only_other_readers_mind_loses_nothing(command):
    zshard.save_sharded("old", {"w": np.ones(3)})
    Path("old/w/zarr.json").unlink()
    assert "nothing" in command("salvage old new")
    assert zshard.open("new").verify().ok


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("lost", [0, 2])
def test_positions_never_shift(command, kind, lost):
    zshard.save_sharded("old", {"x": kind(np.full(2, n) for n in range(3))})
    damage(f"old/x/{lost}")
    assert f"x/{lost}" in command("salvage old new", 1)
    rest = {n: np.full(2, n) for n in range(3) if n != lost}
    assert_same(zshard.load_sharded("new"), {"x": rest})
    with pytest.raises(MismatchError, match=f"'x/{lost}' is not in the checkpoint"):
        zshard.load_sharded("new", {"x": kind(np.zeros(2, int) for _ in range(3))})


def test_a_parameter_loses_all_its_state_and_a_load_says_so(command):
    state = training_state(Model())
    train(state, 1)
    zshard.save_sharded("old", state)
    (name, _), (other, moments) = list(zshard.load_sharded("old")["optim"]["state"].items())[:2]
    damage(f"old/optim/state/{name}/exp_avg_sq")

    lost = command("salvage old new --json", 1)["lost"]

    fields = [f"optim/state/{name}/{field}" for field in ("step", "exp_avg", "exp_avg_sq")]
    assert set(lost) == {*fields, f"optim/param_groups/{name}"}
    fresh = training_state(Model())
    with pytest.raises(MismatchError, match=f"param_groups/{name}"):
        zshard.load_sharded("new", fresh)
    with pytest.warns(ZshardWarning, match=f"param_groups/{name}"):
        fresh = zshard.load_sharded("new", fresh, strict=False)
    parameters, states = dict(fresh["model"].named_parameters()), fresh["optim"].state
    assert parameters[name] not in states
    assert_same(states[parameters[other]]["exp_avg"], moments["exp_avg"])
    train(fresh, 1)


def test_optimizers_in_other_layouts_lose_whole_parameters_too(command):
    numbered = {
        "state": {n: {"step": 1, "m": np.ones(2), "v": np.ones(2)} for n in (0, 1)},
        "param_groups": [{"lr": 0.1, "params": [0, 1]}],
    }
    flat = {f"state.{p}.{field}": np.ones(2) for p in ("a.w", "a.b") for field in "mv"}
    flat |= {f"param_groups.{p}.lr": 0.1 for p in ("a.w", "a.b")}
    zshard.save_sharded("old", {"numbered": numbered, "flat": flat})
    damage("old/numbered/state/0/m")
    damage("old/flat/state.a.w.v")
    command("salvage old new", 1)
    del numbered["state"][0]
    flat = {key: value for key, value in flat.items() if ".a.b." in key}
    expected = {"flat": flat, "incomplete": {"numbered": numbered}}
    assert_same(zshard.load_sharded("new"), expected)


@pytest.mark.parametrize("wrap", [lambda optim: optim, lambda optim: [optim, {"a": 1}]])
def test_an_optimizers_own_state_dict_loads_with_a_gap_only_on_request(command, wrap):
    state = training_state(Model())
    train(state, 1)
    saved = state["optim"].state_dict()
    zshard.save_sharded("old", {"model": state["model"], "optim": wrap(saved), "incomplete": 7})
    damage(next(Path("old/optim").glob("**/state/1/exp_avg")))

    assert "--rename 'incomplete_/='" in command("salvage old new", 1)

    fresh = training_state(Model())
    target = {"model": fresh["model"], "optim": wrap(fresh["optim"]), "incomplete": 0}
    with pytest.raises(MismatchError, match=r"'optim.* not in the checkpoint"):
        zshard.load_sharded("new", target)
    del saved["state"][1]
    assert zshard.load_sharded("new", target, rename={"incomplete_/": ""})["incomplete"] == 7
    assert_same(fresh["optim"].state_dict()["state"], saved["state"])
    command("reshard new accepted --rename incomplete_/=")
    assert_same(zshard.load_sharded("accepted")["optim"], wrap(saved))


def test_no_half_of_a_subclass_and_no_weight_without_its_scale_is_kept(command):
    state = {
        "two": TwoTensor(torch.ones(2), torch.zeros(2)),
        "fc.weight": np.ones((2, 2), ml_dtypes.float8_e4m3fn),
        "fc.weight_scale": np.ones(1, "f4"),
        "fc.bias": np.ones(2, "f4"),
    }
    zshard.save_sharded("old", state)
    damage("old/two/b")
    damage("old/fc.weight_scale")
    lost = command("salvage old new --json", 1)["lost"]
    assert "without 'two/b'" in lost["two/a"] and "without 'fc.weight_scale'" in lost["fc.weight"]
    assert list(zshard.load_sharded("new")) == ["fc.bias"]


def save_by_rank(rank, path):
    state = {
        "w": np.ones(2),
        "seed": zshard.PerRank(rank),
        "own": zshard.PerRank({"at": rank, "data": np.full(2, rank)}),
        "shards": zshard.PerRank({"__subclass__": "{}", "codes": np.full(2, rank)}),
        "long": list(range(5000)),
    }
    zshard.save_sharded(path, state)


def test_per_rank_values_are_kept_rank_by_rank(command):
    run_ranks(3, save_by_rank, os.path.abspath("old"), backend="fake")
    damage(rank_document("old", 1).parent / "own%2Fdata")
    assert list(command("salvage old new --json", 1)["lost"]) == ["own@1/data", "own@1/at"]
    new = zshard.open("new")
    assert (new.world_size, dict(new.tree["seed"])) == (3, {0: 0, 1: 1, 2: 2})
    for target in ({"at": 0}, zshard.PerRank({"at": 0})):  # no other rank's value stands in
        with pytest.raises(MismatchError, match="'own' is not in the checkpoint"):
            zshard.load_sharded("new", {"own": target})
    with pytest.warns(ZshardWarning, match="own"):
        back = zshard.load_sharded("new", {"own": zshard.PerRank({})}, rename={"incomplete/": ""})
    assert {rank: own["data"][0] for rank, own in back["own"].saved.items()} == {0: 0, 2: 2}

    rank_document("old", 0).write_text("{")
    report = command("salvage old new --overwrite --json", 1)
    assert {"seed@0", "own@0", "shards@0", "shards@2/codes", "long"} < set(report["lost"])
    assert report["set_aside"] == {"seed": "incomplete/seed", "own": "incomplete/own"}
    assert list(zshard.open("new").tree) == ["w", "incomplete"]
    tree = zshard.open("new").tree["incomplete"]
    assert (dict(tree["seed"]), list(tree["own"])) == ({1: 1, 2: 2}, [2])


def test_another_format_is_salvaged_as_far_as_damage_shows(command):
    torch.save({"w": torch.ones(2), "code": Model}, "old.pt")
    report = command("salvage old.pt new --json", 1)
    assert (list(report["lost"]), report["unchecked"]) == (["code"], ["w"])
    assert_same(zshard.load_sharded("new"), {"w": torch.ones(2)})


def test_from_an_object_store(command, s3):
    s3.save({"a": np.ones(2), "b": np.ones(2)})
    s3.store.delete(["a/c.0"])
    assert "it is missing" in command(f"salvage {s3.url} new", 1, s3)
    assert list(zshard.open("new")) == ["b"]


def test_refusals_write_nothing(command):
    zshard.save_sharded("old", {"w": np.ones(2)})
    zshard.save_sharded("taken", {"step": 1})
    os.symlink("old", "link")
    damage("old/w")
    before = files_in(".")
    for dst in ("old", "old/inside", "link"):
        assert "never changes its source" in command(f"salvage old {dst} --overwrite", 2)
    assert "--overwrite" in command("salvage old taken", 2)
    assert "nothing was written" in command("salvage old new", 3)
    assert files_in(".") == before
    flip_bit(Path("old/zarr.json"), 60)
    message = command("salvage old new", 3)
    assert "nothing can be salvaged" in message and "zarr.json' is damaged" in message
    assert not Path("new").exists()
