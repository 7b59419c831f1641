"""Durable saves on 2 ranks, in the foreground and behind a training loop."""

import os
import shutil
import time
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import zshard
from benchmarks.loads import time_load
from benchmarks.measure import (
    NOISY_ROUNDS,
    RANKS,
    Result,
    in_turn,
    medians,
    on_ranks,
    seconds,
    speeds,
    wake_free_memory,
)
from benchmarks.peers import DCP_SETTINGS, PEERS
from benchmarks.workloads import MODELS, Workload
from tests.support import release_unused_memory


def _remove(path):
    """So that the next save starts on an idle disk."""
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(path, ignore_errors=True)
        os.sync()
    dist.barrier()


def time_save(peer, path, workload):
    _remove(path)
    return seconds(partial(peer.save, path, workload), writes=workload.nbytes * RANKS)


def _foreground(folder, name):
    rows, path = Workload(name, 0, filled=True), f"{folder}/saved"
    checked = set()

    def timed(peer):
        elapsed = time_save(peer, path, rows)
        if peer not in checked:
            time_load(rows, partial(peer.load, path, rows))
            checked.add(peer)
        return elapsed

    contenders = {key: partial(timed, peer) for key, peer in (PEERS | DCP_SETTINGS).items()}
    times = in_turn(contenders, rounds=NOISY_ROUNDS)
    times["DCP"] = min(times["DCP"], *map(times.pop, DCP_SETTINGS), key=median)
    yield medians(what := f"{name}: durable save", times)
    yield from speeds(what, times, {"DCP": 1})
    yield from speeds(what, times, {"floor": 0.9}, ours="zshard, packed")


def _train_step(weights):
    start = time.perf_counter()
    for _ in range(8):
        torch.tanh(weights @ weights)
    return time.perf_counter() - start


def _save_while_training(start_save, path, before):
    """Seconds blocked, how many times slower a step then is, for how long, and seconds lost."""
    _remove(path)
    step = partial(_train_step, torch.ones(384, 384))
    idle = median(step() for _ in range(20))
    before()
    wake_free_memory()
    dist.barrier()
    start = time.perf_counter()
    future = start_save(path)
    blocked = torch.tensor(time.perf_counter() - start)
    steps = [step()]
    while not future.done():
        steps.append(step())
    future.result()
    dist.all_reduce(blocked, dist.ReduceOp.MAX)
    return (
        blocked.item(),
        sum(steps) / len(steps) / idle,
        sum(steps),
        sum(steps) - len(steps) * idle,
    )


def _background(folder, name):
    rows, path = Workload(name, 0, filled=True), f"{folder}/saved"
    starters = {
        "DCP": lambda path: dcp.async_save(rows.state, checkpoint_id=path),
        "zshard": lambda path: zshard.save_sharded_async(path, rows.state),
    }
    # DCP allocates for each snapshot, so its time depends on what malloc kept of the last one.
    conditions = {"freed memory kept": lambda: None, "freed memory released": release_unused_memory}
    for start in starters.values():
        _save_while_training(start, path, lambda: None)  # the first save allocates its buffers
    for condition, before in conditions.items():
        contenders = {
            k: partial(_save_while_training, f, path, before) for k, f in starters.items()
        }
        rounds = in_turn(contenders, rounds=NOISY_ROUNDS)
        times = {key: [blocked for blocked, *_ in each] for key, each in rounds.items()}
        yield medians(what := f"{name}: async save, time blocked, {condition}", times)
        yield from speeds(what, times, {"DCP": 3})
    time_load(rows, partial(zshard.load_sharded, path, rows.state))
    for key, each in rounds.items():
        _, slowdown, length, lost = map(median, zip(*each, strict=True))
        figures = f"{slowdown:.2f}× as long for {length:.1f} s, losing {lost:.2f} s"
        yield Result(f"{name}: a training step while {key} writes", figures)


def foreground(folder):
    return on_ranks(_foreground, folder, MODELS)


def background(folder):
    return on_ranks(_background, folder, MODELS)
