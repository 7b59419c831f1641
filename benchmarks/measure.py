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
MOST_OVER_PAST = 1.1
_PLENTY = 3 << 30


class Result(NamedTuple):
    what: str
    figures: str
    target: str = ""
    met: bool | None = None
    times: dict | None = None  # each contender's seconds in each round, for the chart


def _together():
    if dist.is_initialized():
        dist.barrier()


def wake_free_memory(nbytes=_PLENTY):
    """Touch and free this much on each rank, for the next contender's page cache and new tensors.

    A virtual machine may hand its free pages to the host, after which their first touch costs 15
    times as much. Without this, a contender's time would depend on who ran before it.
    """
    memory = np.empty(nbytes, np.uint8)
    memory[::4096] = 1
    _together()  # or one rank could touch the pages that another has just freed


def seconds(function, *, fresh=_PLENTY):
    """The time until the slowest rank is done. Each may use `fresh` bytes of free memory."""
    release_unused_memory()
    wake_free_memory(fresh)
    _together()
    start = time.perf_counter()
    function()
    _together()
    return time.perf_counter() - start


def in_turn(contenders, rounds, seconds=None):
    """Each function's results, for a number of rounds, or for each name's own number.

    They are called in turn, and backwards in every other round, so that noise falls on all alike.
    With `seconds`, rounds that would end later are dropped: those of the peers, who have fewer
    than the most, first.
    """
    counts = rounds if isinstance(rounds, dict) else dict.fromkeys(contenders, rounds)
    samples, took, most = {name: [] for name in counts}, {}, max(counts.values())
    start = time.perf_counter()
    for number in range(most):
        names = [name for name in counts if len(samples[name]) == number < counts[name]]
        if seconds and number:
            ours = [name for name in names if counts[name] == most]
            left = seconds - (time.perf_counter() - start)
            for_ours, for_all = (sum(took[name] for name in each) for each in (ours, names))
            has_room = for_all + for_ours * (most - number - 1) <= left
            chosen = [names if has_room else ours if for_ours <= left else []]
            dist.broadcast_object_list(chosen)  # the ranks' clocks differ
            (names,) = chosen
        for name in reversed(names) if number % 2 else names:
            began = time.perf_counter()
            samples[name].append(contenders[name]())
            took[name] = time.perf_counter() - began
    return samples


def on_ranks(function, folder, names, *args, ranks=RANKS):
    """The first rank's results of `function(folder, name, *args)` for each workload."""
    for name in names:
        yield from run_ranks(ranks, _call, function, f"{folder}/{name}", name, *args)[0]
        shutil.rmtree(f"{folder}/{name}", ignore_errors=True)


def _call(rank, function, *args):
    return list(function(*args))


def medians(what, times):
    listed = ", ".join(f"{name} {median(values):.3g} s" for name, values in times.items())
    return Result(what, listed, times=times)


def ratio(numerators, denominators):
    """The median ratio in the rounds that both ran, and the same with its range as text."""
    each = [a / b for a, b in zip(numerators, denominators, strict=False)]
    return median(each), f"{median(each):.2f}× ({min(each):.2f} to {max(each):.2f}, n={len(each)})"


def speeds(what, times, targets, ours="zshard"):
    """Our speed over each peer's, against the least that it should be, if there is one."""
    for peer, least in targets.items():
        if peer in times:
            speed, text = ratio(times[peer], times[ours])
            goal = (f"{least:.3g}×", speed >= least) if least else ()
            yield Result(f"{what}, speed of {ours} over {peer}", text, *goal)


def over_past(what, times, past, suffix="", most=MOST_OVER_PAST):
    """Today's time over the past commit's, if there is one."""
    if past:
        ours, theirs = f"zshard{suffix}", f"{past.label}{suffix}"
        share, text = ratio(times[ours], times[theirs])
        goal = f"at most {most}×", share <= most
        yield Result(f"{what}, time of {ours} over {past.label}", text, *goal)
