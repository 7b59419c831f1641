"""What `CheckpointManager.due` costs a step, and how long the ranks take to agree on a signal."""

import signal
import time
from statistics import mean

import torch.distributed as dist

import zshard
from benchmarks.measure import Result
from tests.ranks import run_ranks

MOST_SECONDS = 0.001
_STEPS, _STEP_SECONDS = 1000, 0.001


def _measure(rank, folder):
    """The mean is over the whole loop, so it has the waits for the votes on `every_seconds`."""
    runs = zshard.CheckpointManager(folder, every=1000, every_seconds=0.25, signals=signal.SIGTERM)
    costs = []
    for step in range(_STEPS):
        time.sleep(_STEP_SECONDS)
        began = time.perf_counter()
        runs.due(step)
        costs.append(time.perf_counter() - began)
    dist.barrier()
    began = time.perf_counter()
    if rank == dist.get_world_size() - 1:
        signal.raise_signal(signal.SIGTERM)
    while not (runs.due(step := step + 1) and runs.preempted):
        time.sleep(_STEP_SECONDS)
        dist.barrier()
    return mean(costs), time.perf_counter() - began


def run(folder, options):
    for ranks in (1, 4):
        cost, delay = map(max, zip(*run_ranks(ranks, _measure, folder), strict=True))
        yield Result(
            f"due() on {ranks} rank{'s' * (ranks > 1)}",
            f"{cost * 1e6:.0f} µs a step, and {delay * 1e3:.1f} ms from a signal to its step",
            f"under {MOST_SECONDS * 1e3:g} ms a step",
            cost < MOST_SECONDS,
        )
