"""Collective saves, on real gloo processes."""

import errno
import os
import time
from unittest import mock

import dask.array as da
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import zshard
from tests.executors import on_both, system_call
from tests.ranks import DIED, run_ranks
from tests.support import assert_same, bytes_read_by, on_linux, peak_memory_of
from zshard import MismatchError, PerRank, Sharded, ZshardWarning
from zshard.coordination import rendezvous

SHAPES = {
    "even": (12, 8),
    "odd": (13, 7),
    "few": (1, 5),
    "big": (700, 1030),
    "stack": (5, 6, 7),
    "none": (0, 4),
}


def tensors():
    return {
        name: torch.arange(np.prod(shape), dtype=torch.float32).view(shape)
        for name, shape in SHAPES.items()
    }


def distributed(state, ranks, placements):
    """Each rank cuts its part out of its own copy, with no collective."""
    mesh = DeviceMesh("cpu", ranks)
    copies = {
        name: DTensor.from_local(t, mesh, shape=t.shape, stride=t.stride())
        for name, t in state.items()
    }
    return {name: copy.redistribute(mesh, placements) for name, copy in copies.items()}


def save_layout(rank, path, ranks, placements, layout):
    zshard.save_sharded(path, distributed(tensors(), ranks, placements), layout=layout)


def load_layout(rank, path, ranks, placements):
    state = distributed(
        {name: torch.zeros(shape) for name, shape in SHAPES.items()}, ranks, placements
    )
    zshard.load_sharded(path, state)
    for name, expected in distributed(tensors(), ranks, placements).items():
        assert_same(state[name].to_local(), expected.to_local(), name)


ROWS, COLUMNS = [Shard(0)], [Shard(1)]


@pytest.mark.parametrize(
    ("saved", "loaded", "layout"),
    [
        (([0, 1, 2], ROWS), ([0, 1], ROWS), "plain"),
        (([0, 1], ROWS), ([0, 1, 2], COLUMNS), "packed"),
        (
            ([[0, 1], [2, 3]], [Shard(0), Shard(1)]),
            ([[3, 1], [0, 2]], [Shard(1), Shard(1)]),
            "plain",
        ),
        (
            ([[2, 0], [1, 3]], [Replicate(), Shard(1)]),
            ([[0, 1], [2, 3]], [Shard(0), Replicate()]),
            "packed",
        ),
        (([[0, 1], [2, 3]], [Shard(0), Shard(0)]), ([2, 0], COLUMNS), "plain"),
        (([2, 1], COLUMNS), ([0], [Replicate()]), "plain"),
    ],
)
def test_any_mesh_to_any_other(path, saved, loaded, layout):
    run_ranks(np.max(saved[0]) + 1, save_layout, path, *saved, layout)
    assert_same(zshard.load_sharded(path), tensors())
    run_ranks(np.max(loaded[0]) + 1, load_layout, path, *loaded)


def save_by_hand(rank, path):
    fused = torch.arange(32.0).view(8, 4)
    rows = [0, 4] if rank == 0 else [2, 6]
    local = torch.cat([fused[at : at + 2] for at in rows])
    state = {"fused": Sharded((8, 4), {(rows[0], 0): local[:2], (rows[1], 0): local[2:]})}
    state |= {
        "copied": Sharded((2,), {0: np.ones(2)}),
        "lopsided": Sharded((2,), {0: np.ones(2)} if rank else {}),
    }
    zshard.save_sharded(path, state)
    with pytest.raises(zshard.ShardingError, match=r"'w'.*hole at \[6:8\]"):
        zshard.save_sharded(f"{path}-2", {"w": Sharded((8,), {3 * rank: torch.ones(3)})})
    with pytest.raises(MismatchError, match="same box of 'w', with different values"):
        zshard.save_sharded(f"{path}-2", {"w": Sharded((2,), {0: np.full(2, rank)})})
    with pytest.raises(MismatchError, match="disagree about 'w'"):
        zshard.save_sharded(f"{path}-2", {"w": Sharded((2 + rank,), {rank: np.ones(1)})})
    partial = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])
    with pytest.raises(zshard.ShardingError, match="redistribute"):
        zshard.save_sharded(f"{path}-2", {"w": partial})


