"""Dicts that differ in their keys between ranks, loaded by another number of ranks."""

import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import zshard
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard import ZshardWarning
from zshard.formats.contents import RankValues, for_rank

LARGE = 20_000  # bytes, which is too many for the manifest


class Loader:
    def __init__(self, dp_rank, position=None):
        self.key, self.position, self.given = f"dp_rank_{dp_rank}", position, None

    def state_dict(self):
        return {self.key: self.position}

    def load_state_dict(self, state):
        self.position, self.given = state.get(self.key, self.position), state


def cursor(rank):
    return {"at": rank + 5, "order": torch.full((2,), rank)}


def state(rank):
    own = f"r{rank}"
    return {
        "loader": Loader(rank // 2, b"at %d" % (rank // 2)),  # two ranks share each position
        "cursor": Loader(rank, cursor(rank)),
        "nested": OrderedDict(seed=float("nan"), files={own: [rank], "all": {rank: "x"}}),
        "large": {own: bytes([rank]) * LARGE},
        "tensors": {own: np.full(2, rank)},
        "mixed": {own: np.full(2, rank) if rank else b"0" * LARGE},
        "clash": {own: 1, "epoch": rank, "same": (1, 2)},
        "alike": {"position": rank},
    }


def merged(name):
    return {key: value for rank in range(3) for key, value in state(rank)[name].items()}


UNIONS = {
    "loader": {"dp_rank_0": b"at 0", "dp_rank_1": b"at 1"},
    "nested": OrderedDict(
        seed=float("nan"),
        files={"r0": [0], "all": {0: "x", 1: "x", 2: "x"}, "r1": [1], "r2": [2]},
    ),
    **{name: merged(name) for name in ("large", "tensors", "mixed")},
}


def save_and_load_own(rank, path):
    with warnings.catch_warnings(action="ignore"):
        zshard.save_sharded(path, state(rank))
    loaded, expected = zshard.load_sharded(path), state(rank)
    for name in ("nested", "large", "mixed", "clash", "alike"):
        assert_same(loaded[name], expected[name])
    zshard.load_sharded(path, {"loader": (loader := Loader(0))})
    assert loader.given == expected["loader"].state_dict()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run_ranks(3, save_and_load_own, path := tmp_path_factory.mktemp("ranks") / "saved")
    return path


@pytest.fixture(params=["as saved", "resharded"])
def saved(request, original, path):
    if request.param == "as saved":
        return original
    return zshard.reshard(original, path, layout="packed").path


@pytest.mark.parametrize(("dp_rank", "position"), [(0, b"at 0"), (1, b"at 1"), (2, None)])
def test_a_loader_finds_its_own_key_at_another_world_size(saved, dp_rank, position):
    zshard.load_sharded(saved, {"loader": (loader := Loader(dp_rank))})
    assert (loader.position, loader.given) == (position, UNIONS["loader"])


@pytest.mark.parametrize("dp_rank", [0, 2, 7])
def test_a_loader_whose_position_holds_a_tensor_gets_the_union(saved, dp_rank):
    zshard.load_sharded(saved, {"cursor": (loader := Loader(dp_rank, cursor(9)))})
    assert_same(loader.given, {f"dp_rank_{rank}": cursor(rank) for rank in range(3)})


def test_an_object_whose_key_is_no_other_ranks_still_needs_its_tensor(saved):
    (loader := Loader(0, cursor(9))).key = "stage_0"
    with pytest.raises(zshard.MismatchError, match="'cursor/stage_0' is not in"):
        zshard.load_sharded(saved, {"cursor": loader})


@pytest.mark.parametrize("name", UNIONS)
def test_the_union_comes_back_with_or_without_a_target(saved, name):
    for target in (None, {name: {}}, {name: None}):
        assert_same(zshard.load_sharded(saved, target, select=name), {name: UNIONS[name]})


def test_a_dict_that_shares_a_key_with_the_union_gets_all_of_it(saved):
    assert zshard.load_sharded(saved, {"large": {"r2": b""}}) == {"large": UNIONS["large"]}


@pytest.mark.parametrize("name", ["tensors", "mixed"])
def test_a_tensor_under_another_ranks_key_is_filled_in_place(saved, name):
    zshard.load_sharded(saved, {name: {"r2": (target := torch.zeros(2, dtype=torch.int64))}})
    assert target.tolist() == [2, 2]


def test_only_what_the_ranks_disagree_on_is_warned_of(saved):
    for target in (None, {"clash": {}, "alike": {}}):
        with pytest.warns(ZshardWarning, match="^'clash/epoch', 'alike' had a value for each"):
            loaded = zshard.load_sharded(saved, target, select=["clash", "alike"])
        assert loaded["clash"] == {"r0": 1, "epoch": 0, "same": (1, 2), "r1": 1, "r2": 1}
        assert loaded["alike"] == {"position": 0}


def test_a_per_rank_target_still_stays_as_it_is(saved):
    with pytest.warns(ZshardWarning, match="left unchanged"):
        own = zshard.load_sharded(saved, {"large": zshard.PerRank({})})["large"]
    assert (own.value, list(own.saved[1])) == ({}, ["r1"])


def test_an_export_has_every_ranks_tensors(saved, tmp_path):
    zshard.export(saved, tmp_path / "out")
    (file,) = (tmp_path / "out").glob("*.safetensors")
    expected = {"tensors/r0": 0, "tensors/r1": 1, "tensors/r2": 2, "mixed/r1": 1, "mixed/r2": 2}
    expected |= {f"cursor/dp_rank_{rank}/order": rank for rank in range(3)}
    assert {name: array[0] for name, array in load_file(file).items()} == expected


@pytest.mark.parametrize(
    ("value", "reads", "keys"),
    [
        (lambda rank: b"%d" % rank, 1, None),
        (lambda rank: {"position": rank}, 64, 1),
        (lambda rank: {rank: 0}, 4096, 4096),
        (lambda rank: {"stage": 0} | {"head": 0} if rank == 4095 else {"stage": 0}, 4096, 2),
    ],
)
def test_thousands_of_ranks_are_read_only_for_a_union_and_only_once(value, reads, keys):
    asked = []
    stored = RankValues([range(4096)], lambda rank: asked.append(rank) or value(rank))
    for _ in range(2):
        found = for_rank(stored, None)
    assert len(asked) == len(set(asked)) == reads
    assert found == value(0) if keys is None else len(found) == keys
