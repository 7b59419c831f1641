"""Views and derived checkpoints, as users write them and as every verb takes them."""

import pickle

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import torch

import zshard
from tests.ranks import run_ranks
from tests.support import assert_same, bytes_read_by, flip_bit, in_shards, noise, on_linux
from zshard import MismatchError, UnsupportedValueError
from zshard.engine import array as array_module

Q, K = (np.random.default_rng(n).normal(size=(n, 6)).astype("float32") for n in (8, 4))
ROWS = zshard.Sharding({"tp": 3}, {"*qk": ["tp"]})


@pytest.fixture
def stored(path):
    state = {"model": {"q": in_shards(Q, [3]), "k": K}, "ema": [Q + 1, K + 1], "step": 7}
    zshard.save_sharded(path, state, attrs={"run": "a"}, files={"notes.txt": b"kept"})
    return zshard.open(path)


def fused(stored):
    qk = zshard.concatenate([stored["model/q"], stored["model/k"]])
    return stored.assign({"model/qk": qk, "model/q": None, "model/k": None, "ema": None})


FUSED = {"model": {"qk": np.concatenate([Q, K])}, "step": 7}


def test_every_verb_takes_a_derived_checkpoint(stored, tmp_path, where):
    derived = fused(stored)
    assert_same(zshard.load_sharded(derived), FUSED)
    assert derived.verify(**where).ok and not derived.verify().unchecked

    copy = zshard.reshard(derived, tmp_path / "copy", ROWS, **where)
    assert_same(zshard.load_sharded(copy), FUSED)
    assert (copy.attrs, dict(copy.files)) == ({"run": "a"}, {"notes.txt": b"kept"})
    assert zshard.diff(derived, copy, **where).equal
    assert zshard.diff(stored, derived, **where).only_in_second == ["model/qk"]

    zshard.export(derived, tmp_path / "hub", **where)
    assert_same(zshard.open(tmp_path / "hub")["model/qk"][...], FUSED["model"]["qk"])
    zshard.save_sharded(tmp_path / "saved", derived.tree, **where)
    assert_same(zshard.load_sharded(tmp_path / "saved"), FUSED)
    assert list(stored) == ["model/q", "model/k", "ema/0", "ema/1"]


def test_a_cluster_scatters_and_computes_views(stored, client):
    derived, thirds = fused(stored), np.split(FUSED["model"]["qk"], 3)
    scattered = client.gather(zshard.scatter(derived, ROWS, client=client))
    planned = client.compute(derived.plan(ROWS)).result()
    for rank, third in enumerate(thirds):
        assert_same(scattered[rank]["model"]["qk"], third)
        assert_same(planned[rank]["model"]["qk"], third)
    assert_same(client.compute(derived["model/qk"].T.to_dask()).result(), np.concatenate([Q, K]).T)


def test_a_view_joins_checkpoints_on_different_stores(stored, s3):
    s3.save({"w": Q * 2})
    view = zshard.stack([stored["model/q"], s3.open()["w"]], -1).reshape(-1, 4)
    assert_same(view[...], np.stack([Q, Q * 2], -1).reshape(-1, 4))


def test_a_checkpoint_is_rewritten_in_place_from_its_own_views(stored, path):
    zshard.reshard(fused(stored), path, overwrite=True)
    assert_same(zshard.load_sharded(path), FUSED)


def test_a_view_reports_the_damage_beneath_it(stored, path):
    flip_bit(next((path / "model/k").glob("c*0")), 3)
    assert list(fused(stored).verify().damaged) == ["model/qk"]
    with pytest.raises(zshard.CorruptCheckpointError, match="model/k"):
        zshard.load_sharded(fused(stored))


@on_linux
def test_making_views_reads_nothing(path):
    zshard.save_sharded(path, {"w": noise((512, 512))})
    stored = zshard.open(path)

    def derive():
        parts = stored["w"].T.astype("float64").reshape(8, -1).split(2)
        stored.assign({"w": zshard.stack(parts)})

    derive()
    assert bytes_read_by(derive) < 1000


def load_together(rank, path):
    stored, target = zshard.open(path), {"model": {"qk": torch.zeros(12, 6)}}
    derived = fused(stored).assign({"zeros": np.zeros(3), "ones": da.ones(3)})
    zshard.load_sharded(derived, target, collective=True)
    assert_same(target["model"]["qk"].numpy(), FUSED["model"]["qk"])
    for own in (stored["model/q"].narrow(0, rank, 4), np.full((4, 6), rank)):
        with pytest.raises(MismatchError, match="Views must be the same"):
            zshard.load_sharded(stored.assign({"model/k": own}), collective=True)