def test_layouts_by_hand(path):
    run_ranks(2, save_by_hand, path)
    expected = {
        "fused": torch.arange(32.0).view(8, 4),
        "copied": np.ones(2),
        "lopsided": np.ones(2),
    }
    assert_same(zshard.load_sharded(path), expected)
    assert os.listdir(path.parent) == [path.name]


def save_rows(rank, path):
    rows = Sharded((130, 3), {(2 * rank, 0): torch.full((4 if rank == 63 else 2, 3), rank)})
    zshard.save_sharded(path, {"w": rows, "seed": PerRank(rank)})


@pytest.mark.slow
def test_saved_on_64_ranks_and_opened_with_no_process_group(path):
    run_ranks(64, save_rows, path, backend="fake")
    checkpoint = zshard.open(path)
    assert checkpoint.world_size == len(checkpoint["w"].chunks[0]) == 64
    assert checkpoint["w"][:, 1].tolist() == [min(row // 2, 63) for row in range(130)]
    assert dict(checkpoint.tree["seed"]) == {rank: rank for rank in range(64)}


def save_replicas(rank, path):
    mesh = init_device_mesh("cpu", (2, 2))
    state = {f"plain{n}": torch.ones(50_000) * n for n in range(8)}
    state |= {
        f"mesh{n}": distribute_tensor(torch.ones(50_000), mesh, [Replicate(), Shard(0)])
        for n in range(4)
    }
    with system_call("write", mock.Mock(wraps=os.write)) as write:
        zshard.save_sharded(path, state)
    return sum(len(call.args[1]) for call in write.call_args_list)


def test_replicas_are_written_once_and_spread_evenly(path):
    written = run_ranks(4, save_replicas, path)
    assert 12 * 200_000 < sum(written) < 12 * 205_000
    assert max(written) < 1.05 * min(written)


def save_on_submeshes(rank, path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    zshard.save_sharded(path, {"w": distribute_tensor(torch.arange(5.0), mesh, ROWS)})
    with pytest.raises(MismatchError, match="different values"):
        zshard.save_sharded(f"{path}-2", {"w": distribute_tensor(torch.ones(5) * rank, mesh, ROWS)})


def test_copies_on_different_meshes_are_compared(path):
    run_ranks(4, save_on_submeshes, path)
    assert_same(zshard.load_sharded(path), {"w": torch.arange(5.0)})


def save_different_keys(rank, path):
    extra = {"step": 1, "w": torch.ones(2)} if rank else {"step": 1, "only0": 0}
    zshard.save_sharded(
        path, {"extra": extra, f"key{rank}": torch.ones(1) * rank, "big": list(range(5000))}
    )
    zshard.save_sharded(f"{path}-selected", {f"key{rank}": np.ones(1)}, select="key1")
    with pytest.raises(MismatchError, match="'key2' matches nothing"):
        zshard.save_sharded(f"{path}-2", {f"key{rank}": np.ones(1)}, select="key2")


def test_ranks_may_hold_different_keys(path):
    run_ranks(2, save_different_keys, path)
    extra = {"step": 1, "w": torch.ones(2), "only0": 0}
    expected = {
        "extra": extra,
        "key0": torch.zeros(1),
        "big": list(range(5000)),
        "key1": torch.ones(1),
    }
    assert_same(zshard.load_sharded(path), expected)
    assert list(zshard.open(f"{path}-selected")) == ["key1"]


def own_state(rank):
    last_bit = torch.zeros(3_000_000, dtype=torch.uint8)
    last_bit[-1] = rank
    rng = torch.Generator().manual_seed(rank).get_state()
    return {
        "rng": rng,
        "last_bit": last_bit,
        "seen": {f"file{rank}": 1},
        "list": [torch.ones(1)] * (rank + 1),
        "same": 1,
    }


def save_and_load_own(rank, path, layout):
    with pytest.warns(
        ZshardWarning, match="'rng', 'last_bit', 'seen', 'list' differ between ranks"
    ) as caught:
        zshard.save_sharded(path, own_state(rank), layout=layout)
    assert len(caught) == 1
    assert_same(zshard.load_sharded(path, own_state(5)), own_state(rank))
    assert_same(zshard.load_sharded(path), own_state(rank))


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_unmarked_values_that_differ_are_all_kept(path, layout):
    run_ranks(2, save_and_load_own, path, layout)
    with pytest.warns(ZshardWarning, match="lowest rank's"):
        loaded = zshard.load_sharded(path, own_state(5))
    assert_same(loaded, own_state(0) | {"seen": {"file0": 1, "file1": 1}})
    layer = torch.nn.Module()
    layer.rng = torch.nn.Parameter(own_state(0)["rng"], requires_grad=False)
    with pytest.raises(MismatchError, match="'rng' differed between the 2 ranks.*zshard.Sharded"):
        zshard.load_sharded(path, layer, select="rng")


class Loader:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position, "order": torch.arange(self.position)}

    def load_state_dict(self, state):
        self.position = state["position"]
        assert len(state["order"]) == self.position


def save_loaders(rank, path):
    zshard.save_sharded(path, {"data": PerRank(Loader(10 + rank))})
    data = zshard.load_sharded(path, {"data": PerRank(Loader(0))})["data"]
    assert (data.restored, data.value.position) == (True, 10 + rank)


def load_loaders(rank, path):
    with pytest.warns(ZshardWarning, match="'data' left unchanged"):
        data = zshard.load_sharded(path, {"data": PerRank(Loader(0))})["data"]
    assert (data.restored, data.value.position) == (False, 0)
    assert [saved["position"] for saved in data.saved.values()] == [10, 11, 12, 13]
    assert_same(data.saved[3]["order"], torch.arange(13))


def test_per_rank_values_are_untouched_at_another_world_size(path):
    run_ranks(4, save_loaders, path)
    run_ranks(2, load_loaders, path)


def save_to_different_paths(rank, folder):
    rendezvous.GRACE_SECONDS = 1
    for paths in (
        (f"{folder}/a", f"{folder}/b"),
        (f"{folder}/x/c", f"{folder}/y/c"),
        (f"{folder}/empty", f"{folder}/d"),
    ):
        with pytest.raises(MismatchError, match="every rank must save to one path"):
            zshard.save_sharded(paths[rank], {"w": torch.ones(2)})


def test_different_paths_are_refused_on_every_rank(tmp_path):
    (tmp_path / "empty").mkdir()
    run_ranks(2, save_to_different_paths, tmp_path)
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def fail_on_one_rank(rank, path, failing):
    def state(value):
        return {"w": Sharded((3,), {rank: np.full(1, value)})}

    zshard.save_sharded(path, state(1))
    full = OSError(errno.ENOSPC, "No space left on device")
    broken = system_call("write", mock.Mock(side_effect=full if rank == failing else os.write))
    with broken, pytest.raises(zshard.StorageError, match="No space left"):
        zshard.save_sharded(path, state(2), overwrite=True)
    with pytest.raises(zshard.UnsupportedValueError, match="cannot store 'bad'"):
        zshard.save_sharded(path, {"bad": print if rank == failing else 1}, overwrite=True)
    with pytest.raises(zshard.CheckpointExistsError, match="overwrite=True"):
        zshard.save_sharded(path, state(2))
    assert zshard.load_sharded(path)["w"].tolist() == [1, 1, 1]
    zshard.save_sharded(path, state(3), overwrite=True)


@on_both
@pytest.mark.parametrize("failing", [0, 2])
def test_a_failure_on_one_rank_is_raised_on_all_and_the_old_checkpoint_stays(path, failing):
    run_ranks(3, fail_on_one_rank, path, failing)
    assert zshard.load_sharded(path)["w"].tolist() == [3, 3, 3]
    assert os.listdir(path.parent) == [path.name]


def save_without(rank, path, absent):
    if rank == absent:
        os._exit(1)
    with pytest.raises(
        zshard.RankTimeoutError, match=f"waiting for rank {absent}.*collective=False"
    ):
        zshard.save_sharded(path, {"w": torch.ones(2)}, timeout=0.5)


@pytest.mark.parametrize("absent", [0, 1])
def test_an_absent_rank_is_a_timeout_that_names_it(path, absent):
    assert run_ranks(3, save_without, path, absent, backend="fake", may_die=True).count(DIED) == 1
    assert not os.listdir(path.parent)


def save_slowly(rank, path):
    state = {f"w{n}": Sharded((2,), {rank: np.ones(1)}) for n in range(30)}
    dist.barrier()
    with system_call("write", lambda *a, write=os.write: time.sleep(0.15 * rank) or write(*a)):
        zshard.save_sharded(path, state, timeout=3)


@on_both
def test_a_slow_rank_that_makes_progress_is_waited_for(path):
    run_ranks(2, save_slowly, path)
    assert len(zshard.open(path)) == 30


def save_in_groups(rank, folder):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    group = groups[rank % 2]
    w = distribute_tensor(torch.arange(4.0) + rank % 2, DeviceMesh.from_group(group, "cpu"), ROWS)
    zshard.save_sharded(folder / str(rank % 2), {"w": w, "me": PerRank(rank)}, group=group)
    assert zshard.load_sharded(folder / str(rank % 2), select="me", group=group) == {"me": rank}
    with pytest.raises(MismatchError, match="not in group="):
        zshard.save_sharded(folder / "no", {}, group=groups[1 - rank % 2])
    if rank == 3:
        zshard.save_sharded(folder / "alone", {"w": torch.ones(1)}, collective=False)
        with pytest.raises(zshard.ShardingError, match="hole"):
            zshard.save_sharded(folder / "no", {"w": w}, collective=False)


def test_groups_and_saving_alone(tmp_path):
    run_ranks(4, save_in_groups, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "alone"]
    assert zshard.open(tmp_path / "1")["w"][:].tolist() == [1, 2, 3, 4]


def save_many_times(rank, folder):
    store, counts = dist.distributed_c10d._get_default_store(), []
    for step in range(3):
        zshard.save_sharded(folder / str(step), {"w": np.ones(step)})
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
    return counts


def test_a_save_leaves_nothing_in_the_process_groups_store(tmp_path):
    assert len(set(run_ranks(2, save_many_times, tmp_path)[0])) == 1


def save_quarters(rank, path):
    zshard.save_sharded(
        path, {"w": Sharded((8192, 4096), {(2048 * rank, 0): torch.full((2048, 4096), rank + 1.0)})}
    )


def load_one_of_32(rank, path):
    local = torch.zeros(256, 4096)
    state = {"w": DTensor.from_local(local, init_device_mesh("cpu", (32,)), ROWS)}
    if rank % 9:
        return None
    zshard.load_sharded(path, state)  # so that no import is counted as a read
    local.zero_()
    read = bytes_read_by(lambda: zshard.load_sharded(path, state))
    assert local.unique().tolist() == [rank // 8 + 1]
    return read / local.nbytes, peak_memory_of(
        lambda: zshard.load_sharded(path, state)
    ) / local.nbytes


@on_linux
@pytest.mark.slow
def test_on_more_ranks_reads_and_memory_follow_each_ranks_shard(path):
    run_ranks(4, save_quarters, path)
    for read, memory in filter(None, run_ranks(32, load_one_of_32, path, backend="fake")):
        assert 1 <= read < 1.05
        assert memory < 3


def save_out_of_step(rank, folder):
    runs = zshard.CheckpointManager(folder)
    if rank == 0:
        with pytest.raises(zshard.RankTimeoutError):
            runs.save(1, {}, timeout=0.2)
    dist.barrier()
    runs.save(2, {}, timeout=60)
    with pytest.raises(zshard.UnsupportedValueError, match="whole number"):
        runs.save(3 if rank else 3.0, {}, timeout=60)
    runs.save(4, {}, timeout=60)
    return runs.steps()


def test_a_call_that_only_one_rank_made_does_not_spoil_later_saves(path):
    assert run_ranks(2, save_out_of_step, path) == [[2, 4]] * 2


def save_drifted_copies(rank, path):
    with pytest.warns(ZshardWarning, match="'w', 'mixed' differ"):
        zshard.save_sharded(
            path, {"w": torch.ones(4) * rank, "mixed": np.ones(2) if rank else da.zeros(2)}
        )
    with pytest.raises(MismatchError, match="not one tensor that could be sharded"):
        zshard.load_sharded(path, distributed({"w": torch.zeros(4)}, [0, 1], ROWS))
    return zshard.load_sharded(path)["mixed"].tolist()


def test_copies_that_differ_are_never_mixed(path):
    assert run_ranks(2, save_drifted_copies, path) == [[0, 0], [1, 1]]
