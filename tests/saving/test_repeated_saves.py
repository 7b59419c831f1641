"""A save that repeats an earlier one's tensors reuses its plan, and any other does not."""

import gc
import itertools
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import zshard
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard.saving import global_plan
from zshard.saving.assign import ArrayPlanner


def counting_plans():
    return mock.patch.object(ArrayPlanner, "_plan", autospec=True, side_effect=ArrayPlanner._plan)


def files_of_save(rank, path, state, options):
    """Every file's bytes, from a save whose random names are made the same each time."""
    same_id = SimpleNamespace(token_hex=lambda count: "ab" * count)
    packs = itertools.count(1000 * (rank + 1))
    with (
        mock.patch("zshard.spec.builder.secrets", same_id),
        mock.patch("secrets.randbits", lambda _: next(packs)),
    ):
        zshard.save_sharded(path, state, **options)
    files = (file for file in Path(path).rglob("*") if file.is_file())
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


def save_each_change(rank, folder):
    """For each change, whether it was planned anew. It must give the files of a first save."""
    warnings.filterwarnings("ignore", ".*differ between ranks", zshard.ZshardWarning)
    mesh, backwards = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [1, 0])
    own_group = [dist.new_group([each]) for each in range(2)][rank]

    def split(dim=0, on=mesh, dtype=torch.float32, rows=4):
        whole = torch.arange(rows * 4).reshape(rows, 4).to(dtype)
        local = whole.chunk(2, dim)[on.get_coordinate()[0]].contiguous()
        return DTensor.from_local(local, on, [Shard(dim)])

    def boxes(cut):
        start, stop = ((0, cut), (cut, 6))[rank]
        return zshard.Sharded((6,), {(start,): torch.arange(start, stop)})

    ones, whole = torch.ones(3), {"copy": torch.zeros(2), "step": 1}
    usual = {**whole, "w": split(), "boxes": boxes(3), "a": ones, "b": ones.clone()}

    def on_rank_1(**changes):
        return usual | changes if rank else usual

    renamed = {key + "2" if key == "copy" and rank else key: v for key, v in usual.items()}
    changes = {
        "nothing": (usual, {}),
        "a value": (usual | {"step": 2}, {}),
        "a value on one rank": (on_rank_1(step=2), {}),
        "a new value": (usual | {"lr": 0.1, "text": "x" * 100_000}, {}),
        "the data": (usual | {"copy": torch.ones(2)}, {}),
        "the attrs": (usual, {"attrs": {"loss": 2.0}}),
        "the layout": (usual, {"layout": "packed"}),
        "the compression": (usual, {"compression": "lz4"}),
        "the selection": (usual, {"select": ["w", "step"]}),
        "the group": (usual | {"w": ones, "boxes": ones}, {"group": own_group}),
        "the order": (dict(reversed(usual.items())), {}),
        "a shape": (usual | {"w": split(rows=6)}, {}),
        "a dtype": (usual | {"w": split(dtype=torch.int32)}, {}),
        "a placement": (usual | {"w": split(dim=1)}, {}),
        "a mesh": (usual | {"w": split(on=backwards)}, {}),
        "some boxes": (usual | {"boxes": boxes(2)}, {}),
        "a tie": (usual | {"b": ones}, {}),
        "a tie on one rank": (on_rank_1(b=ones), {}),
        "a name on one rank": (renamed, {}),
        "a new tensor on one rank": (on_rank_1(extra=torch.ones(1)), {}),
        "a shape on one rank": (on_rank_1(copy=torch.zeros(3)), {}),
        "a dtype on one rank": (on_rank_1(copy=torch.zeros(2, dtype=torch.int32)), {}),
        "a framework": (usual | {"copy": np.zeros(2, np.float32)}, {}),
        "a copy on one rank": (on_rank_1(copy=torch.ones(2)), {}),
    }
    planned, first = {}, files_of_save(rank, f"{folder}/first", usual, {})
    for name, (state, options) in changes.items():
        path = f"{folder}/{name}/{rank if 'group' in options else ''}"
        assert files_of_save(rank, f"{folder}/{name}/before", usual, {}) == first, name
        with counting_plans() as plans:
            changed = files_of_save(rank, f"{path}/changed", state, options)
        global_plan._recent_planner.cache_clear()
        assert files_of_save(rank, f"{path}/afresh", state, options) == changed, name
        planned[name] = plans.call_count
    return planned


def test_only_a_change_to_the_tensors_is_planned_anew_and_the_files_are_those_of_a_first_save(
    tmp_path,
):
    planned, _ = run_ranks(2, save_each_change, str(tmp_path))
    assert [name for name, count in planned.items() if not count] == [
        "nothing",
        "a value",
        "a value on one rank",
        "a new value",
        "the data",
        "the attrs",
        "the layout",
    ]


def save_shards_that_come_to_differ(rank, folder):
    shard = torch.zeros(2)
    state = {"w": zshard.Sharded((2,), {(0,): shard})}
    zshard.save_sharded(f"{folder}/0", state)
    shard += rank
    with pytest.raises(zshard.MismatchError, match="same box of 'w', with different values"):
        zshard.save_sharded(f"{folder}/1", state)


def test_copies_of_a_shard_are_compared_in_every_save(tmp_path):
    run_ranks(2, save_shards_that_come_to_differ, str(tmp_path))


def test_a_run_with_an_optimizer_plans_once_and_saves_each_step_s_values(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}])
    global_plan._recent_planner.cache_clear()
    with counting_plans() as plans:
        for step in range(3):
            model(torch.ones(3)).sum().backward()
            optimizer.step()
            optimizer.param_groups[1]["lr"] = 0.5**step
            state = {"model": model, "optimizer": optimizer, "step": step}
            zshard.save_sharded_async(tmp_path / str(step), state).result()
            found = zshard.load_sharded(tmp_path / str(step))
            settings = found["optimizer"]["param_groups"]
            assert (settings["weight"]["lr"], settings["bias"]["lr"]) == (1e-3, 0.5**step)
            assert found["step"] == step
            assert torch.equal(found["model"]["weight"], model.weight)
    assert plans.call_count == 1


@pytest.mark.parametrize(
    "save", [zshard.save_sharded, lambda *given: zshard.save_sharded_async(*given).result()]
)
def test_a_plan_keeps_no_tensor_alive(tmp_path, save):
    arrays = [np.ones(3), np.ones(4)]
    watched = list(map(weakref.ref, arrays))
    for step in range(2):
        save(tmp_path / str(step), {"array": arrays[0], "tensor": torch.from_numpy(arrays[1])})
    arrays.clear()
    gc.collect()
    assert [each() for each in watched] == [None, None]


def test_settings_that_are_equal_but_of_other_types_stay_apart(tmp_path):
    state = {
        str(n): {"x": value} for n, value in enumerate([1, True, 1.0, 0.0, -0.0, (1,), (1.0,)])
    }
    zshard.save_sharded(tmp_path / "saved", state)
    assert repr(zshard.load_sharded(tmp_path / "saved")) == repr(state)


def test_objects_that_fill_one_dict_in_turn_each_keep_their_state(tmp_path):
    shared = {}

    def counter(count):
        return SimpleNamespace(
            state_dict=lambda: shared.update(count=count) or shared, load_state_dict=print
        )

    zshard.save_sharded(tmp_path / "saved", {"a": counter(1), "b": counter(2)})
    assert_same(zshard.load_sharded(tmp_path / "saved"), {"a": {"count": 1}, "b": {"count": 2}})