def test_a_collective_load_needs_the_same_views_on_every_rank(stored, path):
    run_ranks(2, load_together, path)


def test_assign_takes_arrays_of_any_library_and_plain_values(stored, tmp_path, where):
    mine, tensor = np.arange(6, dtype=">i4"), torch.arange(6.0).bfloat16().view(2, 3).T
    mean = (stored["model/q"].to_dask() + stored["ema/0"].to_dask()) / 2
    changes = {"a/b": mine, "model/t": tensor, "model/q": mean, "step": 8, "more": {"lr": 0.5}}
    derived = stored.assign(changes | {"ema/0": None})
    mine[:] = 0
    expected = {
        "model": {"q": (Q + (Q + 1)) / 2, "k": K, "t": tensor},
        "ema": {1: K + 1},
        "step": 8,
        "a": {"b": np.arange(6, dtype="int32")},
        "more": {"lr": 0.5},
    }
    assert_same(zshard.load_sharded(derived), expected)
    assert_same(zshard.load_sharded(zshard.reshard(derived, tmp_path / "c", **where)), expected)


def test_a_dask_block_is_computed_once_for_all_of_its_windows(stored, monkeypatch):
    calls = []
    lazy = da.ones((40, 8), chunks=(20, 8)).map_blocks(lambda b: calls.append(1) or b, meta=Q[:0])
    monkeypatch.setattr(array_module, "WINDOW", 128)
    calls.clear()
    with pytest.raises(MismatchError, match="declares float32"):
        stored.assign({"w": lazy})["w"][...]
    calls.clear()
    lazy = da.ones((40, 8), chunks=(20, 8)).map_blocks(lambda b: calls.append(1) or b, dtype="f8")
    calls.clear()
    assert_same(stored.assign({"w": lazy})["w"][...], np.ones((40, 8)))
    assert len(calls) == 2


def test_one_tensor_under_two_names_stays_tied(stored):
    view = stored["model/q"].T
    loaded = zshard.load_sharded(stored.assign({"head": stored["model/k"], "a": view, "b": view}))
    assert loaded["head"] is loaded["model"]["k"]
    assert loaded["a"] is loaded["b"]


def test_assign_finds_keys_that_are_numbers_or_hold_slashes(path):
    zshard.save_sharded(path, {"a/b": {3: Q, 4: K}})
    stored = zshard.open(path)
    derived = stored.assign({"a/b/3": stored["a/b/4"], "a/b/4": None, "a/b/new": Q})
    assert_same(zshard.load_sharded(derived), {"a/b": {3: K, "new": Q}})


@pytest.mark.parametrize(
    ("changes", "error", "match"),
    [
        ({"model/qq": None}, MismatchError, "no 'model/qq' to drop.*'model/q'"),
        ({"model/q/part": Q}, MismatchError, "inside 'model/q'"),
        ({"model": None, "model/v": Q}, MismatchError, "would both change"),
        ({"w": object()}, UnsupportedValueError, "'w'"),
        ({"w": torch.empty(2, device="meta")}, UnsupportedValueError, "meta device"),
        ({"w": in_shards(Q, [2])}, UnsupportedValueError, "sharded"),
        ({3: Q}, UnsupportedValueError, "dict from names"),
    ],
)
def test_a_bad_assignment_is_refused(stored, changes, error, match):
    with pytest.raises(error, match=match):
        stored.assign(changes)


@pytest.mark.parametrize(
    ("make", "error", "match"),
    [
        (lambda q, k: q.reshape(5, -1), MismatchError, r"\(8, 6\) to \(5, -1\)"),
        (lambda q, k: q.reshape(-8, -6), MismatchError, "cannot reshape"),
        (lambda q, k: q.reshape(-1, -1), MismatchError, "cannot reshape"),
        (lambda q, k: q.reshape(8.0, 6), UnsupportedValueError, "whole number"),
        (lambda q, k: q.reshape(2, 4, 6).transpose(1, 2), MismatchError, "each of its dims"),
        (lambda q, k: q.transpose(0, 2), MismatchError, "no dim 2"),
        (lambda q, k: q.narrow(0, 6, 3), MismatchError, "no 3 from 6"),
        (lambda q, k: q.narrow(0, -9, 1), MismatchError, "no 1 from -9"),
        (lambda q, k: q.split([4, 3]), MismatchError, "add up"),
        (lambda q, k: q.split([9, -1]), MismatchError, "add up"),
        (lambda q, k: q.split(0), MismatchError, "size of each part"),
        (lambda q, k: q.astype("int32"), MismatchError, "does not cast"),
        (lambda q, k: q.astype("bfloat"), UnsupportedValueError, "bfloat16"),
        (lambda q, k: q.astype(None), UnsupportedValueError, "dtype"),
        (lambda q, k: zshard.stack([q, k]), MismatchError, "'model/k', of shape"),
        (lambda q, k: zshard.concatenate([q, k], 1), MismatchError, "along dim 1"),
        (lambda q, k: zshard.concatenate([q, np.ones((1, 6))]), MismatchError, "astype"),
        (lambda q, k: zshard.concatenate([q, "model/k"]), UnsupportedValueError, "a str"),
        (lambda q, k: zshard.concatenate([]), UnsupportedValueError, "at least one"),
    ],
)
def test_a_view_that_cannot_be_is_refused(stored, make, error, match):
    with pytest.raises(error, match=match):
        make(stored["model/q"], stored["model/k"])


