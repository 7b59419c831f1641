"""Saving in the background."""

import concurrent.futures
import os
import subprocess
import sys
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zshard
from tests.executors import system_call
from tests.models import Model, gathered, parallelise, train, training_state
from tests.ranks import run_ranks
from tests.support import assert_same, on_linux, process_field


class Gate:
    """Holds every write until it is opened."""

    def __enter__(self):
        self.opened, self.reached = threading.Event(), threading.Event()

        def write(*args, write=os.write):
            self.reached.set()
            assert self.opened.wait(60)
            return write(*args)

        self._patch = system_call("write", write)
        self._patch.__enter__()
        return self

    def __exit__(self, *error):
        self.opened.set()
        self._patch.__exit__(*error)


def test_the_state_may_change_as_soon_as_the_call_returns(path):
    w = torch.ones(3000, 1000)
    state = {"w": w, "tied": w, "t": w.T[::2], "own": zshard.PerRank(torch.ones(1)), "history": [1]}
    with Gate():
        future = zshard.save_sharded_async(path, state)
        for tensor in (w, state["own"].value):
            tensor.zero_()
        state["history"].append(2)
        assert isinstance(future, concurrent.futures.Future)
        assert not future.done()
        assert not path.exists()
    assert future.result().bytes_written == 18_000_004
    ones = torch.ones(3000, 1000)
    expected = {"w": ones, "tied": ones, "t": ones.T[::2], "own": torch.ones(1), "history": [1]}
    assert_same(zshard.load_sharded(path), expected)


def test_a_second_save_waits_for_the_first(tmp_path):
    with Gate() as gate:
        first = zshard.save_sharded_async(tmp_path / "1", {"w": torch.ones(9)})
        threading.Timer(0.2, gate.opened.set).start()
        second = zshard.save_sharded_async(tmp_path / "2", {"w": torch.zeros(9)})
        assert first.done()
    second.result()
    assert [zshard.open(tmp_path / name)["w"][0] for name in "12"] == [1, 0]


def test_a_failure_reaches_the_future_or_else_the_next_save(tmp_path, path, caplog):
    zshard.save_sharded(path, {})
    with pytest.raises(zshard.CheckpointExistsError):
        zshard.save_sharded_async(path, {}).result()
    zshard.save_sharded_async(path, {})  # the failure above was seen, so this starts
    with pytest.raises(zshard.CheckpointExistsError) as caught:
        zshard.save_sharded(tmp_path / "next", {})
    assert "earlier background save" in caught.value.__notes__[0]
    assert "background save" in caplog.text
    zshard.save_sharded(tmp_path / "next", {})


AT_EXIT = """
import os, sys, threading, numpy, zshard
def write(*args, write=os.write):
    threading.main_thread().join()
    return write(*args)
os.write = write
state = {str(n): numpy.ones(1 << 21) for n in range(8)}
zshard.save_sharded_async(sys.argv[1], state, compression="lz4")
"""


def test_a_save_in_flight_finishes_at_exit_or_says_that_it_failed(path):
    subprocess.run([sys.executable, "-c", AT_EXIT, path], check=True)
    assert zshard.open(path).verify().bytes_checked == 8 << 24
    again = subprocess.run([sys.executable, "-c", AT_EXIT, path], capture_output=True, text=True)
    assert "CheckpointExistsError" in again.stderr


def train_while_saving(rank, path):
    state = training_state(parallelise(Model(), "fsdp2", rank, 2))
    train(state, 1)
    expected = gathered(state)
    with Gate() as gate:
        future = zshard.save_sharded_async(path, state)
        assert gate.reached.wait(60)
        train(state, 2)
        dist.all_reduce(torch.ones(1), group=dist.new_group())
    while not all_done(future):
        train(state, 1)
    future.result()
    assert_same(gathered(zshard.load_sharded(path, state)), expected)


def all_done(future):
    dist.all_reduce(done := torch.tensor(int(future.done())), dist.ReduceOp.MIN)
    return bool(done)


def test_collectives_run_during_a_background_save(path):
    run_ranks(2, train_while_saving, path)


def only_one_rank_looks(rank, folder):
    zshard.save_sharded(folder / "1", {})
    future = zshard.save_sharded_async(folder / "1", {})
    if rank == 0:
        assert isinstance(future.exception(), zshard.CheckpointExistsError)
    with pytest.raises(zshard.CheckpointExistsError):
        zshard.save_sharded(folder / "2", {})
    zshard.save_sharded(folder / "3", {})


def test_ranks_stay_in_step_when_only_one_has_seen_a_failure(tmp_path):
    run_ranks(2, only_one_rank_looks, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["1", "3"]


def memory_after(save, steps):
    """In MiB, once all threads have ended: they hold buffers until after the future is done."""
    start = threading.Thread.start
    with mock.patch.object(threading.Thread, "start", autospec=True, side_effect=start) as started:
        futures = [save(step) for step in steps]
        futures[-1].result()
    for call in started.call_args_list:
        call.args[0].join()
    return process_field("status", "VmRSS") >> 10


def save_fifty_times(rank, folder):
    runs = zshard.CheckpointManager(folder, keep_last=2)
    state = {"w": zshard.Sharded((2, 1 << 21), {(rank, 0): torch.ones(1, 1 << 21)})}
    save = partial(runs.save_async, state=state)
    first, last = memory_after(save, [0]), memory_after(save, range(1, 50))
    assert runs.steps() == [48, 49]
    return last - first, threading.active_count(), len(os.listdir("/proc/self/fd"))


@on_linux
def test_memory_levels_off(tmp_path):
    for growth, threads, files in run_ranks(2, save_fifty_times, tmp_path):
        assert growth < 8  # the size of one snapshot
        assert threads < 5
        assert files < 40


def test_a_state_too_large_to_copy_is_a_memory_error(path):
    with pytest.raises(MemoryError):
        zshard.save_sharded_async(path, {"w": torch.ones(1).expand(1 << 24, 1 << 24)})
    zshard.save_sharded_async(path, {"w": torch.ones(1)}).result()
    assert_same(zshard.load_sharded(path), {"w": torch.ones(1)})
