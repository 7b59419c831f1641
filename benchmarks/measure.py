"""Timing and reporting."""

import shutil
import time
from statistics import median
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from tests.ranks import run_ranks
from tests.support import release_unused_memory

ROUNDS = 5
NOISY_ROUNDS = 11  # where times depend most on the host: on its disk, and on fresh pages
RANKS = 2


class Result(NamedTuple):
    what: str
    figures: str
    target: str = ""
    met: bool | None = None
    times: dict | None = None  # each contender's seconds in each round, for the chart


def wake_free_memory(needed=0):
    """Touch and free some memory, for the next contender's page cache and new tensors.

    A virtual machine may hand its free pages to the host, after which their first touch costs 15
    times as much. Without this, a contender's time would depend on who ran before it.
    """
    if not dist.is_initialized() or dist.get_rank() == 0:
        np.empty(max(3 << 30, needed * 5 // 4), np.uint8)[::4096] = 1


def seconds(function, *, writes=0):
    """The time until the slowest rank is done. It `writes` that many bytes to the page cache."""
    release_unused_memory()
    wake_free_memory(writes)
    together = dist.barrier if dist.is_initialized() else lambda: None
    together()
    start = time.perf_counter()
    function()
    together()
    return time.perf_counter() - start


def in_turn(contenders, rounds=ROUNDS):
    """Each function's results. They are called in turn, so that noise falls on all alike."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            samples[name].append(function())
    return samples


def on_ranks(function, folder, names, ranks=RANKS):
    """The first rank's results of `function(folder, name)` for each workload."""
    for name in names:
        yield from run_ranks(ranks, _call, function, f"{folder}/{name}", name)[0]
        shutil.rmtree(f"{folder}/{name}", ignore_errors=True)


def _call(rank, function, *args):
    return list(function(*args))


def medians(what, times):
    listed = ", ".join(f"{name} {median(values):.3g} s" for name, values in times.items())
    return Result(what, listed, times=times)


def ratio(numerators, denominators):
    """The median of the rounds' ratios, and the same with their range as text."""
    each = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return median(each), f"{median(each):.2f}× ({min(each):.2f} to {max(each):.2f})"


def speeds(what, times, targets, ours="zshard"):
    """Our speed over each peer's, against the least that it should be, if there is one."""
    for peer, least in targets.items():
        speed, text = ratio(times[peer], times[ours])
        goal = (f"{least:.3g}×", speed >= least) if least else ()
        yield Result(f"{what}, speed of {ours} over {peer}", text, *goal)