def test_arguments_are_taken_as_in_numpy_and_torch(stored):
    q = stored["model/q"]
    assert [part.shape for part in q.split(4, -1)] == [(8, 4), (8, 2)]
    assert_same(q.narrow(-2, -3, 2)[...], Q[-3:-1])
    assert_same(q.reshape(np.array([2, -1])).transpose()[...], Q.reshape(2, -1).T)
    for dtype in ("bfloat16", "bf16", torch.bfloat16, ml_dtypes.bfloat16):
        assert_same(q.astype(dtype)[...], Q.astype(ml_dtypes.bfloat16))


def test_torchs_way_to_transpose_a_matrix_is_warned_of(stored):
    with pytest.warns(zshard.ZshardWarning, match=r"use \.T"):
        assert stored["model/q"].transpose(0, 1).shape == (8, 6)


def test_a_cast_that_would_lose_a_value_fails_when_it_is_read(stored):
    view = stored.assign({"w": np.array([1, 300])})["w"].astype("uint8")
    assert view[0] == 1
    with pytest.raises(MismatchError, match="300"):
        view[...]


@pytest.mark.parametrize(
    "function",
    [
        np.transpose,
        np.ravel,
        lambda w: np.transpose(w, (1, 0)),
        lambda w: np.moveaxis(w, 0, 1),
        lambda w: np.reshape(w, (3, -1)),
        lambda w: np.split(w, 2)[1],
        lambda w: np.concatenate([w, w]),
    ],
)
def test_numpys_own_functions_give_numpy_arrays(stored, function):
    found = function(stored["model/q"])
    assert type(found) is np.ndarray
    assert_same(found, function(Q))


def test_a_dask_scalar_is_assigned(stored):
    assert stored.assign({"most": stored["model/q"].to_dask().max()})["most"][...] == Q.max()


def test_a_new_number_joins_numbers_and_a_list_stays_a_list(path):
    zshard.save_sharded(path, {"state": {0: {"m": Q}}, "ema": [Q], "two": (Q, K)})
    derived = zshard.open(path).assign({"state/1/m": K, "ema/1": K, "two/1": None})
    expected = {"state": {0: {"m": Q}, 1: {"m": K}}, "ema": [Q, K], "two": (Q,)}
    assert_same(zshard.load_sharded(derived), expected)


def test_an_edited_state_dict_keeps_its_modules_versions(path):
    class Doubled(torch.nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2:
                state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    zshard.save_sharded(path, saved := Doubled(2, 2))
    derived = zshard.open(path).assign({"spare": np.ones(1)})
    with pytest.warns(zshard.ZshardWarning, match="spare"):
        loaded = zshard.load_sharded(derived, Doubled(2, 2), strict=False)
    assert_same(loaded.weight, saved.weight)


def test_a_tensor_that_moves_leaves_its_role_with_its_name(path):
    zshard.save_sharded(path, {"step": np.full(1, 1001, "float32")})
    stored = zshard.open(path)
    derived = stored.assign({"gain": stored["step"], "step": np.full(1, 5001, "float32")})
    loaded = zshard.load_sharded(derived, dtype="float16")
    assert (loaded["gain"].dtype, loaded["step"].dtype) == ("float16", "float32")


def test_views_that_are_made_in_a_loop(stored):
    joined = rest = stored["model/k"]
    for _ in range(200):
        joined = zshard.concatenate([joined, rest])
    assert_same(joined[...], np.tile(K, (201, 1)))
    for _ in range(101):
        _, joined = joined.split([1, len(joined) - 1])
    assert_same(joined[...], np.tile(K, (201, 1))[101:])
    for _ in range(64):
        rest = rest.T
    assert_same(pickle.loads(pickle.dumps(rest)).to_dask().compute(), K)
    with pytest.raises(UnsupportedValueError, match="chain of over 64"):
        rest.reshape(-1)
