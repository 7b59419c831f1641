"""Async saves on 2 ranks, with no core to spare: how long they block and slow training."""

import time
from functools import partial
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.measure import (
    NOISY_ROUNDS,
    Result,
    in_turn,
    medians,
    on_ranks,
    over_past,
    speeds,
    wake_free_memory,
)
from benchmarks.peers import PEERS, zshard_peer
from benchmarks.timings import remove, time_load
from benchmarks.workloads import Workload
from tests.support import release_unused_memory

# DCP allocates for each snapshot, so its time depends on what malloc kept of the last one.
_CONDITIONS = {"kept": lambda: None, "released": release_unused_memory}


def _train_step(weights):
    start = time.perf_counter()
    for _ in range(8):
        torch.tanh(weights @ weights)
    return time.perf_counter() - start


def _save(peer, path, rows, condition):
    """Seconds blocked, how many times slower a step then is, for how long, and seconds lost."""
    remove(path)
    step = partial(_train_step, torch.ones(384, 384))
    idle = median(step() for _ in range(20))
    _CONDITIONS[condition]()
    wake_free_memory(rows.nbytes * 5 // 4)
    dist.barrier()
    start = time.perf_counter()
    future = peer.start_save(path, rows)
    waited = torch.tensor(time.perf_counter() - start)
    steps = []
    while not (steps and future.done()):
        steps.append(step())
    future.result()
    dist.all_reduce(waited, dist.ReduceOp.MAX)
    length, usual = sum(steps), len(steps) * idle
    figures = {"slowdown": length / usual, "length": length, "lost": length - usual}
    return figures | {"blocked": waited.item()}


def _while_training(folder, name, options):
    path, rows = f"{folder}/saved", Workload(name, 0, filled=True)
    ours = {version.label: zshard_peer(version) for version in options.versions}
    peers = ours | {"DCP": PEERS["DCP"]}
    counts = options.rounds_for(ours, ["DCP"], NOISY_ROUNDS)
    for key in counts:  # the first save allocates its buffers, so it is checked but not reported
        _save(peers[key], path, rows, "kept")
        time_load(rows, partial(peers[key].load, path, rows))
    for condition in _CONDITIONS:
        turns = {key: partial(_save, peers[key], path, rows, condition) for key in counts}
        rounds = in_turn(turns, counts)
        times = {key: [turn["blocked"] for turn in each] for key, each in rounds.items()}
        what = f"{rows.name}: async save, time blocked, freed memory {condition}"
        yield medians(what, times)
        yield from speeds(what, times, {"DCP": None})
        yield from over_past(what, times, options.past)
    for key, each in rounds.items():
        middle = {figure: median(turn[figure] for turn in each) for figure in each[0]}
        figures = "{slowdown:.2f}× as long for {length:.1f} s, losing {lost:.2f} s".format(**middle)
        yield Result(f"{rows.name}: a training step while {key} writes", figures)


def run(folder, options):
    return on_ranks(_while_training, folder, options.workloads, options)
