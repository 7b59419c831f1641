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
from zshard.tree.selection import Excluding, Selection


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


@pytest.mark.parametrize(
    "spell",
    [str, glob.escape, "{}*".format, lambda name: f"*{name[3:]}", lambda name: f"*{name[8:-1]}*"],
)
def test_the_work_of_selecting_and_renaming_grows_with_the_names_not_their_square(spell):
    number = "[{:05}]" if spell is glob.escape else ".{:05}"

    def work(count):
        names = [f"model/layers.{count:04}{number.format(n)}.w" for n in range(count)]
        tree = {"model": {name[6:]: 1 for name in names} | {"other": 1}}

        def select():
            selection = Selection(list(map(spell, names)), {name: f"{name}2" for name in names})
            assert len(selection.apply(tree)["model"]) == count
            assert all(selection.covers(f"{n}2") and selection.may_reach(n) for n in names)

        return calls_made_by(select)

    assert work(1500) < 12 * work(150)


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


def test_a_function_does_not_hide_another_kind_of_optimizer(path):
    train(saved := training_state(Model()), 1)
    zshard.save_sharded(path, saved)
    state = {"model": (model := Model()), "optim": torch.optim.SGD(model.parameters())}
    with pytest.raises(MismatchError, match="another kind of optimizer"):
        zshard.load_sharded(path, state, select=lambda name: True)


@pytest.mark.parametrize("selected", [True, False])
def test_moments_that_are_not_stored_are_cleared_only_if_selected(path, selected):
    moments = ("step", "exp_avg", "exp_avg_sq")
    zshard.save_sharded(path, training_state(Model()))
    train(state := training_state(Model()), 1)
    zshard.load_sharded(path, state, select=lambda n: selected or not n.endswith(moments))
    left = {field for fields in state["optim"].state.values() for field in fields}
    assert left == (set() if selected else set(moments))


@pytest.mark.parametrize("wrap", [zshard.PerRank, lambda value: value])
def test_an_object_that_is_not_stored_is_judged_by_the_names_in_it(path, wrap):
    zshard.save_sharded(path, {"step": 1})
    state = {"step": 0, "sched": wrap(training_state(Model())["sched"])}
    assert zshard.load_sharded(path, state, select=lambda n: "sched/" not in n)["step"] == 1
    with pytest.raises(MismatchError, match="'sched' is not in the checkpoint"):
        zshard.load_sharded(path, state, select=lambda n: n in ("step", "sched/last_epoch"))


def test_a_function_sees_the_names_inside_a_per_rank_value_and_takes_all_or_none(path):
    def state(at):
        return {"step": at, "loader": zshard.PerRank({"at": at, "epoch": at})}

    zshard.save_sharded(path, state(5), select=lambda n: not n.startswith("loader/"))
    assert zshard.load_sharded(path) == {"step": 5}
    zshard.save_sharded(path, state(5), overwrite=True)
    loaded = zshard.load_sharded(path, state(0), select=lambda n: n.startswith("loader/"))
    assert (loaded["step"], loaded["loader"].value) == (0, {"at": 5, "epoch": 5})
    loaded = zshard.load_sharded(path, state(0), select=lambda n: not n.startswith("loader/"))
    assert (loaded["step"], loaded["loader"].value) == (5, {"at": 0, "epoch": 0})
    with pytest.raises(MismatchError, match="only some of the names in 'loader'"):
        zshard.load_sharded(path, state(0), select=lambda n: n == "loader/at")


@pytest.mark.parametrize(
    ("select", "exclude", "expected"),
    [
        (None, ["a/"], {"b": [{"x": 3}, {"x": 4}]}),
        (None, ["*x"], {"a": {"y": 2}}),
        (["a"], ["a/x", "b"], {"a": {"y": 2}}),
        (["b"], ["b/0"], {"b": {1: {"x": 4}}}),
        (["b"], ["b/1", "b/1/x"], {"b": {0: {"x": 3}}}),
    ],
)
def test_exclusion_wins_and_leaves_every_other_name_as_it_was(select, exclude, expected):
    tree = {"a": {"x": 1, "y": 2}, "b": [{"x": 3}, {"x": 4}]}
    assert Selection(Excluding(select, exclude)).apply(tree) == expected


def test_exclusion_alone_covers_names_that_no_renaming_gives():
    selection = Selection(Excluding(None, ["old/x"]), {"old/": "new/"})
    assert [selection.covers(n) for n in ("new/x", "new/y", "old/y")] == [False, True, True]
