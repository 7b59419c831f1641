"""Ranks that fall out of step find their way back, on real processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import torch.distributed as dist

import zshard
from tests import services
from tests.ranks import run_ranks
from tests.support import ROOT
from zshard.coordination import store_coordinator
from zshard.handlers.torch import compat


def half(rank, step):
    return {"w": zshard.Sharded((2,), {rank: np.full(1, step)})}


def values_at(path):
    return zshard.load_sharded(path)["w"].tolist()


def skip_a_step(rank, folder, skipper, pattern):
    futures = {}
    for step in range(1, 6):
        dist.barrier()
        if (rank, step) != (skipper, 2):
            futures[step] = zshard.save_sharded_async(
                folder / pattern.format(step), half(rank, step)
            )
    return {step: type(f.exception()).__name__ for step, f in futures.items() if f.exception()}


@pytest.mark.parametrize("pattern", ["{}", "step-{}/state"])
@pytest.mark.parametrize("skipper", [0, 1])
def test_a_step_that_one_rank_skips_is_the_only_one_lost(tmp_path, skipper, pattern):
    failed = run_ranks(2, skip_a_step, tmp_path, skipper, pattern)
    assert (list(failed[skipper]), list(failed[1 - skipper])) == ([], [2])
    assert len(os.listdir(tmp_path)) == 4
    assert all(values_at(tmp_path / pattern.format(step)) == [step] * 2 for step in (1, 3, 4, 5))


def save_alone_once(rank, path, warm):
    store_coordinator._LATECOMER_SECONDS = 2
    if warm:
        zshard.save_sharded(path, half(rank, 0))
    if rank == 0:
        with pytest.raises(zshard.RankTimeoutError):
            zshard.save_sharded(path, half(rank, 0), overwrite=True, timeout=0.2)
    if warm:  # rank 1 takes this for the save that it missed, and rank 0 soon stops waiting
        dist.barrier()
        with pytest.raises(zshard.RankTimeoutError, match=["took it for", "rank 0 failed"][rank]):
            zshard.save_sharded(path, half(rank, 9), overwrite=True)
    for step in (1, 2, 3):
        dist.barrier()
        zshard.save_sharded_async(path, half(rank, step), overwrite=True).result()
        assert values_at(path) == [step] * 2


@pytest.mark.parametrize("warm", [False, True])
def test_saves_to_one_path_hold_one_step_after_a_rank_has_called_alone(path, warm):
    run_ranks(2, save_alone_once, path, warm)


def come_late(rank, path):
    """No collective keeps the ranks in the same step, so only their counts of calls can."""
    zshard.save_sharded(path, half(rank, 1))
    gave_up = path.with_name("gave up")
    while rank == 1 and not gave_up.exists():
        time.sleep(0.01)
    with pytest.raises(zshard.RankTimeoutError):
        zshard.save_sharded(path, half(rank, 2), overwrite=True, timeout=60 if rank else 0.2)
    gave_up.touch()
    zshard.save_sharded(path, half(rank, 3), overwrite=True)


def test_a_rank_that_comes_after_a_time_out_does_not_join_the_next_step(path):
    run_ranks(2, come_late, path)
    assert values_at(path) == [3, 3]


def save_in_an_emergency(rank, folder, warm, name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if warm:
        zshard.save_sharded(folder / "warm", half(rank, 0))
    dist.barrier()
    threading.Timer(0.3 + 0.5 * rank, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        time.sleep(60 * rank)
        zshard.save_sharded(folder / "periodic", half(rank, 1))
    zshard.save_sharded(folder / name, half(rank, 2), timeout=60)


@pytest.mark.parametrize("name", ["emergency", "periodic"])
@pytest.mark.parametrize("warm", [False, True])
def test_ctrl_c_finds_one_rank_saving_and_one_computing_and_both_then_save(tmp_path, warm, name):
    run_ranks(2, save_in_an_emergency, tmp_path, warm, name)
    assert values_at(tmp_path / name) == [2, 2]


def run_ahead(rank, folder):
    zshard.save_sharded(folder / "1", half(rank, 1))
    if rank == 0:
        future = zshard.save_sharded_async(folder / "2", half(rank, 2))
    dist.barrier()  # which rank 0 would never reach if its call waited for rank 1's
    if rank == 1:
        future = zshard.save_sharded_async(folder / "2", half(rank, 2))
    future.result()


def test_an_async_save_waits_for_no_rank_while_they_are_in_step(tmp_path):
    run_ranks(2, run_ahead, tmp_path)
    assert values_at(tmp_path / "2") == [2, 2]


def fail_unseen_on_one_rank(rank, folder):
    runs = zshard.CheckpointManager(folder)
    runs.save(1, {})
    future = runs.save_async(1, {})
    if rank == 0:
        future.exception()
    with pytest.raises(zshard.CheckpointExistsError, match="earlier background save"):
        runs.save_async(2, {})
    for step in (3, 4):
        runs.save_async(step, {})
    runs.wait()
    return runs.steps()


def test_an_unseen_failure_is_not_passed_back_and_forth_for_ever(path):
    assert run_ranks(2, fail_unseen_on_one_rank, path) == [[1, 3, 4]] * 2


def save_through_different_mounts(rank, folder):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)  # each agent counts its own restarts
    os.path.realpath = os.path.abspath  # so that a link passes for a second mount
    for step in (1, 2):
        zshard.save_sharded_async(f"{folder}/node{rank}/{step}", half(rank, step)).result()


def test_nodes_need_not_agree_on_their_environment_or_their_mount_points(tmp_path):
    (tmp_path / "node0").mkdir()
    (tmp_path / "node1").symlink_to(tmp_path / "node0")
    run_ranks(2, save_through_different_mounts, tmp_path)
    assert values_at(tmp_path / "node0/2") == [2, 2]


def save_with_a_placeholder_store(rank, folder):
    placeholder = dist.Store()  # what init_process_group gives the MPI backend
    compat.default_store = lambda: placeholder
    with pytest.raises(zshard.UnsupportedValueError, match="MPI.*'gloo' or 'nccl'"):
        zshard.save_sharded(folder / "together", {})
    zshard.save_sharded(folder / str(rank), {}, collective=False)


def test_a_process_group_with_no_store_is_told_what_it_needs(tmp_path):
    run_ranks(2, save_with_a_placeholder_store, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def train_under_two_agents(folder, kills):
    folder.mkdir()
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{services.free_port()}"]
    command += ["--rdzv-conf=last_call_timeout=1", "--local-addr=127.0.0.1", "--max-restarts=100"]
    command += ["--monitor-interval=0.1", "-m", "tests.coordination.mortal_trainer"]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # or gloo trips on a dead worker's address
    }
    with ExitStack() as stack:
        options = {"log": folder / "log", "env": environment, "cwd": ROOT}
        started = (services.running([*command, folder, str(kills)], **options) for _ in range(2))
        for agent in list(map(stack.enter_context, started)):
            with suppress(subprocess.TimeoutExpired):
                agent.wait(500)
            assert agent.poll() == 0, (folder / "log").read_text()[-5000:]
    return zshard.CheckpointManager(folder / "run")


@pytest.mark.slow
def test_a_run_whose_workers_are_killed_ten_times_ends_with_the_same_bits(tmp_path):
    calm, killed = (train_under_two_agents(tmp_path / str(kills), kills) for kills in (0, 10))
    assert len(list((tmp_path / "10").glob("killed-*"))) == 10
    assert calm.latest() == killed.latest() == 60
    assert zshard.diff(calm.path(60), killed.path(60)).equal
    assert sorted(os.listdir(tmp_path / "10/run")) == ["59", "60"]
