"""Timing, memory and reporting."""

import gc
import statistics
import time
from typing import NamedTuple

import torch.distributed as dist

from tests.support import peak_memory_of

ROUNDS = 5
MIB = 1 << 20


class Result(NamedTuple):
    what: str
    figures: str
    target: str = ""
    met: bool | None = None


def seconds(function):
    """The time until the slowest rank is done."""
    gc.collect()
    together = dist.barrier if dist.is_initialized() else lambda: None
    together()
    start = time.perf_counter()
    function()
    together()
    return time.perf_counter() - start


def in_turn(contenders, rounds=ROUNDS):
    """The median result of each function, called in turn so that noise falls on all alike."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            samples[name].append(function())
    return {name: statistics.median(values) for name, values in samples.items()}


def extra_memory(function):
    """How far the process's resident memory rises, in MiB, while a function runs."""
    return peak_memory_of(function) / MIB


def speedup(what, times, peer, target=None, ours="zshard"):
    ratio = times[peer] / times[ours]
    listed = ", ".join(f"{name} {value:.3g} s" for name, value in times.items())
    goal = (f"{target}× {peer}", ratio >= target) if target else ()
    return Result(what, f"{ratio:.2f}× ({listed})", *goal)
