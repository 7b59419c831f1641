"""A vote on each of torch's stores. tests/runs/test_due.py has the rest, on one torch."""

import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

import zshard
from tests.ranks import run_ranks
from zshard.coordination import voter


def _preempted(rank, folder, file):
    if file:
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    naps, nap = threading.Semaphore(0), voter.Voter._nap
    voter.Voter._nap = lambda self: naps.release() or nap(self)
    runs = zshard.CheckpointManager(folder, signals=signal.SIGTERM)
    assert not runs.due(1)
    step, sizes = 1, set()
    for _ in range(3):
        naps.acquire()
        dist.barrier()
        sizes.add(file and os.path.getsize(file))
    assert len(sizes) == 1, "waiting for a signal has made the store's file grow"
    dist.barrier()
    if rank == 1:
        signal.raise_signal(signal.SIGTERM)
    while not runs.due(step := step + 1):
        time.sleep(0.001)
    return step, runs.preempted


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_ranks_wait_without_writing_and_then_agree(tmp_path, store):
    file = tmp_path / "store" if store == "file" else None
    first, second = run_ranks(2, _preempted, tmp_path / "run", file)
    assert first == second and first[1]
