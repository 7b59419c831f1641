"""`select=` as patterns and as a function."""

import glob
import sys
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zshard
from tests.models import Model, train, training_state
from tests.support import assert_same
from zshard import MismatchError
from zshard.tree.patterns import Patterns
from zshard.tree.selection import Selection


@settings(max_examples=500)
@given(st.lists(st.text("ab/*?[]!", max_size=5), max_size=6), st.text("ab/[]", max_size=4))
def test_the_index_of_patterns_finds_what_trying_each_would(patterns, name):
    expected = {p for p in patterns if fnmatchcase(name, p.rstrip("/") or p)}
    assert set(Patterns(patterns).matching(name)) == expected
    for depth in range(name.count("/") + 1) if expected else ():
        assert Patterns(patterns).may_reach(name.rsplit("/", depth)[0])
        assert Patterns(patterns).may_reach(f"{name}/below")


def calls_made_by(function):
    """A measure of work that, unlike time, is the same on every run."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("spell", [str, glob.escape, "{}*".format, lambda name: f"*{name[3:]}"])
def test_the_work_of_selecting_and_renaming_grows_with_the_names_not_their_square(spell):
    def work(count):
        names = [
            f"model/layers.{count:04}.{n:05}.w" + "[0]" * (spell is glob.escape)
            for n in range(count)
        ]
        tree = {"model": {name[6:]: 1 for name in names} | {"other": 1}}

        def select():
            selection = Selection(list(map(spell, names)), {name: f"{name}2" for name in names})
            assert len(selection.apply(tree)["model"]) == count
            assert all(selection.covers(f"{n}2") and selection.may_reach(n) for n in names)

        return calls_made_by(select)

    assert work(1000) < 12 * work(100)


def not_a_bias(name):
    return "bias" not in name


def test_a_function_is_asked_about_leaves_and_not_the_groups_above_them(path):
    state = {"layer": {"weight": np.ones(2), "bias": np.ones(1)}, "cfg": {"lr": 1, "bias": 2}}
    expected = {"layer": {"weight": np.ones(2)}, "cfg": {"lr": 1}}
    zshard.save_sharded(path, state)
    assert_same(zshard.load_sharded(path, select=not_a_bias), expected)
    zshard.save_sharded(path, state, select=not_a_bias, overwrite=True)
    assert_same(zshard.load_sharded(path), expected)


def test_every_verb_takes_a_function(tmp_path, path, client):
    zshard.save_sharded(path, {"w": np.ones(2), "bias": np.ones(1), "big": {"x": [0] * 5000}})
    checkpoint, whole = zshard.open(path), zshard.Sharding({"x": 1}, {})
    only = {"select": lambda name: name in ("w", "big/x")}
    expected = {"w": np.ones(2), "big": {"x": [0] * 5000}}
    zshard.reshard(path, tmp_path / "copy", client=client, **only)
    assert_same(zshard.load_sharded(tmp_path / "copy"), expected)
    assert zshard.diff(path, tmp_path / "copy", **only).equal
    assert zshard.diff(tmp_path / "copy", path, select=lambda _: True).only_in_second == ["bias"]
    zshard.export(path, tmp_path / "hf", **only)
    assert list(zshard.open(tmp_path / "hf")) == list(checkpoint.to_zarr(**only)) == ["w"]
    assert_same(checkpoint.plan(whole, **only).compute(), {0: expected})
    assert_same(zshard.scatter(path, whole, client=client, **only)[0].result(), expected)


@pytest.mark.parametrize(
    "rename", [None, {"model/": "net/"}, lambda n: n.replace("model/", "net/")]
)
def test_targets_that_a_function_leaves_out_stay_as_they_are(path, rename):
    train(saved := training_state(Model(0)), 1)
    zshard.save_sharded(path, saved)
    state = training_state(model := Model(1))
    state["model" if rename is None else "net"] = state.pop("model")
    state["ema"] = Model(2)  # never saved
    before = model.layers["0"].up.bias.clone()

    def wanted(name):
        return not name.startswith(("optim/", "sched/", "ema/")) and "bias" not in name

    zshard.load_sharded(path, state, select=wanted, rename=rename)
    assert_same(model.head.weight, saved["model"].head.weight)
    assert_same(model.layers["0"].up.bias, before)
    assert (state["step"], state["optim"].state, state["sched"].last_epoch) == (1, {}, 0)


def test_a_target_that_a_function_wants_must_be_stored(path):
    zshard.save_sharded(path, {"w": torch.ones(1)})
    with pytest.raises(MismatchError, match="'layer/weight' is not in the checkpoint"):
        state = {"w": torch.ones(1), "layer": torch.nn.Linear(1, 1)}
        zshard.load_sharded(path, state, select=not_a_bias)


def test_a_function_that_selects_nothing(path):
    with pytest.raises(MismatchError, match="true for none of the names.*'bias'"):
        zshard.save_sharded(path, {"bias": 1}, select=not_a_bias)
    zshard.save_sharded(path, {"bias": 1})
    with pytest.raises(MismatchError, match="true for none of the names.*'bias'"):
        zshard.load_sharded(path, select=not_a_bias)
